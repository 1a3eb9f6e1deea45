"""Fresh adapters learn after `extend_protection`, and leave the old outputs as they were."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxcl
from jaxcl._utils.pytrees import leaves_by_path
from jaxcl.testing import assert_outputs_unchanged
from tests.common import KEY, normal, relative_change, unrounded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG, D, R = np.random.default_rng(0), 16, 2
OLD, NEW, THIRD = normal(RNG, 3, 1, 3, D)


def train(apply_fn, params, spaces, inputs=NEW, steps=30):
    """Pulls the outputs to zero with AdamW. Returns the parameters and the share of loss left."""
    optimizer = jaxcl.constrain(jaxcl.project_gradients(spaces), optax.adamw(0.03))

    def step(carry, _):
        loss, gradients = jax.value_and_grad(lambda p: jnp.mean(apply_fn(p, inputs) ** 2))(carry[0])
        updates, state = optimizer.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), loss

    (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), length=steps)
    return params, losses[-1] / losses[0]


def protect(apply_fn, params, inputs=OLD, previous=None, **options):
    moments = jaxcl.collect_moments(apply_fn, params, [inputs], **options)
    return jaxcl.principal_subspaces(moments, energy=1.0, previous=previous)


def plain(adapted, base=lambda x, w: x @ w, *, w=(D, D), a=(D, R), b=(R, D), inputs=(OLD, NEW)):
    """The old model and the adapted one, each as (apply_fn, params), and the two tasks' inputs."""
    old = {"w": normal(RNG, *w) / 4, "head": normal(RNG, D, 3) / 4}
    new = {**old, "lora_a": normal(RNG, *a) / 4, "lora_b": np.zeros(b, np.float32)}

    def with_adapter(p, x):
        return (
            jnp.tanh(adapted(x, *map(jnp.asarray, (p["w"], p["lora_a"], p["lora_b"])))) @ p["head"]
        )

    return (lambda p, x: jnp.tanh(base(x, p["w"])) @ p["head"], old), (with_adapter, new), inputs


def scanned(layer):
    return lambda x, *stacks: jax.lax.scan(lambda h, w: (jnp.tanh(layer(h, *w)), None), x, stacks)[
        0
    ]


def convolve(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (1,), "VALID", (1,), (1,), ("NWC", "WIO", "NWC"))


class LinenLoRA(nn.Module):
    @nn.compact
    def __call__(self, x):
        down = nn.Dense(R, name="lora_a")(x)
        return nn.Dense(D)(x) + nn.Dense(D, kernel_init=nn.zeros, name="lora_b")(down)


def linen():
    base, adapted = nn.Dense(D), LinenLoRA()
    new = adapted.init(KEY, OLD)
    return (base.apply, {"params": new["params"]["Dense_0"]}), (adapted.apply, new), (OLD, NEW)


def call(model, x):
    return model(x)


def nnx_wrapped():
    base = nnx.Linear(D, D, rngs=nnx.Rngs(0))
    adapted = nnx.LoRA(D, R, D, base_module=base, rngs=nnx.Rngs(1))
    return (call, nnx.Sequential(base)), (call, nnx.Sequential(adapted)), (OLD, NEW)


class EquinoxLoRA(eqx.Module):
    base: eqx.nn.Linear
    lora_a: jax.Array
    lora_b: jax.Array

    def __call__(self, x):
        return self.base(x) + self.lora_b @ (self.lora_a @ x)


def equinox():
    def apply_fn(model, x):
        return jax.vmap(jax.vmap(model))(x)

    base = eqx.nn.Linear(D, D, key=KEY)
    adapted = EquinoxLoRA(base, jnp.asarray(normal(RNG, R, D)), jnp.zeros((D, R)))
    return (apply_fn, base), (apply_fn, adapted), (OLD, NEW)


TRANSPOSED = {"base": lambda x, w: x @ w.T, "a": (R, D), "b": (D, R)}
STACKED = {"w": (2, D, D), "a": (2, D, R), "b": (2, R, D), "base": scanned(jnp.matmul)}
TOKENS = {"base": lambda i, w: jnp.take(w, i, 0), "inputs": (np.array([1, 2]), np.array([2, 5, 6]))}
ADAPTERS = {
    "branch": lambda: plain(lambda x, w, a, b: x @ w + 2 * (x @ a) @ b),
    "merged": lambda: plain(lambda x, w, a, b: x @ (w + a @ b / 2)),
    "branch, outputs first": lambda: plain(
        lambda x, w, a, b: x @ w.T + x @ a.T @ b.T, **TRANSPOSED
    ),
    "merged, outputs first": lambda: plain(lambda x, w, a, b: x @ (w + b @ a).T, **TRANSPOSED),
    "scaled and reshaped input": lambda: plain(
        lambda x, w, a, b: x @ w + ((2 * x).reshape(-1, D) @ a @ b).reshape(x.shape)
    ),
    "bottleneck": lambda: plain(lambda x, w, a, b: x @ w + jax.nn.gelu(jax.nn.relu(x @ a)) @ b),
    "part of a fused layer": lambda: plain(
        lambda x, w, a, b: (x @ w).at[..., :8].add(x @ a @ b), b=(R, 8)
    ),
    "scanned branch": lambda: plain(scanned(lambda x, w, a, b: x @ w + x @ a @ b), **STACKED),
    "scanned and merged": lambda: plain(scanned(lambda x, w, a, b: x @ (w + a @ b)), **STACKED),
    "convolution": lambda: plain(
        lambda x, w, a, b: convolve(x, w) + convolve(x, a) @ b, convolve, w=(2, D, D), a=(2, D, R)
    ),
    "embedding": lambda: plain(
        lambda i, w, a, b: jnp.take(w, i, 0) + jnp.take(a, i, 0) @ b, **TOKENS
    ),
    "linen": linen,
    "nnx": nnx_wrapped,
    "equinox": equinox,
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_learns_and_old_outputs_stay(kind, when):
    old_model, (apply_fn, fresh), (old, new) = ADAPTERS[kind]()
    collected = protect(*((apply_fn, fresh) if when == "before" else old_model), old)
    if when == "before":
        with pytest.warns(UserWarning, match="lora_b.*jaxcl.extend_protection"):
            jaxcl.project_gradients(collected).init(fresh)
    copy = jax.tree.map(np.array, fresh)
    spaces, start = jaxcl.extend_protection(collected, apply_fn, fresh, new, trainable="*lora_*")
    assert type(start) is type(fresh)
    assert all(map(np.array_equal, jax.tree.leaves(copy), jax.tree.leaves(fresh)))
    assert all("lora_a" in path for path in (*spaces.layers, *spaces.lookups))
    trained, loss_left = train(apply_fn, start, spaces, new)
    assert loss_left < 0.9
    assert_outputs_unchanged(jax.jit(apply_fn), fresh, trained, old)
    befores, afters = leaves_by_path(fresh), leaves_by_path(trained)
    assert all(np.array_equal(befores[p], afters[p]) for p in befores if "lora_" not in p)


@pytest.mark.parametrize("kind", ["branch", "merged"])
def test_an_adapter_alone_can_be_collected_with_its_base_closed_over(kind):
    _, (whole_fn, whole), _ = ADAPTERS[kind]()
    fresh = {name: whole[name] for name in ("lora_a", "lora_b")}

    def apply_fn(adapter, x):
        return whole_fn(whole | adapter, x)

    spaces, start = jaxcl.extend_protection(protect(apply_fn, fresh), apply_fn, fresh, NEW)
    trained, loss_left = train(apply_fn, start, spaces)
    assert loss_left < 0.9
    assert_outputs_unchanged(apply_fn, fresh, trained, OLD)


def test_a_large_merged_adapter_warns_only_of_what_to_call():
    params = {"w": np.ones((D, 512), "f"), "a": normal(RNG, D, R), "b": np.zeros((R, 512), "f")}
    spaces = protect(lambda p, x: x @ (p["w"] + p["a"] @ p["b"]), params)
    assert jaxcl.summary(spaces).startswith("The fresh adapters b cannot learn until you call")
    with pytest.raises(
        ValueError, match=r"Freeing them would end the protection.*extend_protection"
    ):
        jaxcl.project_gradients(spaces, free="b").init(params)
    jaxcl.project_gradients(spaces, frozen=["a", "b"]).init(params)


@pytest.mark.parametrize("rule", ["principal", "null"])
def test_a_second_adapter_follows_a_second_task(rule):
    def protect_next(apply_fn, params, inputs, previous):
        moments = jaxcl.collect_moments(apply_fn, params, [inputs])
        find = jaxcl.null_spaces if rule == "null" else jaxcl.principal_subspaces
        return find(moments, energy=1.0, previous=previous, warn_if_full=False)

    def apply_fn(p, x):
        return x @ p["w"] + sum(x @ a @ b for a, b in p.get("lora", ()))

    params, spaces, outputs = {"w": normal(RNG, D, D) / 4, "lora": []}, None, []
    for old, new in ((OLD, NEW), (NEW, THIRD)):
        outputs.append((old, unrounded(apply_fn)(params, old)))
        spaces = protect_next(apply_fn, params, old, spaces)
        params["lora"] = [*params["lora"], (normal(RNG, D, R), np.zeros((R, D), np.float32))]
        spaces, params = jaxcl.extend_protection(spaces, apply_fn, params, new, trainable="lora/*")
        params, loss_left = train(apply_fn, params, getattr(spaces, "protected", spaces), new)
        assert loss_left < 0.9
        assert all(relative_change(unrounded(apply_fn)(params, x), y) < 1e-4 for x, y in outputs)


def test_extending_twice_changes_nothing():
    old_model, (apply_fn, fresh), _ = ADAPTERS["branch"]()
    spaces, start = jaxcl.extend_protection(protect(*old_model), apply_fn, fresh, NEW)
    trained, _ = train(apply_fn, start, spaces)
    again, same = jaxcl.extend_protection(spaces, apply_fn, trained, NEW)
    assert again.layout == spaces.layout
    assert all(map(np.array_equal, jax.tree.leaves(same), jax.tree.leaves(trained)))


def test_an_adapter_that_was_not_collected_takes_its_layer_s_basis():
    _, (apply_fn, fresh), _ = ADAPTERS["branch"]()
    spaces = protect(apply_fn, fresh, layers="w")
    spaces, start = jaxcl.extend_protection(spaces, apply_fn, fresh, NEW, trainable="lora_*")
    trained, loss_left = train(apply_fn, start, spaces)
    assert loss_left < 0.9
    assert_outputs_unchanged(apply_fn, fresh, trained, OLD)


def test_a_new_zero_head_does_not_make_the_trunk_an_adapter():
    def trunk(p, x):
        return jnp.tanh(x @ p["gate"]) * (x @ p["up"])

    old = {name: normal(RNG, D, D) for name in ("gate", "up", "head")}
    new = {**old, "zero": np.zeros((D, 2), "f"), "skip": normal(RNG, D, 2), "bias": np.ones(2, "f")}
    spaces = protect(lambda p, x: trunk(p, x) @ p["head"], old)
    extended, start = jaxcl.extend_protection(
        spaces, lambda p, x: trunk(p, x) @ p["zero"] + x @ p["skip"] + p["bias"], new, NEW
    )
    assert all(np.array_equal(start[name], new[name]) for name in new)
    assert {name: extended.layout.by_path[name] for name in old} == spaces.layout.by_path


HARMFUL = {
    "a trained adapter": (lambda x, w, a, b: x @ w + x @ a @ (b + 1), "zero output factor"),
    "an adapter behind its layer": (lambda x, w, a, b: x @ w + x @ w @ a @ b, "same input"),
    "an inserted layer": (lambda x, w, a, b: x @ a @ a.T @ w, "would change"),
    "a stacked branch": (lambda x, w, a, b: jnp.stack([x @ w, x @ a @ a.T]).sum(0), "would change"),
    "a normalised bottleneck": (
        lambda x, w, a, b: x @ w + (x @ a) * jax.lax.rsqrt(((x @ a) ** 2).sum() + 1e-12) @ b,
        "would change",
    ),
    "dropout that is left on": (
        lambda x, w, a, b: x @ w + (x * jax.random.bernoulli(KEY, 0.9, x.shape)) @ a @ b,
        "dropout",
    ),
    "a new scale": (lambda x, w, a, b: x @ w * (1 + b[0]), "would change"),
    "a bottleneck that is not zero at zero": (
        lambda x, w, a, b: x @ w + jax.nn.sigmoid(x @ a) @ b,
        "would change",
    ),
}


@pytest.mark.filterwarnings("ignore:Parameter .* will be frozen")
@pytest.mark.parametrize("kind", HARMFUL)
def test_a_change_that_would_move_old_outputs_is_refused(kind):
    adapted, cause = HARMFUL[kind]
    old_model, (apply_fn, params), _ = plain(adapted)
    with pytest.raises(ValueError, match=f"lora_.*{cause}"):
        jaxcl.extend_protection(protect(*old_model), apply_fn, params, NEW)


def test_an_adapter_on_a_frozen_or_full_layer_is_not_passed_in_silence():
    old_model, (apply_fn, params), _ = ADAPTERS["branch"]()
    with pytest.raises(ValueError, match="layer that was collected"):
        jaxcl.extend_protection(protect(*old_model, layers="head"), apply_fn, params, NEW)
    with pytest.warns(UserWarning, match="No room") as caught:
        full = protect(*old_model, normal(RNG, 50, D))
    assert "free=" not in str(caught[0].message)
    with pytest.warns(UserWarning, match=r"\['lora_a'\], so these adapters cannot learn"):
        jaxcl.extend_protection(full, apply_fn, params, NEW)


@pytest.mark.parametrize("kind", ["branch", "merged", "branch, outputs first"])
def test_an_adapter_that_no_collector_has_marked_draws_the_warning_too(kind):
    old_model, (apply_fn, fresh), _ = ADAPTERS[kind]()
    with pytest.raises(ValueError, match=r"\['lora_b'\].*Freeing them.*extend_protection"):
        jaxcl.project_gradients(protect(*old_model), free="lora_*").init(fresh)
    moments = jaxcl.update_moments(None, apply_fn, fresh, OLD)
    spaces = jaxcl.principal_subspaces(moments, energy=1.0, warn_if_full=False, previous=None)
    with pytest.warns(UserWarning, match=r"\['lora_b'\].*extend_protection"):
        jaxcl.project_gradients(spaces).init(fresh)
    heads = {**old_model[1], "new": np.zeros((D, 2), "f"), "newer": np.ones((D, 2), "f")}
    jaxcl.project_gradients(protect(*old_model), free="new*").init(heads)


def test_an_nnx_type_selects_what_is_trained():
    old_model, (apply_fn, fresh), _ = nnx_wrapped()
    by_type, by_glob = (
        jaxcl.extend_protection(protect(*old_model), apply_fn, fresh, NEW, trainable=chosen)[0]
        for chosen in (nnx.LoRAParam, "*lora_*")
    )
    assert by_type.layout == by_glob.layout


def test_starting_from_other_parameters_than_those_returned_is_refused():
    old_model, (apply_fn, fresh), _ = ADAPTERS["branch"]()
    spaces, _ = jaxcl.extend_protection(protect(*old_model), apply_fn, fresh, NEW)
    with pytest.raises(ValueError, match=r"\['lora_a'\] respond to old inputs"):
        jaxcl.project_gradients(spaces).init(fresh)
    projection = jaxcl.project_gradients(spaces)
    with pytest.raises(ValueError, match=r"what jaxcl\.extend_protection returns"):
        projection.update(fresh, jax.jit(projection.init)(fresh), fresh)


def test_an_adapter_that_was_merged_is_renewed_only_if_it_saw_every_task():
    (base_fn, base), (apply_fn, fresh), _ = ADAPTERS["branch"]()
    spaces, start = jaxcl.extend_protection(
        protect(base_fn, base), apply_fn, fresh, NEW, trainable="lora*"
    )
    trained, _ = train(apply_fn, start, spaces)
    merged = {**base, "w": base["w"] + 2 * np.matmul(trained["lora_a"], trained["lora_b"])}
    with pytest.raises(ValueError, match="collected in all old tasks"):
        jaxcl.extend_protection(
            protect(base_fn, merged, NEW, spaces), apply_fn, fresh | merged, THIRD
        )
    with pytest.warns(UserWarning, match="No room"):
        both = protect(apply_fn, trained, NEW, spaces)
    spaces, start = jaxcl.extend_protection(both, apply_fn, fresh | merged, THIRD)
    last, loss_left = train(apply_fn, start, spaces, THIRD)
    assert loss_left < 0.9
    assert_outputs_unchanged(apply_fn, trained, last, np.concatenate([OLD, NEW]))


def test_an_adapter_takes_no_basis_from_another_task_s_head():
    params = {name: normal(RNG, D, D) for name in ("first", "second")}
    spaces = protect(lambda p, x: x @ p["first"], params)
    spaces = protect(lambda p, x: x @ p["second"], params, NEW, spaces)
    params |= {"a": normal(RNG, D, R), "b": np.zeros((R, D), "f")}

    def adapted(p, x):
        return x @ p["second"] + x @ p["a"] @ p["b"]

    with pytest.raises(ValueError, match="would change"):
        jaxcl.extend_protection(spaces, lambda p, x: (x @ p["first"], adapted(p, x)), params, NEW)
    extended, start = jaxcl.extend_protection(spaces, adapted, params, NEW)
    assert_outputs_unchanged(adapted, params, train(adapted, start, extended, THIRD)[0], NEW)


def test_a_new_head_hides_no_change_to_the_last_old_layer():
    (old_fn, old), _, _ = ADAPTERS["branch"]()
    new = {**old, "a": normal(RNG, D, R), "b": np.zeros((R, D), "f"), "bias": np.zeros(D, "f")}
    new["new_head"] = normal(RNG, D, 2)

    def features(p, x):
        return jnp.tanh(x @ p["w"] + x @ p["a"] @ p["b"] + p["bias"])

    def apply_fn(p, x):
        return features(p, x) @ p["new_head"]

    spaces, start = jaxcl.extend_protection(protect(old_fn, old), apply_fn, new, NEW)
    assert_outputs_unchanged(features, new, train(apply_fn, start, spaces)[0], OLD)
    only_trunk = protect(lambda p, x: x @ p["w"], {"w": old["w"]})
    with pytest.raises(ValueError, match="would change"):
        jaxcl.extend_protection(only_trunk, apply_fn, {**new, "b": new["b"] + 1}, NEW)


def test_layers_that_linen_numbers_anew_are_not_matched_by_a_guess():
    first, second = normal(RNG, 2, D, D)
    old = {"Dense_0": first, "Dense_1": second}
    spaces = protect(lambda p, x: jnp.tanh(x @ p["Dense_0"]) @ p["Dense_1"], old)
    new = {"LoRA_0": {"Dense_0": first}, "Dense_0": second}
    with pytest.raises(ValueError, match="unclear where 'Dense_1' has moved"):
        jaxcl.extend_protection(
            spaces, lambda p, x: jnp.tanh(x @ p["LoRA_0"]["Dense_0"]) @ p["Dense_0"], new, NEW
        )


def test_without_extending_the_error_and_the_drift_name_the_adapter():
    old_model, (_, params), _ = ADAPTERS["branch"]()
    with pytest.raises(ValueError, match=r"'lora_a'.*jaxcl\.extend_protection"):
        jaxcl.project_gradients(protect(*old_model)).init(params)
    moments = jaxcl.collect_moments(*old_model, [OLD])
    assert jaxcl.drift(moments, old_model[1], params) == (
        {"w": 0, "head": 0},
        ("lora_a", "lora_b"),
    )
