"""`project_params` and `predicted_kl`, against a general solver and against hard projection."""

import chex
import jax
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jaxcl
from jaxcl.subspaces.ellipsoid import kept_fractions
from jaxcl.testing import assert_outputs_unchanged
from tests.common import KEY, WIDTH, assert_full_precision, linear_net, mlp, normal, orthonormal
from tests.limit.common import OLD, PARAMS, dense_fisher, mlp_curvature, moved, undamped


# At rank 4, the head's outputs are complete. At rank 2, its inputs and outputs both have a rest.
@pytest.mark.parametrize("rank", [None, 4, 2])
def test_the_projection_is_the_nearest_point_that_a_general_solver_finds(rank):
    rng = np.random.default_rng(0)
    params = {"head": normal(rng, 6, 4), "hidden": normal(rng, 3, 6)}
    curvature = jaxcl.collect_curvature(
        KEY, mlp, params, [OLD[:, ::6]], rank=rank, likelihood="categorical", previous=None
    )
    blocks = (dense_fisher(curvature.layers[path], curvature.damping) for path in sorted(params))
    form = len(params) / 2 * scipy.linalg.block_diag(*blocks)

    def change(new):
        return np.asarray(ravel_pytree(optax.tree.sub(new, params))[0], float)

    new = moved(params, 0.5)
    wanted = change(new)
    np.testing.assert_allclose(
        jaxcl.predicted_kl(curvature, new), wanted @ form @ wanted, rtol=1e-4
    )
    solved = scipy.optimize.minimize(
        lambda x: (np.sum((x - wanted) ** 2), 2 * (x - wanted)),
        np.zeros_like(wanted),
        jac=True,
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda x: 0.02 - x @ form @ x},
        options={"ftol": 1e-10, "maxiter": 1000},
    )
    assert solved.success
    projected = jaxcl.project_params(curvature, new, max_estimated_kl=0.02)
    np.testing.assert_allclose(change(projected), solved.x, atol=2e-4)


@pytest.mark.parametrize("rank", [None, 3])
@pytest.mark.parametrize("max_kl", [1e-5, 0.1])
def test_a_projection_ends_on_the_limit_and_is_idempotent(rank, max_kl):
    curvature = mlp_curvature(rank)
    once = jaxcl.project_params(curvature, moved(PARAMS, 1.0), max_estimated_kl=max_kl)
    np.testing.assert_allclose(jaxcl.predicted_kl(curvature, once), max_kl, rtol=1e-3)
    chex.assert_trees_all_close(
        jaxcl.project_params(curvature, once, max_estimated_kl=max_kl), once, atol=1e-5
    )


@pytest.mark.parametrize("rank", [None, 3])
def test_parameters_within_the_limit_are_not_touched(rank):
    near = moved(PARAMS, 1e-3)
    chex.assert_trees_all_equal(
        jaxcl.project_params(mlp_curvature(rank), near, max_estimated_kl=0.1), near
    )


@pytest.mark.parametrize("rank", [None, 3])
def test_a_vanishing_limit_without_damping_gives_hard_projection(rank):
    rng = np.random.default_rng(0)
    inputs = normal(rng, 256, 3) @ orthonormal(rng, WIDTH, 3).T
    # With full-rank output gradients, the curvature vanishes only outside the inputs' span.
    params = {**PARAMS, "head": orthonormal(rng, WIDTH, WIDTH)}
    curvature = jaxcl.collect_curvature(
        KEY, linear_net, params, [inputs], rank=rank, likelihood="gaussian", previous=None
    )
    new = moved(params, 0.1)
    spaces = jaxcl.principal_subspaces(
        jaxcl.collect_moments(linear_net, params, [inputs]), energy=1.0, previous=None
    )
    projection = jaxcl.project_gradients(spaces)
    hard, _ = projection.update(optax.tree.sub(new, params), projection.init(params))
    soft = jaxcl.project_params(undamped(curvature), new, max_estimated_kl=1e-14)
    chex.assert_trees_all_close(optax.tree.sub(soft, params), hard, atol=1e-5)
    assert_outputs_unchanged(lambda p, x: x @ p["hidden"], params, soft, inputs)


@pytest.mark.parametrize("excess", [1.01, 1e3, 1e8, 1e20])
def test_newtons_method_converges_on_a_spectrum_of_twelve_decades(excess):
    values = np.geomspace(1e4, 1e-8, 500)
    bound = values.sum() / excess
    log_multiplier = scipy.optimize.brentq(
        lambda t: np.sum(values / (1 + np.exp(t) * values) ** 2) - bound, -50, 80
    )
    kept = kept_fractions(
        {"": np.float32(values)}, {"": np.ones(500, np.float32)}, np.float32(bound)
    )
    np.testing.assert_allclose(kept[""], 1 / (1 + np.exp(log_multiplier) * values), rtol=1e-3)


def test_the_functions_can_be_traced_and_keep_full_precision():
    curvature, new = mlp_curvature(3), moved(PARAMS, 1.0)

    def kl_at(max_kl):
        return jaxcl.predicted_kl(
            curvature, jaxcl.project_params(curvature, new, max_estimated_kl=max_kl)
        )

    limits = np.array([0.01, 0.1, 0.0, -1.0], np.float32)
    np.testing.assert_allclose(jax.vmap(kl_at)(limits), [0.01, 0.1, np.nan, np.nan], rtol=1e-3)
    assert_full_precision(kl_at, 0.1)


@pytest.mark.parametrize("max_kl", [0, -0.1, np.nan, np.inf, "0.1"])
def test_the_limit_must_be_a_positive_number(max_kl):
    with pytest.raises(ValueError, match="max_estimated_kl must be"):
        jaxcl.project_params(mlp_curvature(), PARAMS, max_estimated_kl=max_kl)
    with pytest.raises(ValueError, match="max_estimated_kl must be"):
        jaxcl.limit_forgetting(mlp_curvature(), max_estimated_kl=max_kl)
