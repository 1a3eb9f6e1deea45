"""Models whose Fisher matrices are known, and dense forms of a curvature to compare them with."""

import functools

import jax
import numpy as np
import optax

import jaxcl
from tests.common import KEY, WIDTH, init_params, mlp, normal

RNG = np.random.default_rng(0)
# Inputs whose directions differ in strength, so that the ellipsoid is far from a ball.
OLD = normal(RNG, 256, WIDTH) * np.geomspace(2, 0.05, WIDTH, dtype=np.float32)
NEW, LABELS = normal(RNG, 32, WIDTH), RNG.integers(0, 4, 32)
PARAMS = init_params()


@functools.cache
def mlp_curvature(rank=None):
    return jaxcl.collect_curvature(
        KEY, mlp, PARAMS, [OLD], rank=rank, likelihood="categorical", previous=None
    )


def undamped(curvature):
    return curvature.replace(damping=(0.0, 0.0))


def trained(optimizer, params, loss, steps=200):
    """The parameters and the optimizer's state after some steps on a loss without a batch."""

    def step(_, carry):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))


def curvature_of(apply_fn, params, batches, likelihood="categorical", previous=None, **options):
    return jaxcl.collect_curvature(
        KEY, apply_fn, params, batches, likelihood=likelihood, previous=previous, **options
    )


def moved(params, size, seed=1):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: leaf + size * normal(rng, *leaf.shape), params)


def dense_factor(factor, damping=0.0):
    vectors, values, rest = (np.asarray(part, float) for part in factor)
    identity = np.eye(len(vectors))
    matrix = (vectors * (values - rest)) @ vectors.T + rest * identity
    return matrix + damping * identity / len(identity)


def dense_fisher(fisher, damping=(0.0, 0.0)):
    """The Fisher matrix of a weight (width, outputs) that is flattened row by row."""
    return float(fisher.trace) * np.kron(*map(dense_factor, fisher[:2], damping))


def assert_matrices_close(actual, expected, rtol):
    assert np.linalg.norm(actual - expected) <= rtol * np.linalg.norm(expected)
