"""Streaming second moments, and the rules that pick directions by their energy."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._utils.devices import replicated, sharded
from jaxcl.subspaces.basis import Subspace, extend, project_off
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero, eigh, matmul


class Moment(struct.PyTreeNode):
    """The uncentred second moment of a layer's inputs X. Groups are stacked on a leading axis.

    Attributes:
        gram: XᵀX, (width, width), a sum over rows.
        count: The number of rows, as float32 because patches can outnumber an int32.
    """

    gram: Array
    count: Array

    @classmethod
    def zero(cls, width: int, *, stack: tuple[int, ...] = ()) -> Self:
        """The moment of no rows, or a stack of them."""
        return cls(jnp.zeros((*stack, width, width), jnp.float32), jnp.zeros(stack, jnp.float32))


@jax.jit
def accumulate(moment: Moment, rows: Array) -> Moment:
    """Adds rows (..., n, width) to a moment. The devices of a "data" axis each sum their part."""
    rows = sharded(rows, axis=-2)
    return Moment(moment.gram + replicated(matmul(rows.mT, rows)), moment.count + rows.shape[-2])


@jax.jit
def moment_of(rows: Array) -> Moment:
    """The moment of rows (..., n, width)."""
    return accumulate(Moment.zero(rows.shape[-1], stack=rows.shape[:-2]), rows)


@jax.jit
def energy_kept(subspace: Subspace, rows: Array) -> Array:
    """‖XU‖² / ‖X‖² for rows X (..., n, width), or 1 if they are zero."""
    rows = divide_or_zero(rows, jnp.max(jnp.abs(rows)))
    return 1 - divide_or_zero(jnp.sum(project_off(subspace, rows.mT) ** 2), jnp.sum(rows**2))


def _largest_eigenvalue(gram: Array) -> Array:
    """A rough value by power iteration, which is all that a noise floor needs."""

    def iterate(_: int, vector: Array) -> Array:
        return matmul(gram, divide_or_zero(vector, jnp.linalg.norm(vector)))

    return jnp.linalg.norm(jax.lax.fori_loop(0, 8, iterate, gram[jnp.argmax(jnp.diag(gram))]))


def _spectrum(subspace: Subspace, gram: Array) -> tuple[Array, Array, Array]:
    """Shares of the energy in each basis column, and in the eigenvectors of what is left.

    Returns:
        Shares (capacity,) and (width,), zero below the noise floor, and the eigenvectors.
    """
    gram = divide_or_zero(gram, jnp.max(jnp.diag(gram)))  # The trace alone could overflow.
    gram = divide_or_zero(gram, jnp.trace(gram))
    old = jnp.sum(subspace.basis * matmul(gram, subspace.basis), axis=0)
    new, directions = eigh(project_off(subspace, project_off(subspace, gram).T))
    floor = GRAM_NOISE_FLOOR * _largest_eigenvalue(gram)
    return jnp.where(old > floor, old, 0), jnp.where(new > floor, new, 0), directions


def _needed(shares: Array, energy: float) -> Array:
    """Marks the fewest of the descending `shares` that leave out at most 1 − `energy`."""
    # Summing from the small end keeps the comparison exact at energy = 1.
    return jnp.cumsum(shares[::-1])[::-1] > 1 - energy


@jax.jit
def cover_energy(subspace: Subspace, gram: Array, *, energy: float) -> Subspace:
    """GPM's rule: appends the fewest directions with which U keeps ‖XU‖² ≥ energy · ‖X‖².

    From Saha et al., "Gradient Projection Memory for Continual Learning" (ICLR 2021). Directions
    whose singular value is below about 8e-4 of the largest are round-off and are never added.

    Args:
        subspace: What earlier tasks protect.
        gram: XᵀX, (width, width), at any scale.
        energy: The share to keep, in (0, 1].

    Returns:
        The extended subspace, of capacity `width`.
    """
    _, shares, directions = _spectrum(subspace, gram)
    return extend(subspace, directions, jnp.sum(_needed(shares, energy)))


@jax.jit
def pick_task_columns(subspace: Subspace, gram: Array, *, energy: float) -> tuple[Subspace, Array]:
    """TRGP's rule: old and new directions compete by their energy to form the task's own basis.

    From Lin et al., "TRGP: Trust Region Gradient Projection for Continual Learning" (ICLR 2022).
    Every new direction that is picked also joins the subspace.

    Args:
        subspace: What earlier tasks protect.
        gram: XᵀX, (width, width), at any scale.
        energy: The share that the task's basis keeps, in (0, 1].

    Returns:
        The extended subspace, of capacity `width`, and a mask (width,) of the task's columns.
    """
    old, new, directions = _spectrum(subspace, gram)
    shares = jnp.concatenate([old, new])
    order = jnp.argsort(-shares)
    picked = jnp.zeros(shares.shape, bool).at[order].set(_needed(shares[order], energy))
    extended = extend(subspace, directions, jnp.sum(picked[subspace.capacity :]))
    columns = jnp.arange(subspace.width)
    return extended, jnp.where(
        columns < subspace.rank, picked[: subspace.width], columns < extended.rank
    )
