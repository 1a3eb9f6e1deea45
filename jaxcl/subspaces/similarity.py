"""How a new task's gradient relates to old spaces, and the regime that follows (LMSP, 4.2–4.3).

Norms are Frobenius. TRGP and CUBER are the case of one space per task.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.subspaces.basis import Subspace, project_onto, union
from jaxcl.subspaces.linalg import divide_or_zero, einsum, frobenius_norms, matmul


@jax.jit
def projection_shares(bases: Array, gradient: Array) -> Array:
    """Definition 3: ‖S Sᵀ G‖ / ‖G‖, for bases (spaces, width, rank) and G (width, outputs)."""
    inside = einsum("kdr,do->kro", bases, gradient)
    return divide_or_zero(frobenius_norms(inside), frobenius_norms(gradient))


@jax.jit
def summarize_gradient(basis: Array, gradient: Array) -> Array:
    """Sᵀ G / ‖G‖, (rank, outputs), for S (width, rank) and G (width, outputs)."""
    return divide_or_zero(matmul(basis.T, gradient), frobenius_norms(gradient))


@jax.jit
def summarize_gradients(bases: Array, rows: Array, deltas: Array, weights: Array) -> Array:
    """Sᵀ G_q / ‖G_q‖ for each space's own gradient G_q = R diag(v_q) Δ.

    This is all that Definition 4 needs of an old task, and far smaller than G_q.

    Args:
        bases: S, (spaces, width, rank).
        rows: The layer's inputs Rᵀ, (samples, width).
        deltas: Δ, the loss's gradient at the layer's outputs, (samples, outputs).
        weights: v, (spaces, samples).

    Returns:
        (spaces, rank, outputs).
    """

    def summarize(space: tuple[Array, Array]) -> Array:
        basis, sample_weights = space
        return summarize_gradient(basis, matmul(rows.T, sample_weights[:, None] * deltas))

    return jax.lax.map(summarize, (bases, weights))  # Holds one whole gradient at a time.


@jax.jit
def correlations(bases: Array, old_gradients: Array, gradient: Array) -> Array:
    """Definition 4: ⟨S Sᵀ G_q, G⟩ / (‖G_q‖ ‖G‖), with G_q from `summarize_gradients`."""
    products = jnp.sum(old_gradients * einsum("kdr,do->kro", bases, gradient), axis=(1, 2))
    return divide_or_zero(products, frobenius_norms(gradient))


@jax.jit
def relative_orthogonality(bases: Array, gradient: Array, *, cut: float) -> Array:
    """Definition 5: λ₃ = ‖Proj_q G‖ / ‖Proj_D G‖ in [0, 1], for each local space of one task.

    LMSP never computes the task's global space D, so the union of `bases` at `cut` stands for it.
    """
    whole = union(Subspace.empty(gradient.shape[0]), bases, cut=cut)
    return projection_shares(bases, project_onto(whole, gradient))


@jax.jit
def assign_regimes(
    shares: Array,
    cosines: Array,
    *,
    top_k: int,
    projection_threshold: float,
    correlation_threshold: float,
) -> Array:
    """The regime (1, 2 or 3) of each space, from its projection share and its correlation.

    A space is in regime 1 unless its share is among the `top_k` largest, is not zero and is at
    least λ₁. It is then in regime 3 if its correlation is at least λ₂, and in regime 2 if not.
    """
    places = jnp.argsort(jnp.argsort(-shares))
    selected = (places < top_k) & (shares >= projection_threshold) & (shares > 0)
    return jnp.where(selected, jnp.where(cosines >= correlation_threshold, 3, 2), 1)
