"""A 3 × 3 convolution with a quarter of the multiplications.

It is F(4 × 4, 3 × 3) from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks":
each tile of 4 × 4 outputs is Aᵀ [(G k Gᵀ) ⊙ (Bᵀ x B)] A, for the 6 × 6 inputs x under it. In
float32 the error is about 1e-5 of the outputs' size.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

TILE = 4


def _on_both_axes(*rows: tuple[float, ...]) -> np.ndarray:
    return np.kron(rows, rows).astype(np.float32)


# Polynomials are evaluated at 0, ±1, ±2 and ∞, multiplied there, and interpolated.
_OF_INPUTS = _on_both_axes(
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_OF_KERNEL = _on_both_axes(
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_TO_OUTPUTS = _on_both_axes(
    (1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)
)


def _tiles(array: Array, axis: int) -> Array:
    """Splits an axis of length 4 (n + 1) into n overlapping tiles of 6."""
    blocks = array.reshape(*array.shape[:axis], -1, TILE, *array.shape[axis + 1 :])
    own, following = (
        jax.lax.slice_in_dim(blocks, start, end, axis=axis) for start, end in ((0, -1), (1, None))
    )
    return jnp.concatenate([own, jax.lax.slice_in_dim(following, 0, 2, axis=axis + 1)], axis + 1)


def winograd(images: Array, kernel: Array, *, padding: int) -> Array:
    """Convolves NHWC images with a 3 × 3 kernel. The outputs' sides must be multiples of `TILE`."""
    padded = jnp.pad(images, [(0, 0), *[(padding, padding + 2)] * 2, (0, 0)])
    tiles = _tiles(_tiles(padded, 2), 1).transpose(2, 4, 0, 1, 3, 5)
    *_, count, rows, columns, channels = tiles.shape
    inputs = (_OF_INPUTS @ tiles.reshape(36, -1)).reshape(36, -1, channels)
    weights = (_OF_KERNEL @ kernel.reshape(9, -1)).reshape(36, channels, -1)
    outputs = _TO_OUTPUTS @ (inputs @ weights).reshape(36, -1)
    outputs = outputs.reshape(TILE, TILE, count, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return outputs.reshape(count, TILE * rows, TILE * columns, -1)
