"""The baselines' transformations, against values worked out by hand, NumPy or SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcl
from jaxcl import transforms
from tests.common import WIDTH, init_params, mlp, normal, seeds
from tests.subspaces.strategies import with_rank


def tree(vectors):
    """The last axis is cut into two leaves, which the rules must read as one vector."""
    vectors = np.asarray(vectors, np.float32)
    return {"a": vectors[..., :1], "b": vectors[..., 1:]}


@functools.cache
def compiled_step(make, **options):
    chain = optax.chain(make(**options), optax.sgd(1.0))
    return jax.jit(lambda gradient, extra: chain.update(gradient, chain.init(gradient), **extra)[0])


def apply(make, gradient, options=(), **extra):
    extra = {name: value if "value" in name else tree(value) for name, value in extra.items()}
    updates = compiled_step(make, **dict(options))(tree(gradient), extra)
    return -np.concatenate([updates["a"], updates["b"]])


@pytest.mark.parametrize(
    ("reference", "expected"), [([-1, 1], [2, 2]), ([1, 1], [3, 1]), ([0, 0], [3, 1])]
)
def test_agem_removes_only_a_conflict(reference, expected):
    turned = apply(transforms.project_to_half_space, [3, 1], reference=reference)
    np.testing.assert_allclose(turned, expected)


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        ([[-1, 0, 0], [0, 1, 0]], [0, 1.5, 2]),  # v = (3, 0.5): the second is at the margin.
        ([[1, 0, 0], [0, 1, 0]], [3, 1, 2]),
        ([[-1, 0, 0], [-1, 0, 0]], [0, 1, 2]),
        ([[-1, 0, 0], [0, 0, 0]], [0, 1, 2]),
    ],
)
def test_gem_by_hand(references, expected):
    turned = apply(transforms.project_to_cone, [3, 1, 2], {"ridge": 0.0}, references=references)
    np.testing.assert_allclose(turned, expected, atol=1e-5)


# (references, parameters): fewer references than parameters, one, and more.
@settings(max_examples=50)
@given(seeds, with_rank(st.sampled_from([(5, 12), (1, 12), (5, 3)]), lambda shape: shape[0]))
def test_gem_solves_its_quadratic_program(seed, size):
    rng, ((count, width), nonzero) = np.random.default_rng(seed), size
    references = normal(rng, count, width) + normal(rng, width)
    references[nonzero:] = 0
    gradient = normal(rng, width) - 5 * references[0]
    stacked, target = (
        np.vstack([references.T, 1e-3**0.5 * np.eye(count)]),
        np.pad(gradient, (0, count)),
    )
    best = scipy.optimize.lsq_linear(stacked, -target, (0.5, np.inf), "bvls").x
    best *= np.any(references @ gradient < 0)  # Without a conflict, the margin is not added.
    turned = apply(transforms.project_to_cone, gradient, references=references)
    np.testing.assert_allclose(turned, gradient + best @ references, atol=2e-3)


def test_mega_one_adds_by_the_ratio_of_losses():
    given = {"reference": [0, 1], "reference_value": 3.0}
    np.testing.assert_allclose(
        apply(transforms.add_reference, [1, 0], value=2.0, **given), [1, 1.5]
    )
    np.testing.assert_allclose(apply(transforms.add_reference, [1, 0], value=0.0, **given), [0, 1])


@pytest.mark.parametrize("between", [0.3, 1.5, 2.8])
@pytest.mark.parametrize("ratio", [0.0, 0.5, 4.0])
def test_mega_two_turns_by_the_best_angle(between, ratio):
    angles = np.linspace(0, np.pi / 2, 100_001)
    best = angles[np.argmax(np.cos(angles) + ratio * np.cos(between - angles))]
    given = {"reference": [7 * np.cos(between), 7 * np.sin(between)], "reference_value": 2 * ratio}
    turned = apply(transforms.turn_to_reference, [3, 0], value=2.0, **given)
    np.testing.assert_allclose(turned, [3 * np.cos(best), 3 * np.sin(best)], atol=1e-4)


@pytest.mark.parametrize(
    ("gradient", "reference"),
    [([3, 1], [6, 2]), ([3, 1], [-6, -2]), ([3, 1], [0, 0]), ([0, 0], [1, 2])],
)
def test_mega_two_leaves_a_gradient_with_no_plane_to_turn_in(gradient, reference):
    given = {"reference": reference, "reference_value": 5.0, "value": 1.0}
    np.testing.assert_allclose(apply(transforms.turn_to_reference, gradient, **given), gradient)


def linear(params, inputs):
    return inputs @ params["w"] + params["b"]


def test_sgp_damps_each_direction_by_its_importance_even_in_a_full_layer():
    params = {"w": jnp.ones((3, 2)), "b": jnp.ones(2)}
    moments = jaxcl.collect_moments(linear, params, [np.diag([3.0, 2.0, 1.0])])
    with pytest.warns(UserWarning, match="No room"):
        spaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    damping = transforms.damp_gradients(spaces, {"w": jnp.array([1.0, 0.75, 0.0])})
    updates, _ = jax.jit(damping.update)(params, damping.init(params))
    np.testing.assert_allclose(updates["w"], [[0, 0], [0.25, 0.25], [1, 1]], atol=1e-6)
    np.testing.assert_array_equal(updates["b"], 0)
    with pytest.raises(TypeError, match="true projection"):
        jaxcl.constrain(damping, optax.adam(0.1))
    with pytest.raises(ValueError, match="importances must have the shapes"):
        transforms.damp_gradients(spaces, {"w": jnp.ones(2)})


def test_owms_projector_stays_small_along_an_input_that_repeats_below_round_off():
    params, inputs = (
        {"w": jnp.ones((WIDTH, 1)), "b": jnp.ones(1)},
        normal(np.random.default_rng(0), 1, WIDTH),
    )
    layout = jaxcl.empty_subspaces(linear, params, inputs).layout
    owm = transforms.scale_by_inverse_moments(linear, layout, alpha=1e-5)
    state = jax.lax.fori_loop(
        0, 20_000, lambda _, s: owm.update(params, s, params, inputs=inputs)[1], owm.init(params)
    )
    assert np.abs(inputs @ np.asarray(state.inverses["w"])).max() < 1e-5


def test_owm_multiplies_by_the_inverse_of_the_batch_means_moment():
    rng, params = np.random.default_rng(0), init_params()
    batches = normal(rng, 6, 4, WIDTH)
    layout = jaxcl.empty_subspaces(mlp, params, batches[0]).layout
    owm = transforms.scale_by_inverse_moments(mlp, layout, alpha=(0.5, 2.0))
    state, update = owm.init(params), jax.jit(owm.update)
    for batch in batches:
        updates, state = update(params, state, params, inputs=batch)
    inputs = {"hidden": batches, "head": np.tanh(batches @ np.asarray(params["hidden"]))}
    for (path, rows), alpha in zip(inputs.items(), (0.5, 2.0), strict=True):
        means = rows.mean(axis=1, dtype=float)
        expected = np.linalg.solve(np.eye(WIDTH) + means.T @ means / alpha, params[path])
        np.testing.assert_allclose(updates[path], expected, atol=1e-5)
