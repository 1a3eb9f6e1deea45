"""Scaled weight projection: how a task reuses weights that it may not change."""

import jax.numpy as jnp
from jax import Array

from jaxcl.subspaces.linalg import einsum, matmul


def identity_scalings(bases: Array, *, diagonal: bool) -> Array:
    """Q = I for bases (spaces, width, rank): (spaces, rank) if diagonal, else a stack of I."""
    spaces, _, rank = bases.shape
    if diagonal:
        return jnp.ones((spaces, rank), jnp.float32)
    return jnp.broadcast_to(jnp.eye(rank, dtype=jnp.float32), (spaces, rank, rank))


def scale_weights(weights: Array, bases: Array, scalings: Array) -> Array:
    """W̃ = W + Σ_k S_k (Q_k − I) S_kᵀ W.

    This is LMSP's Eq. 7, transposed for kernels with inputs first. Its Eq. 6 has the wrong sign.

    Args:
        weights: W, (width, outputs).
        bases: S, (spaces, width, rank).
        scalings: Q, (spaces, rank, rank), or its diagonals (spaces, rank).
    """
    inside = einsum("kdr,do->kro", bases, weights)
    scaled = scalings[..., None] * inside if scalings.ndim == 2 else matmul(scalings, inside)
    return weights + einsum("kdr,kro->do", bases, scaled - inside)
