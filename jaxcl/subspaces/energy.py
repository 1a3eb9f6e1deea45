"""Streaming second moments, and rules that select directions by energy (squared norm)."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.subspaces.basis import Subspace, extend, project_off
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero, eigh, matmul


class Moment(struct.PyTreeNode):
    """The uncentred second moment of a layer's inputs X. Groups are stacked on a leading axis.

    Attributes:
        gram: XᵀX, (width, width), a sum over rows.
        count: The number of rows, as float32 because patches can outnumber an int32.
        norms: A histogram of the rows' norms, or None. The collectors record it, so that a rule
            can tell when a few large rows hide all others.
    """

    gram: Array
    count: Array
    norms: Array | None = None

    @classmethod
    def zero(cls, width: int, *, stack: tuple[int, ...] = ()) -> Self:
        """Returns the moment of zero rows, or a stack of such moments."""
        return cls(jnp.zeros((*stack, width, width), jnp.float32), jnp.zeros(stack, jnp.float32))


@jax.jit
def accumulate(moment: Moment, rows: Array) -> Moment:
    """Adds rows (..., n, width) to a moment. The sum is sharded over a mesh's "data" axis."""
    rows = sharded(rows, axis=-2)
    gram = replicated(with_auto_axes(lambda rows: matmul(rows.mT, rows), rows))
    return moment.replace(gram=moment.gram + gram, count=moment.count + rows.shape[-2])


@jax.jit
def energy_kept(subspace: Subspace, rows: Array) -> Array:
    """Returns the fraction ‖XU‖² / ‖X‖² of rows X (..., n, width) in a subspace; 1 if X = 0."""
    rows = divide_or_zero(rows, jnp.max(jnp.abs(rows)))
    return 1 - divide_or_zero(jnp.sum(project_off(subspace, rows.mT) ** 2), jnp.sum(rows**2))


def _largest_eigenvalue(gram: Array) -> Array:
    """Estimates the largest eigenvalue by power iteration, well enough for a noise floor."""

    def iterate(_: int, vector: Array) -> Array:
        return matmul(gram, divide_or_zero(vector, jnp.linalg.norm(vector)))

    return jnp.linalg.norm(jax.lax.fori_loop(0, 8, iterate, gram[jnp.argmax(jnp.diag(gram))]))


def _spectrum(subspace: Subspace, gram: Array) -> tuple[Array, Array, Array]:
    """Splits the energy among the basis columns and the eigenvectors of the residual Gram matrix.

    Returns:
        Fractions (capacity,) and (width,), zero below the noise floor, and the eigenvectors.
    """
    gram = divide_or_zero(gram, jnp.max(jnp.diag(gram)))  # The trace alone could overflow.
    gram = divide_or_zero(gram, jnp.trace(gram))
    old = jnp.sum(subspace.basis * matmul(gram, subspace.basis), axis=0)
    new, directions = eigh(project_off(subspace, project_off(subspace, gram).T))
    floor = GRAM_NOISE_FLOOR * _largest_eigenvalue(gram)
    return jnp.where(old > floor, old, 0), jnp.where(new > floor, new, 0), directions


def _needed(shares: Array, energy: float | Array) -> Array:
    """Marks the shortest prefix of the descending `shares` that leaves out at most 1 − `energy`."""
    # Summing from the small end keeps the comparison exact at energy = 1.
    return jnp.cumsum(shares[::-1])[::-1] > 1 - energy


def count_needed(shares: Array, energy: float | Array) -> Array:
    """Returns how many of the descending `shares` leave out at most 1 − `energy`."""
    return jnp.sum(_needed(shares, energy))


def _append(subspace: Subspace, eigenvectors: Array, count: Array) -> Subspace:
    """Extends a subspace by `count` directions. All of a first task's `eigh` is orthonormal."""
    if subspace.capacity or eigenvectors.shape[1] < subspace.width:
        return extend(subspace, eigenvectors, count)
    return Subspace(eigenvectors * (jnp.arange(subspace.width) < count), count.astype(jnp.int32))


@quick_jit
def cover_energy(subspace: Subspace, gram: Array, *, energy: float) -> Subspace:
    """Extends a subspace U by the fewest directions that give ‖XU‖² ≥ energy · ‖X‖² (GPM's rule).

    From Saha et al., "Gradient Projection Memory for Continual Learning" (ICLR 2021). Directions
    whose singular value is below about 8e-4 of the largest are round-off and are never added.

    Args:
        subspace: The protected subspace of the earlier tasks.
        gram: XᵀX, (width, width), at any scale.
        energy: The fraction of the energy to keep, in (0, 1].

    Returns:
        The extended subspace, of capacity `width`.
    """
    _, shares, directions = _spectrum(subspace, gram)
    return _append(subspace, directions, count_needed(shares, energy))


@quick_jit
def pick_task_columns(subspace: Subspace, gram: Array, *, energy: float) -> tuple[Subspace, Array]:
    """Selects a task's basis from old and new directions, ranked by energy (TRGP's rule).

    From Lin et al., "TRGP: Trust Region Gradient Projection for Continual Learning" (ICLR 2022).
    Every selected new direction is also added to the subspace.

    Args:
        subspace: The protected subspace of the earlier tasks.
        gram: XᵀX, (width, width), at any scale.
        energy: The fraction of the energy that the task's basis keeps, in (0, 1].

    Returns:
        The extended subspace, of capacity `width`, and a mask (width,) of the task's columns.
    """
    return pick_columns(subspace, *_spectrum(subspace, gram), energy)


def pick_columns(
    subspace: Subspace, old: Array, new: Array, directions: Array, energy: float | Array
) -> tuple[Subspace, Array]:
    """Applies TRGP's rule, given the energy of the basis columns and of new eigenvectors."""
    shares = jnp.concatenate([old, new])
    order = jnp.argsort(-shares)
    picked = jnp.zeros(shares.shape, bool).at[order].set(_needed(shares[order], energy))
    extended = _append(subspace, directions, jnp.sum(picked[subspace.capacity :]))
    columns = jnp.arange(subspace.width)
    is_old = jnp.pad(picked[: subspace.capacity], (0, subspace.width - subspace.capacity))
    return extended, jnp.where(columns < subspace.rank, is_old, columns < extended.rank)
