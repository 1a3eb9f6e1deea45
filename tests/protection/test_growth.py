"""Heads and vocabularies that grow, new heads, and weights that move."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl.testing import assert_orthogonal, assert_outputs_unchanged
from tests.common import normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)
OLD, NEW = np.array([0, 1]), np.array([1, 5, 6])
MODELS = {
    "head": (lambda p, h: h @ p["head"], {"head": (8, 5)}, {"head": (8, 7)}),
    "head, outputs first": (lambda p, h: h @ p["head"].T, {"head": (5, 8)}, {"head": (7, 8)}),
    "tied": (lambda p, h: h @ p["table"].T, {}, {}),
}


def model(kind):
    head, old_shapes, new_shapes = MODELS[kind]
    old = {"table": (5, 8), "body": (8, 8), "bias": (5,), **old_shapes}
    new = {
        name: normal(RNG, *s)
        for name, s in (old | {"table": (7, 8), "bias": (7,)} | new_shapes).items()
    }

    def apply_fn(p, ids):
        return head(p, jnp.tanh(jnp.asarray(p["table"])[ids] @ p["body"])) + p["bias"]

    return apply_fn, {name: new[name][tuple(map(slice, old[name]))] for name in old}, new


def step(spaces, params, **options):
    project = jaxcl.project_to_null_space if hasattr(spaces, "moments") else jaxcl.project_gradients
    projection = project(spaces, **options)
    ones = jax.tree.map(np.ones_like, params)
    return jax.jit(projection.update)(ones, projection.init(params))[0]


@pytest.mark.parametrize("rule", [jaxcl.principal_subspaces, jaxcl.null_spaces])
@pytest.mark.parametrize("kind", MODELS)
def test_new_entries_are_free_until_a_task_has_used_them(kind, rule, tmp_path):
    apply_fn, old, grown = model(kind)
    first = jaxcl.collect_moments(apply_fn, old, [OLD])
    with pytest.raises(ValueError, match="extend_protection"):
        step(rule(first, energy=1.0, previous=None), grown)
    spaces, start = jaxcl.extend_protection(
        rule(first, energy=1.0, previous=None), apply_fn, grown, NEW
    )
    updates = step(spaces, start)
    assert updates["bias"].tolist() == [0] * 5 + [1] * 2
    assert (updates["table"][5:] == 1).all()
    if "head" in updates:
        assert (np.moveaxis(updates["head"], grown["head"].shape.index(7), 0)[5:] == 1).all()
    assert_orthogonal(updates, spaces)
    assert jaxcl.diagnose(spaces)["bias"].room == pytest.approx(2 / 7)
    assert not step(spaces, start, frozen="bias")["bias"].any()
    second = optax.apply_updates(start, updates)
    assert_outputs_unchanged(lambda p, x: apply_fn(p, x)[:, :5], old, second, OLD)
    change = jaxcl.drift(first, old, second)
    assert (max(change.layers.values()), change.unmeasured) == (pytest.approx(0, abs=1e-3), ())

    protected = getattr(spaces, "protected", spaces)
    jaxcl.save(tmp_path / "grown.npz", protected)
    assert jaxcl.load(tmp_path / "grown.npz").layout == protected.layout
    both = rule(jaxcl.collect_moments(apply_fn, second, [NEW]), energy=1.0, previous=spaces)
    third = optax.apply_updates(second, step(both, second))
    assert_outputs_unchanged(apply_fn, second, third, NEW, rtol=1e-3)
    assert_outputs_unchanged(lambda p, x: apply_fn(p, x)[:, :5], old, third, OLD, rtol=1e-3)


def protected_mlp():
    def apply_fn(p, x):
        return jnp.tanh(x @ p["body"]) @ p["head"]

    params, x = {"body": normal(RNG, 6, 6), "head": normal(RNG, 6, 2)}, normal(RNG, 2, 6)
    spaces = jaxcl.principal_subspaces(
        jaxcl.collect_moments(apply_fn, params, [x]), energy=1.0, previous=None
    )
    return spaces, apply_fn, params, x


@pytest.mark.parametrize(
    "shapes", [{"body": (6, 8), "head": (8, 2)}, {"head": (6, 1)}], ids=["wider", "smaller"]
)
def test_any_other_change_of_shape_is_refused(shapes):
    spaces, apply_fn, params, x = protected_mlp()
    changed = params | {name: normal(RNG, *shape) for name, shape in shapes.items()}
    with pytest.raises(ValueError, match="would change the old tasks' outputs"):
        jaxcl.extend_protection(spaces, apply_fn, changed, x)


@pytest.mark.parametrize("score", [lambda u, v: u @ v.T, lambda u, v: (u * v).sum(1)])
def test_wider_embeddings_of_a_dual_encoder_are_no_grown_head(score):
    def apply_fn(p, x):
        return score(x @ p["u"], x @ p["v"])

    x, wide = normal(RNG, 2, 6), {name: normal(RNG, 6, 5) for name in "uv"}
    moments = jaxcl.collect_moments(apply_fn, {name: wide[name][:, :3] for name in wide}, [x])
    with pytest.raises(ValueError, match="would change the old tasks' outputs"):
        jaxcl.extend_protection(
            jaxcl.principal_subspaces(moments, previous=None), apply_fn, wide, x
        )


def test_a_new_head_is_free_with_its_norm_and_its_zero_bias():
    spaces, old_fn, old, x = protected_mlp()
    head = {"scale": np.ones(6, "f"), "kernel": normal(RNG, 6, 3), "bias": np.zeros(3, "f")}

    def apply_fn(p, x):
        new = jnp.tanh(x @ p["body"]) * p["new"]["scale"] @ p["new"]["kernel"] + p["new"]["bias"]
        return jax.nn.log_softmax(jnp.concatenate([old_fn(p, x), new], axis=1))

    spaces, start = jaxcl.extend_protection(spaces, apply_fn, {**old, "new": head}, x)
    updates = step(spaces, start)
    assert all((update == 1).all() for update in updates["new"].values())
    assert_outputs_unchanged(old_fn, old, optax.apply_updates(start, updates), x)


def test_moved_weights_are_matched_only_where_that_is_clear():
    spaces, apply_fn, params, x = protected_mlp()
    moved = {
        "base": {"body": params["body"]},
        "renamed": params["head"],
        "spare": np.eye(6, dtype="f"),
    }

    def moved_fn(p, x):
        return apply_fn({"body": p["base"]["body"], "head": p["renamed"]}, x)

    with pytest.warns(UserWarning, match="'head' is gone, and 'renamed' takes over"):
        extended, _ = jaxcl.extend_protection(spaces, moved_fn, moved, x)
    assert extended.ranks == {"base/body": 2, "renamed": 2}
    assert_outputs_unchanged(moved_fn, moved, optax.apply_updates(moved, step(extended, moved)), x)
    with pytest.raises(ValueError, match="unclear where 'head' has moved"):
        jaxcl.extend_protection(spaces, moved_fn, {**moved, "twin": params["head"]}, x)
    with pytest.raises(ValueError, match="has no 'head'"):
        jaxcl.extend_protection(spaces, lambda p, x: x @ p["body"], {"body": params["body"]}, x)
