"""LMSP's `scaling="merged"`: one full Q on the union of the selected spaces.

All of this is jaxcl's own addition. The paper has a diagonal Q on each space, which learns less.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.eager import array_module
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.methods.base import MethodState
from jaxcl.methods.projection import regimes
from jaxcl.methods.projection.records import Choice, Vectors
from jaxcl.methods.projection.step import identity_scalings
from jaxcl.subspaces.basis import Subspace, strongest
from jaxcl.subspaces.linalg import eigh, matmul

# The damping, as a share of the mean eigenvalue and at least. Without it, Q would grow huge where
# the weights are tiny, and would magnify the round-off that later tasks leave in them.
_DAMPING, _LEAST_DAMPING = 0.03, 1e-3


def merge_scaled_spaces(
    choice: Choice, protected: Subspace, rows: Array, rank: int, options: regimes.RegimeOptions
) -> Choice:
    """Replaces the scaled spaces by the `rank` directions of their union that `rows` use most."""
    if choice.scaled is None:
        return choice
    merged = options.compact(
        _strongest_of_union(choice.scaled.array, protected.basis, rows, rank, options.cut)
    )
    return choice.replace(
        scaled=Vectors(jax.device_put(array_module(merged).array([merged.basis])))
    )


@functools.partial(quick_jit, static_argnames="rank")
def _strongest_of_union(
    bases: Array, protected: Array, rows: Array, rank: int, cut: float
) -> Subspace:
    # The spaces lie within the protected basis, in whose coordinates the decompositions are small.
    joined = regimes.join_spaces(matmul(protected.T, bases), cut)
    found = strongest(joined, matmul(rows, protected), rank=rank)
    return found.replace(basis=matmul(protected, found.basis))


def inherit_scalings(state: MethodState) -> MethodState:
    """Starts each Q from the last task's. Otherwise no task gains from what another learns in Q."""
    last, scalings = state.memory.tasks[-1], dict(state.extra)
    for path, old_bases in state.memory.scaled_bases(last.choices).items():
        if path in scalings:
            scalings[path] = _change_basis(last.scalings[path], old_bases, state.plan.scaled[path])
    return state.replace(extra=scalings)


@quick_jit
def _change_basis(scalings: Array, old_bases: Array, bases: Array) -> Array:
    """Computes I + C (Q − I) Cᵀ with C = Sᵀ S_old. It keeps W̃ as it was if S spans S_old."""
    overlap = matmul(bases.mT, old_bases)
    offsets = scalings - identity_scalings(old_bases, diagonal=False)
    return identity_scalings(bases, diagonal=False) + matmul(matmul(overlap, offsets), overlap.mT)


def whiten_steps(state: MethodState, params: PyTree) -> MethodState:
    """Makes a step of Q move W̃ as far as a free step of the weights would.

    With T = SᵀW, a gradient step on Q moves SᵀW̃ by Sᵀ G TᵀT, so most directions hardly move at a
    rate that the strongest can bear. Training E in Q = I + E (T Tᵀ)^(−1/2) takes that factor out.
    """
    weights, layers = leaves_by_path(params), state.plan.protected.layout.layers
    whitenings = {
        path: _whitening(bases, layers[path].to_matrix(weights[path]))
        for path, bases in state.plan.scaled.items()
    }
    return state.replace(plan=state.plan.replace(whitenings=whitenings))


@quick_jit
def _whitening(bases: Array, weights: Array) -> tuple[Array, Array]:
    (basis,) = bases
    inside = matmul(basis.T, weights)
    values, vectors = eigh(matmul(inside, inside.T))
    rank = jnp.clip(basis.any(axis=0).sum(), 1, weights.shape[1])
    damping = jnp.maximum(_DAMPING * values.sum() / rank, _LEAST_DAMPING)
    roots = jnp.sqrt(jnp.maximum(values, 0) + damping)
    return matmul(vectors / roots, vectors.T), matmul(vectors * roots, vectors.T)
