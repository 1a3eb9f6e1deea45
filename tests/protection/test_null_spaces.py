import functools

import chex
import jax
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxcl
from jaxcl.testing import assert_orthogonal, assert_outputs_unchanged
from tests import protected
from tests.common import assert_full_precision, low_rank_rows, normal, orthonormal, projector, seeds
from tests.subspaces.strategies import spanning_rows, with_rank

WIDTH = 64
RNG = np.random.default_rng(0)
BASIS = orthonormal(RNG, WIDTH, WIDTH)
PARAMS = {"w": normal(RNG, WIDTH, 3)}


def linear(params, inputs):
    return inputs @ params["w"]


@jax.jit
def add_batch(collected, params, inputs):
    """Compiles once for each shape, where `collect_moments` does so at every call."""
    return jaxcl.update_moments(collected, linear, params, inputs)


def moments(*batches, params=PARAMS):
    return functools.reduce(lambda sums, batch: add_batch(sums, params, batch), batches, None)


def size(*batches, **rule):
    return jaxcl.null_spaces(moments(*batches), **{"previous": None, **rule}).sizes["w"]


@functools.partial(jax.jit, static_argnames=("normalize", "free"))
def project(null, updates=PARAMS, **options):
    transform = jaxcl.project_to_null_space(null, **options)
    return transform.update(updates, transform.init(updates))[0]


@jax.jit
def plain_step(null, gradients):
    optimizer = optax.chain(jaxcl.project_to_null_space(null), optax.sgd(0.1))
    return optimizer.update(gradients, optimizer.init(gradients), gradients)


@settings(max_examples=50)
@given(seeds, with_rank(st.sampled_from([WIDTH, 1])), st.sampled_from([0, 1, 192]))
@example(0, (WIDTH, 8), 248)
@example(0, (WIDTH, 56), 200)
def test_the_plain_chain_is_stable_and_plastic(seed, size, spare_rows):
    """The two conditions of LRFR: C ΔW = 0, and ⟨−ΔW, G⟩ ≥ 0."""
    rng, (width, rank) = np.random.default_rng(seed), size
    basis, count = orthonormal(rng, width, width), rank + spare_rows
    old = spanning_rows(rng, count, basis[:, :rank], padded_to=256)
    gradients = {"w": normal(rng, width, 3)}
    null = jaxcl.null_spaces(
        moments(old, params=gradients), energy=1.0, warn_if_full=False, previous=None
    )
    updates, state = jax.device_get(plain_step(null, gradients))
    step = updates["w"]
    np.testing.assert_allclose(old.T @ old / max(count, 1) @ step, 0, atol=1e-6)
    assert np.vdot(-step, gradients["w"]) > 0 if rank < width else not step.any()
    np.testing.assert_allclose(step, -0.1 * projector(basis[:, rank:]) @ gradients["w"], atol=1e-5)
    assert max(map(np.size, jax.tree.leaves(state))) <= WIDTH * WIDTH // 2


@pytest.mark.parametrize("rule", [{}, {"energy": 1.0}, {"factor": 10.0}])
def test_a_singular_covariance_gives_its_whole_null_space_however_it_was_batched(rule):
    old = low_rank_rows(RNG, 200, BASIS[:, :8])
    assert size(old, **rule) == size(*[old] * 10, **rule) == size(*np.split(old, 20), **rule) == 56


def test_each_rule_frees_what_it_says():
    values = np.array([900, 90, 8, 1.5, 0.4, 0.1])
    counts = np.ceil(values).astype(int)  # A few huge rows would freeze the layer.
    old = np.zeros((counts.sum(), WIDTH), np.float32)
    old[:, :6] = np.repeat(np.diag(np.sqrt(values / counts)), counts, axis=0)
    # The 58 inputs that are always zero are null outright, and are not taken for λ_min.
    assert [size(old, energy=energy, robust=False) - 58 for energy in (0.98, 0.995, 1.0)] == [
        4,
        3,
        0,
    ]
    assert [size(old, factor=factor, robust=False) - 58 for factor in (3.0, 10.0, 30.0)] == [
        1,
        2,
        3,
    ]
    null = jaxcl.null_spaces(moments(old), factor=10.0, robust=False, previous=None)
    assert (null.covariance_ranks["w"], null.energy_released["w"]) == (6, pytest.approx(0.5 / 1000))
    np.testing.assert_allclose(np.asarray(project(null)["w"])[:4], 0, atol=1e-6)


@pytest.mark.parametrize("robust", [True, False])
def test_the_factor_rule_gives_way_where_it_would_release_everything(robust):
    white = np.eye(WIDTH, dtype=np.float32)
    with pytest.warns(UserWarning, match="No room"):
        assert size(white, factor=10.0, robust=robust) == 0
    assert size(white[:8], factor=10.0, robust=robust) == WIDTH - 8
    with pytest.warns(UserWarning, match="No room"):
        assert size(white) == 0
    assert size(0 * white) == size(0 * white, factor=10.0) == WIDTH


def test_covariances_accumulate_over_tasks_and_replace_each_other():
    first, second = (low_rank_rows(RNG, 64, BASIS[:, i : i + 20]) for i in (0, 20))
    early = jaxcl.null_spaces(moments(first), energy=1.0, previous=None)
    late = jaxcl.null_spaces(moments(second), energy=1.0, previous=early)
    assert (early.sizes, late.sizes) == ({"w": 44}, {"w": 24})
    optimizer = jaxcl.constrain(jaxcl.project_to_null_space(early), optax.adamw(0.1), before=False)
    state = jaxcl.replace_subspaces(optimizer.init(PARAMS), late)
    updates, _ = jax.jit(optimizer.update)(PARAMS, state, PARAMS)
    assert_orthogonal(updates, late)
    new = optax.apply_updates(PARAMS, updates)
    assert_outputs_unchanged(linear, PARAMS, new, np.vstack([first, second]))
    with pytest.raises(ValueError, match="previous="):
        jaxcl.replace_subspaces(state, early)


def test_groups_tables_and_biases_are_protected_also_under_jit():
    def step(collected):
        return project(jaxcl.null_spaces(collected, energy=1.0, previous=None), protected.PARAMS)

    collected = protected.moments(protected.OLD)
    expected = protected.project(protected.subspaces(protected.OLD))
    chex.assert_trees_all_close(step(collected), jax.jit(step)(collected), expected, atol=1e-4)
    assert_full_precision(step, collected)


def test_the_authors_scaling_is_a_quarter_in_16_dimensions_and_no_projection():
    null = jaxcl.null_spaces(
        moments(low_rank_rows(RNG, 256, BASIS[:, :48])), energy=1.0, previous=None
    )
    np.testing.assert_allclose(
        project(null, normalize=True)["w"], project(null)["w"] / 4, atol=1e-7
    )
    np.testing.assert_array_equal(project(null, normalize=True, free="w")["w"], PARAMS["w"])
    with pytest.raises(TypeError, match="true projection"):
        jaxcl.constrain(jaxcl.project_to_null_space(null, normalize=True), optax.adam(0.1))


def test_batch_means_miss_inputs_that_cancel():
    old = normal(RNG, 4, WIDTH)
    mean = old.mean(axis=0)
    averaged = jaxcl.collect_moments(linear, PARAMS, [old], batch_mean=True).layers["w"]
    np.testing.assert_allclose(averaged.gram, np.outer(mean, mean), atol=1e-6)
    both = np.stack([old[0], -old[0]])
    assert jaxcl.null_spaces(
        jaxcl.collect_moments(linear, PARAMS, [both], batch_mean=True), previous=None
    ).sizes == {"w": WIDTH}
    assert size(both) == WIDTH - 1


def test_batch_means_of_a_convolution_are_the_patches_of_the_mean_image():
    def convolve(kernel, images):
        return jax.lax.conv(images, kernel, (1, 1), "SAME")

    kernel, images = np.ones((2, 3, 2, 2), "float32"), normal(RNG, 5, 3, 4, 4)
    chex.assert_trees_all_close(
        jaxcl.collect_moments(convolve, kernel, [images], batch_mean=True),
        jaxcl.collect_moments(convolve, kernel, [images.mean(axis=0, keepdims=True)]),
        atol=1e-5,
    )


def test_misuse_raises():
    collected = moments(normal(RNG, 4, WIDTH))
    null, spaces = (
        jaxcl.null_spaces(collected, previous=None),
        jaxcl.principal_subspaces(collected, previous=None),
    )
    for wrong in (
        lambda: jaxcl.project_to_null_space(collected),
        lambda: jaxcl.project_gradients(null),
        lambda: jaxcl.null_spaces(collected, previous=spaces),
        lambda: jaxcl.principal_subspaces(collected, previous=null),
    ):
        with pytest.raises(TypeError, match=r"must be (NullSpaces|Subspaces)"):
            wrong()
    with pytest.raises(ValueError, match="no subspaces of this type"):
        jaxcl.replace_subspaces(jaxcl.project_gradients(spaces).init(PARAMS), null)
    for rule in ({"energy": 0.0}, {"factor": 0.5}, {"energy": 0.9, "factor": 10.0}):
        with pytest.raises(ValueError, match=next(iter(rule))):
            jaxcl.null_spaces(collected, previous=None, **rule)
    with pytest.raises(ValueError, match="layer 'w'"):
        jaxcl.null_spaces(
            jax.tree.map(lambda array: np.asarray(array) * np.nan, collected), previous=None
        )


@pytest.mark.parametrize("robust", [True, False])
@pytest.mark.parametrize("counts", [(5, 5000, 5000), (5000, 5, 5000), (5000, 5000, 5)])
def test_a_large_task_does_not_drown_out_a_small_one(counts, robust):
    null, params = None, {"w": np.ones((4, 2), "float32")}
    for row, count in zip(np.eye(4, dtype=np.float32), counts, strict=False):
        collected = moments(np.tile([row, -row], (count, 1)), params=params)
        null = jaxcl.null_spaces(collected, previous=null, robust=robust)
    assert null.sizes == jaxcl.null_spaces(null.moments, previous=None).sizes == {"w": 1}
