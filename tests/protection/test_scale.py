"""The options for large models: `layers=`, `sketch_rank=`, `normalize=` and globs."""

import functools
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from jaxcl._utils import memory
from jaxcl.testing import assert_orthonormal, assert_outputs_unchanged
from tests import protected
from tests.common import KEY, equations, normal, orthonormal, projector

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WIDTH, PARAMS = 64, {"w": np.ones((64, 2), np.float32)}
DIRECTIONS = orthonormal(np.random.default_rng(0), WIDTH, WIDTH)


def dense(params, x):
    return x @ params["w"]


def collect(*batches, **options):
    return jaxcl.collect_moments(dense, PARAMS, batches, **options)


def rows(strengths, *, start=0, seed=0):
    basis = DIRECTIONS[:, start : start + len(strengths)]
    return np.float32(
        normal(np.random.default_rng(seed), 200, len(strengths)) * strengths @ basis.T
    )


def kept(spaces, x):
    basis = np.asarray(spaces.layers["w"].basis, float)
    return np.sum((x @ basis) ** 2) / np.sum(np.float64(x) ** 2)


RULES = {
    "principal": functools.partial(jaxcl.principal_subspaces, previous=None),
    "task": lambda *args, **options: jaxcl.task_subspaces(*args, previous=None, **options)[0],
    "null": lambda *args, **options: jaxcl.null_spaces(*args, previous=None, **options).protected,
}


def test_layers_collects_only_those_and_freezes_the_others():
    model = protected.apply_fn, protected.PARAMS, [protected.OLD]
    mask = {name: name == "right" for name in protected.PARAMS}
    for some in (
        jaxcl.collect_moments(*model, layers="ri*"),
        jaxcl.collect_moments(*model, layers=mask),
        jaxcl.collect_samples(KEY, *model, layers=["right"]),
    ):
        assert (list(some.distinct), some.lookups) == (["right"], {})
    spaces = jaxcl.principal_subspaces(
        jaxcl.collect_moments(*model, layers="ri*"), energy=1.0, previous=None
    )
    assert spaces.layout == jaxcl.empty_subspaces(*model[:2], protected.OLD, layers="ri*").layout
    updates = protected.project(spaces)
    assert {name for name, update in updates.items() if update.any()} == {"right", "new_head"}
    new = jax.tree.map(np.add, protected.PARAMS, updates)
    assert_outputs_unchanged(protected.apply_fn, protected.PARAMS, new, protected.OLD)
    with pytest.raises(ValueError, match="selects none of the layers"):
        jaxcl.collect_moments(*model, layers="bias")


def test_the_longest_glob_gives_a_layer_its_option():
    layout = protected.moments(protected.OLD).layout
    shares = layout.per_layer("energy", {"e*": 0.1, "*": 0.2, "embed": 0.3, "exp*": 0.4})
    assert shares == {"embed": 0.3, "experts": 0.4, "left": 0.2, "right": 0.2}
    for bad in ({"e*": 1}, {"*": 1, "typo*": 1}):
        with pytest.raises(ValueError, match="Each name must match a layer"):
            layout.per_layer("energy", bad)
    with pytest.raises(ValueError, match="make one of them longer"):
        layout.per_layer("energy", {"*": 1, "l*": 1, "*t": 0.5})


@pytest.mark.parametrize("rule", RULES)
def test_a_sketch_is_exact_for_inputs_of_a_lower_rank(rule):
    x = rows([1, 1, 0.3, 0.1, 0.02])
    moments = collect(x[:100], x[100:], sketch_rank=16)
    assert moments.layers["w"].product.shape == (WIDTH, 16)
    assert moments.layers["w"].trace == pytest.approx(np.sum(x**2), rel=1e-5)
    spaces = RULES[rule](moments, energy=1.0)
    assert spaces.ranks == {"w": 5}
    assert_orthonormal(spaces)
    assert np.allclose(projector(spaces.layers["w"].basis), projector(DIRECTIONS[:, :5]), atol=1e-3)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_reaches_its_energy_from_a_sketch_or_freezes_the_layer(rule):
    x = rows(0.8 ** np.arange(WIDTH))
    moments = collect(x, sketch_rank=16)
    spaces = RULES[rule](moments, energy=0.9)
    assert kept(spaces, x) >= 0.9
    assert spaces.ranks["w"] <= RULES[rule](collect(x), energy=0.9).ranks["w"] + 1
    with pytest.warns(UserWarning, match=r"\['w'\] are frozen.*sketch_rank"):
        assert RULES[rule](moments, energy=0.999).ranks == {"w": WIDTH}
    assert RULES[rule](moments, energy=0.999, robust=False).ranks == {"w": 16}


def test_a_later_sketch_adds_only_what_is_new():
    first = jaxcl.principal_subspaces(
        collect(rows([1] * 4), sketch_rank=16), energy=1.0, previous=None
    )
    later = collect(rows([1] * 4, start=2), sketch_rank=16)
    assert jaxcl.principal_subspaces(later, energy=1.0, previous=first).ranks == {"w": 6}
    both, masks = jaxcl.task_subspaces(later, energy=1.0, previous=first)
    assert both.ranks == {"w": 6}
    assert masks["w"][4:6].all()
    assert not masks["w"][6:].any()


def test_sketches_add_up_and_are_saved(tmp_path):
    parts = rows([1] * 30), rows([2] * 30, start=20, seed=1)
    jaxcl.save(tmp_path / "a.npz", collect(parts[0], sketch_rank=16, normalize=True))
    with jax.threefry_partitionable(False):
        second = collect(parts[1], sketch_rank=16, normalize=True)
    merged = jaxcl.merge(jaxcl.load(tmp_path / "a.npz"), second)
    chex.assert_trees_all_close(merged, collect(*parts, sketch_rank=16, normalize=True), atol=1e-5)
    with pytest.raises(ValueError, match="same sketch_rank"):
        jaxcl.merge(merged, collect(parts[0], normalize=True))
    with pytest.raises(ValueError, match="normalize=True"):
        jaxcl.merge(merged, collect(parts[0], sketch_rank=16))
    with pytest.raises(ValueError, match="factor="):
        jaxcl.null_spaces(merged, factor=10, previous=None)


def test_sketches_of_groups_and_of_narrow_layers_protect():
    model = protected.apply_fn, protected.PARAMS
    moments = jaxcl.collect_moments(*model, [protected.OLD], sketch_rank={"*": 3, "embed": 8})
    assert moments.layers["embed"].gram.shape == (8, 8)
    assert moments.layers["experts"].product.shape == (2, 4, 3)
    for rule in RULES.values():
        new = jax.tree.map(np.add, model[1], protected.project(rule(moments, energy=1.0)))
        assert_outputs_unchanged(*model, new, protected.OLD)


def test_a_sketch_never_needs_a_square_matrix():
    def protect(x):
        moments = jaxcl.update_moments(None, dense, PARAMS, x, sketch_rank=4)
        first = jaxcl.principal_subspaces(moments, max_rank=8, previous=None)
        return jaxcl.principal_subspaces(moments, previous=first, max_rank=8)

    traced = equations(jax.make_jaxpr(protect)(np.ones((3, WIDTH), np.float32)))
    assert max(v.aval.size for equation in traced for v in equation.outvars) <= WIDTH * 12


def test_a_first_task_takes_one_eigendecomposition_and_no_other():
    def decompositions(**options):
        rule = functools.partial(
            jaxcl.principal_subspaces, energy=1.0, **{"previous": None, **options}
        )
        lowered = jax.jit(rule).trace(moments).lower(lowering_platforms=("cpu",))
        return lowered.as_text().count("custom_call @lapack")

    moments = jaxcl.collect_moments(dense, {"w": np.ones((7, 2))}, [np.eye(7)[:3]])
    first = jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    assert first.ranks == {"w": 3}
    assert decompositions() == 1 < decompositions(previous=first)


def test_the_memory_check_counts_all_layers_and_names_the_options(monkeypatch):
    params = [jnp.eye(WIDTH)] * 10

    def deep(params, x):
        for weight in params:
            x = jnp.tanh(x @ weight)
        return x

    def plan(**options):
        update = lambda x: jaxcl.update_moments(None, deep, params, x, **options)  # noqa: E731
        return jax.eval_shape(update, np.ones((2, WIDTH), np.float32))

    monkeypatch.setattr(memory, "device_memory", lambda: 6 * 4 * WIDTH**2)
    with pytest.raises(ValueError, match=r"10 layer\(s\).*sketch_rank=.*layers="):
        plan()
    assert len(plan(layers=["0", "1"]).distinct) == 2
    assert len(plan(sketch_rank=8).distinct) == 10


def with_large_rows(every, size):
    x = rows([1] * 8)
    x[::every] = size * DIRECTIONS[:, -1]
    return x


UNEVEN = {
    "one huge token in 50": with_large_rows(50, 1e3),
    "a large token in four": with_large_rows(4, 1e2),
    "the rest below the float32 floor": with_large_rows(50, 1e7),
    "squares that underflow": 1e-25 * rows([1] * 8),
}


@pytest.mark.parametrize("case", UNEVEN)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("sketch_rank", [None, 16])
def test_typical_rows_are_covered_or_their_layer_is_frozen(case, rule, sketch_rank):
    x, share = UNEVEN[case], 1.0 if "floor" in case else 0.97
    moments = collect(x, sketch_rank=sketch_rank)
    with pytest.warns(UserWarning, match=r"\['w'\] are frozen.*normalize=True"):
        assert RULES[rule](moments, energy=share, robust=False).ranks == {"w": WIDTH}
    with warnings.catch_warnings(action="ignore", category=jaxcl.errors.NoRoomWarning):
        spaces = RULES[rule](moments, energy=share)
    assert spaces.ranks == {"w": 9 if "token" in case else WIDTH}
    assert np.linalg.norm(x[1::4] @ protected.project(spaces, PARAMS)["w"]) < 0.01 * np.linalg.norm(
        np.float64(x[1::4]) @ PARAMS["w"]
    )
    spaces = RULES[rule](collect(x, sketch_rank=sketch_rank, normalize=True), energy=share)
    assert kept(spaces, x[1::4]) > 0.99


def test_a_huge_row_does_not_hide_what_a_sketch_misses():
    x = rows([1] * WIDTH)
    x[::50] = 1e4 * DIRECTIONS[:, 0]
    moments = collect(x, sketch_rank=16)
    with pytest.warns(UserWarning, match="are frozen"):
        assert jaxcl.principal_subspaces(moments, previous=None).ranks == {"w": WIDTH}
    assert jaxcl.drift(moments, PARAMS, {"w": 2 * PARAMS["w"]}).unmeasured == ("w",)


def test_uneven_rows_that_are_covered_draw_no_warning():
    x = with_large_rows(50, 1e2)
    assert kept(jaxcl.principal_subspaces(collect(x), energy=1.0, previous=None), x[1::4]) > 0.999


def test_local_spaces_freeze_a_layer_with_uncovered_typical_rows_too():
    x = with_large_rows(3, 1e3)

    def fit(**options):
        samples = jaxcl.collect_samples(KEY, dense, PARAMS, [x], **options)
        return jaxcl.local_subspaces(KEY, samples, anchors=2, rank=2, bandwidth=10.0, previous=None)

    with pytest.warns(UserWarning, match="are frozen"):
        assert fit().ranks == {"w": WIDTH}
    samples = jaxcl.collect_samples(KEY, dense, PARAMS, [x], normalize=True)
    assert np.allclose(np.linalg.norm(samples.layers["w"], axis=1), 1)
