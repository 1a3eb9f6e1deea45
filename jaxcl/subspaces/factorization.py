"""Kernel-weighted alternating minimisation for one anchor (LMSP, Section 4.1).

The objective is Σᵢⱼ uᵢ vⱼ ([A Bᵀ]ᵢⱼ − Rᵢⱼ)² + λ (‖A‖² + ‖B‖²). The kernel matrix u vᵀ has rank
one and is never built. Under `vmap` over anchors, a half-step is one product with the shared R.
"""

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero, eigh, left_svd, matmul, qr


class LocalModel(struct.PyTreeNode):
    """R ≈ A Bᵀ near one anchor. Several models are stacked on a leading axis.

    Attributes:
        left: A, (rows, rank).
        right: B, (columns, rank).
        row_weights: u, (rows,).
        column_weights: v, (columns,).
    """

    left: Array
    right: Array
    row_weights: Array
    column_weights: Array


def _solve_rows(
    matrix: Array, fixed: Array, row_weights: Array, column_weights: Array, ridge: float
) -> Array:
    """Solves (uᵢ G + λI) aᵢ = uᵢ Bᵀ diag(v) Rᵢ for all rows i, with G = Bᵀ diag(v) B.

    One eigendecomposition of G serves every row. Where the system is singular, as for a row of
    weight zero or an anchor with fewer neighbours than the rank, this is its shortest solution.
    """
    weighted = column_weights[:, None] * fixed
    values, vectors = eigh(matmul(fixed.T, weighted))
    is_signal = values > 2 * GRAM_NOISE_FLOOR * values[0]
    # Dividing through by uᵢ keeps tiny weights from underflowing.
    gains = divide_or_zero(1.0, values + divide_or_zero(ridge, row_weights)[:, None])
    gains = jnp.where(is_signal & (row_weights[:, None] > 0), gains, 0)
    return matmul(gains * matmul(matrix, matmul(weighted, vectors)), vectors.T)


def altmin(
    key: Array,
    matrix: Array,
    row_weights: Array,
    column_weights: Array,
    *,
    rank: int,
    sweeps: int,
    ridge: float,
) -> LocalModel:
    """Fits one local model, by exact minimisation over A and then over B in each sweep.

    At λ = 0 it converges to the truncated SVD of diag(√u) R diag(√v), unscaled again.

    Args:
        key: Draws the starting B.
        matrix: R, (rows, columns).
        row_weights: u ≥ 0, (rows,).
        column_weights: v ≥ 0, (columns,).
        rank: The number of columns of A and B. Static under `jit`.
        sweeps: The number of sweeps.
        ridge: λ.
    """

    def sweep(_: int, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        left = _solve_rows(matrix, factors[1], row_weights, column_weights, ridge)
        return left, _solve_rows(matrix.T, left, column_weights, row_weights, ridge)

    rows, columns = matrix.shape
    chex.assert_shape([row_weights, column_weights], [(rows,), (columns,)])
    # A start with diag(√v) B Gaussian is as well conditioned for narrow kernels as for wide ones.
    noise = jax.random.normal(key, (columns, rank), jnp.float32)
    start = divide_or_zero(noise, jnp.sqrt(columns * column_weights)[:, None])
    left, right = jax.lax.fori_loop(0, sweeps, sweep, (jnp.zeros((rows, rank), jnp.float32), start))
    return LocalModel(left, right, row_weights, column_weights)


def local_basis(model: LocalModel) -> Array:
    """The left singular vectors S of A Bᵀ, from QR of both factors and a rank × rank SVD.

    Returns:
        (rows, rank), strongest first. Columns beyond the model's numerical rank are zero.
    """
    left, left_triangle = qr(model.left)
    _, right_triangle = qr(model.right)
    rotation, values = left_svd(matmul(left_triangle, right_triangle.T))
    basis = matmul(left, rotation) * (values > GRAM_NOISE_FLOOR**0.5 * values[0])
    return jnp.pad(basis, ((0, 0), (0, model.left.shape[1] - basis.shape[1])))
