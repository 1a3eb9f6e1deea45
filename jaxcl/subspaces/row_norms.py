"""Measures and equalises the norms of a layer's input rows, whose squares may underflow."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcl._utils.eager import array_module
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero

# Bin b counts the rows whose squared norm is within a factor √2 of 2^(b − 127).
NORM_BINS = 256
# Rows with a smaller squared norm have entries whose products are zero in float32.
UNDERFLOW = 2.0**-110
# Rows whose squared distance is a smaller share of their squared norm are equal up to round-off.
_EQUAL = 1e-10


def unit_rows(rows: Array) -> Array:
    """Scales each of rows (..., width) to norm 1. Zero rows stay zero."""
    rows = divide_or_zero(rows, jnp.max(jnp.abs(rows), axis=-1, keepdims=True))
    return divide_or_zero(rows, jnp.linalg.norm(rows, axis=-1, keepdims=True))


def norm_histogram(rows: Array) -> Array:
    """Counts the non-zero ones of rows (n, width) by their squared norm, in `NORM_BINS` bins.

    A row that differs from their mean by too little to show in XᵀX counts as one that underflows.
    """
    is_real, squares = jnp.any(rows != 0, axis=-1), jnp.sum(jnp.square(rows), axis=-1)
    deviations = jnp.sum(jnp.square(rows - divide_or_zero(rows.sum(0), is_real.sum())), axis=-1)
    is_lost = (deviations > _EQUAL * squares) & (deviations < 2 * GRAM_NOISE_FLOOR * squares)
    # The exponent of a float32 is its binary logarithm plus 127.
    exponents = (2**0.5 * squares).view(jnp.int32) >> 23
    bins = jnp.where(is_lost, 0, jnp.clip(exponents, 0, NORM_BINS - 1))
    return jnp.zeros(NORM_BINS, jnp.float32).at[bins].add(is_real)


def typical_squared_norm(histogram: ArrayLike) -> Array:
    """Returns the median squared norm of histograms (..., NORM_BINS), within a factor of √2."""
    xp = array_module(histogram)
    below = xp.cumsum(xp.asarray(histogram), axis=-1)
    return 2.0 ** (xp.argmax(2 * below >= below[..., -1:], axis=-1) - 127.0)
