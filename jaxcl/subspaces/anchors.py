"""The two ways in which the LMSP paper places anchors.

An anchor is a row and a column of the representation matrix. Each rule here picks along one axis,
and is called once for rows and once for columns.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.subspaces.kernels import squared_distances
from jaxcl.subspaces.linalg import divide_or_zero, matmul

_LLOYD_ITERATIONS = 10


def random_anchors(key: Array, vectors: Array, count: int) -> Array:
    """Draws `count` rows of `vectors` (n, k) uniformly, and repeats none until all are used.

    Zero rows, such as dead units, are left out: they have no neighbourhood.
    """
    is_zero = jnp.all(vectors == 0, axis=1)
    order = jnp.argsort(jax.random.uniform(key, is_zero.shape) + 2 * is_zero)
    return vectors[order[jnp.arange(count) % jnp.maximum(jnp.sum(~is_zero), 1)]]


def kmeans_anchors(key: Array, vectors: Array, count: int) -> Array:
    """The centres (count, k) of the non-zero rows of `vectors` (n, k), by Lloyd's algorithm."""
    is_used = jnp.any(vectors != 0, axis=1)

    def move_centres(_: int, centres: Array) -> Array:
        nearest = jnp.argmin(squared_distances(centres, vectors), axis=0)
        members = (nearest == jnp.arange(count)[:, None]) & is_used
        sizes = jnp.sum(members, axis=1, keepdims=True)
        return jnp.where(sizes > 0, divide_or_zero(matmul(members, vectors), sizes), centres)

    return jax.lax.fori_loop(
        0, _LLOYD_ITERATIONS, move_centres, random_anchors(key, vectors, count)
    )


ANCHOR_RULES: Mapping[str, Callable[[Array, Array, int], Array]] = {
    "random": random_anchors,
    "kmeans": kmeans_anchors,
}
