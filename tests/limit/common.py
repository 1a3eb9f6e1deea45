"""Models whose Fisher matrices are known, and dense forms of a curvature to compare them with."""

import functools

import jax
import numpy as np

import jaxcl
from tests.common import KEY, WIDTH, init_params, mlp, normal

RNG = np.random.default_rng(0)
# Inputs whose directions differ in strength, so that the ellipsoid is far from a ball.
OLD = normal(RNG, 256, WIDTH) * np.geomspace(2, 0.05, WIDTH, dtype=np.float32)
NEW, LABELS = normal(RNG, 32, WIDTH), RNG.integers(0, 4, 32)
PARAMS = init_params()


@functools.cache
def mlp_curvature(rank=None):
    return jaxcl.collect_curvature(KEY, mlp, PARAMS, [OLD], rank=rank, previous=None)


def moved(params, size, seed=1):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: leaf + size * normal(rng, *leaf.shape), params)


def dense_factor(factor):
    vectors, values, rest = (np.asarray(part, float) for part in factor)
    return (vectors * (values - rest)) @ vectors.T + rest * np.eye(len(vectors))


def dense_fisher(fisher):
    """The Fisher matrix of a weight (width, outputs) that is flattened row by row."""
    return float(fisher.trace) * np.kron(dense_factor(fisher.inputs), dense_factor(fisher.outputs))


def assert_matrices_close(actual, expected, rtol):
    assert np.linalg.norm(actual - expected) <= rtol * np.linalg.norm(expected)
