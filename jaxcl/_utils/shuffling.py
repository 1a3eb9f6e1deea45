"""Shuffles examples, with one compiled program for all data sets of about the same size."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._utils.eager import array_module

_MAX_ROUNDS = 3


def padded_size(size: int, *, at_least: int = 4096) -> int:
    """Rounds a number of examples or steps up to a power of two."""
    return max(at_least, 1 << (size - 1).bit_length())


@functools.partial(jax.jit, static_argnames="size")
def _sort_keys(key: Array, size: int) -> Array:
    def draw(key: Array, _: None) -> tuple[Array, Array]:
        key, round_key = jax.random.split(key)
        return key, jax.random.bits(round_key, (size,), jnp.uint32)

    return jax.lax.scan(draw, key, length=_MAX_ROUNDS)[1]


def permutation(key: Array, size: int) -> Any:
    """Returns `jax.random.permutation(key, size)`, as a NumPy array unless it is traced.

    JAX's function sorts by random bits in a few rounds, and is compiled for each size. Here the
    bits are drawn at a padded size, which does not change the first `size` of them.
    """
    sort_keys = _sort_keys(key, padded_size(size))
    xp = array_module(sort_keys)
    order = xp.arange(size, dtype="int32")
    rounds = math.ceil(_MAX_ROUNDS * math.log(max(size, 1), 2**32 - 1))
    for row in xp.asarray(sort_keys)[:rounds, :size]:
        order = order[xp.argsort(row, stable=True)]
    return order
