"""The smoothing kernels and distances of the LMSP paper (its Appendix C)."""

import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array

from jaxcl.subspaces.linalg import divide_or_zero, matmul


def _silverman(z: Array) -> Array:
    # Negative weights would make the objective unbounded, so the kernel ends at its first zero.
    phase = z / math.sqrt(2) + math.pi / 4
    wave = math.sqrt(2) * jnp.exp(-z / math.sqrt(2)) * jnp.sin(phase)
    return jnp.where(phase < math.pi, wave, 0)


# Functions of z = distance / bandwidth ≥ 0. The paper gives them up to a factor; here K(0) = 1.
KERNELS: Mapping[str, Callable[[Array], Array]] = {
    "uniform": lambda z: jnp.where(z < 1, 1.0, 0.0),
    "logistic": lambda z: 4 / (jnp.exp(z) + 2 + jnp.exp(-z)),
    "gaussian": lambda z: jnp.exp(-(z**2) / 2),
    "triangular": lambda z: jnp.where(z < 1, 1 - z, 0),
    "cosine": lambda z: jnp.where(z < 1, jnp.cos(math.pi * z / 2), 0),
    "epanechnikov": lambda z: jnp.where(z < 1, 1 - z**2, 0),
    "silverman": _silverman,
}


def unit_vectors(vectors: Array) -> Array:
    """Scales each row to length 1. Zero rows stay zero."""
    return divide_or_zero(vectors, jnp.linalg.norm(vectors, axis=-1, keepdims=True))


def squared_distances(anchors: Array, vectors: Array) -> Array:
    """‖a − v‖², (m, n), between the rows of `anchors` (m, k) and of `vectors` (n, k)."""
    squares = jnp.sum(anchors**2, axis=1)[:, None] + jnp.sum(vectors**2, axis=1)
    return jnp.maximum(squares - 2 * matmul(anchors, vectors.T), 0)


def _angular(anchors: Array, vectors: Array) -> Array:
    """Angles in radians. A zero vector has no direction, and counts as at a right angle to all."""
    return jnp.arccos(jnp.clip(matmul(unit_vectors(anchors), unit_vectors(vectors).T), -1, 1))


def _euclidean(anchors: Array, vectors: Array) -> Array:
    """In units of the vectors' RMS length, so that one bandwidth suits all layers and both axes."""
    mean_square = jnp.mean(jnp.sum(vectors**2, axis=1))
    return jnp.sqrt(divide_or_zero(squared_distances(anchors, vectors), mean_square))


DISTANCES: Mapping[str, Callable[[Array, Array], Array]] = {
    "angular": _angular,
    "euclidean": _euclidean,
}


def kernel_weights(
    anchors: Array, vectors: Array, *, kernel: str, distance: str, bandwidth: float
) -> Array:
    """K(d(a, v) / h) in [0, 1], (m, n), for the rows of `anchors` (m, k) and `vectors` (n, k)."""
    return jnp.clip(KERNELS[kernel](DISTANCES[distance](anchors, vectors) / bandwidth), 0, 1)
