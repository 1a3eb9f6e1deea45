"""Float32 products at full precision, and the decompositions built on them.

GPUs and TPUs round float32 operands by default, which would leak between 3e-4 and 2e-3 of every
projected step. So each product asks for full precision, and no global setting is touched.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

PRECISION = jax.lax.Precision.HIGHEST

# Round-off gives a float32 Gram matrix false eigenvalues of up to 5e-7 of the largest.
GRAM_NOISE_FLOOR = 6e-7


def einsum(subscripts: str, *operands: Array) -> Array:
    """Computes `jnp.einsum` in float32 at full precision."""
    return jnp.einsum(subscripts, *(x.astype(jnp.float32) for x in operands), precision=PRECISION)


def matmul(left: Array, right: Array) -> Array:
    """Computes `left @ right` in float32 at full precision."""
    return jnp.matmul(left.astype(jnp.float32), right.astype(jnp.float32), precision=PRECISION)


def _decompose(
    decomposition: Callable[[Array], Any], matrix: Array, **by_platform: Callable[[Array], Any]
) -> tuple[Array, ...]:
    """Decomposes one matrix. Under `vmap` on a CPU, the matrices are decomposed sequentially.

    A batched LAPACK call waits for workers of the thread pool that it runs in, so one such call
    per core deadlocks (seen with jaxlib 0.10.2 on two cores).
    """

    def decompose(matrix: Array) -> tuple[Array, ...]:
        return tuple(decomposition(matrix))

    return jax.lax.platform_dependent(
        matrix, cpu=sequential_vmap(decompose), default=decompose, **by_platform
    )


def _unless_failed(vectors: Array, values: Array) -> Array:
    """Makes the vectors NaN if a value is. Compared with a threshold, it would pass for zero."""
    return jnp.where(jnp.isfinite(values).all(), vectors, jnp.nan)


def _refined_eigh(symmetric: Array) -> tuple[Array, Array]:
    """Computes `jnp.linalg.eigh`, with each eigenvalue replaced by its vector's Rayleigh quotient.

    A TPU's Jacobi rotations leave false eigenvalues above `GRAM_NOISE_FLOOR`, which would inflate
    every rank. The error of a quotient is only of second order in the error of its vector.
    """
    _, vectors = jnp.linalg.eigh(symmetric)
    vectors /= jnp.linalg.norm(vectors, axis=0)
    values = jnp.sum(vectors * matmul(symmetric, vectors), axis=0)
    order = jnp.argsort(values)
    return values[order], vectors[:, order]


def eigh(symmetric: Array) -> tuple[Array, Array]:
    """Returns the eigenvalues (n,), largest first, and the eigenvectors (n, n) as columns."""
    values, vectors = _decompose(jnp.linalg.eigh, symmetric, tpu=_refined_eigh)
    return values[::-1], _unless_failed(vectors[:, ::-1], values)


def qr(matrix: Array) -> tuple[Array, Array]:
    """Returns the thin QR decomposition of one matrix."""
    orthonormal, triangle = _decompose(jnp.linalg.qr, matrix)
    return orthonormal, triangle


def left_svd(matrix: Array) -> tuple[Array, Array]:
    """Returns the left singular vectors and the singular values of one matrix, largest first."""
    vectors, values, _ = _decompose(functools.partial(jnp.linalg.svd, full_matrices=False), matrix)
    return _unless_failed(vectors, values), values


def divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    """Divides where the denominator is positive, and returns zero elsewhere. NaN stays NaN."""
    is_zero = denominator <= 0
    return jnp.where(is_zero, 0, numerator / jnp.where(is_zero, 1, denominator))


def frobenius_norms(matrices: Array) -> Array:
    """Returns the Frobenius norms of matrices (..., m, n). The gradient at zero is 0, not NaN."""
    squares = jnp.sum(jnp.square(matrices), axis=(-2, -1))
    is_zero = squares == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squares)))
