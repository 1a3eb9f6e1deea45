"""Rules that select directions by their energy, which is the squared norm of rows along them."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._utils.compiling import quick_jit
from jaxcl.subspaces.basis import Subspace, extend, project_off
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero
from jaxcl.subspaces.moments import UNSEEN_BY_ROUND_OFF, AnyMoment, Moment
from jaxcl.subspaces.row_norms import typical_squared_norm

# A hundredth of this share is near the float32 floor, below which directions are round-off.
_LEAST_VARIATION = 1e-4
# Up to this many directions act as means, if each holds this many times the energy of all the rest.
_MAX_MEANS, _DOMINANCE = 4, 10


@jax.jit
def energy_kept(subspace: Subspace, rows: Array) -> Array:
    """Returns the fraction ‖XU‖² / ‖X‖² of rows X (..., n, width) in a subspace; 1 if X = 0."""
    rows = divide_or_zero(rows, jnp.max(jnp.abs(rows)))
    return 1 - divide_or_zero(jnp.sum(project_off(subspace, rows.mT) ** 2), jnp.sum(rows**2))


def typical_share(moment: AnyMoment) -> Array:
    """Estimates n · median ‖x‖² / ‖X‖², within a factor of √2, from the moment's `norms`."""
    assert moment.norms is not None
    median = typical_squared_norm(moment.norms) / moment.width
    return moment.norms.sum(axis=-1) * divide_or_zero(median, moment.mean_energy)


@quick_jit
def variation_share(moment: AnyMoment) -> Array:
    """Estimates the share of ‖X‖² that is neither the rows' mean nor the excess of a few huge rows.

    That is (1 − c) · n · median ‖x‖² / ‖X‖², for the mean cosine c between two of the n rows, and
    at most what a few dominant directions leave. It is 1 for a moment that lacks these statistics,
    as one from an older file does.
    """
    if moment.variation is not None:
        return moment.variation
    if moment.norms is None or moment.unit_sum is None:
        return jnp.ones_like(moment.count)
    rows, typical = moment.norms.sum(axis=-1), typical_share(moment)
    # The median is known within a factor of √2, so even rows show at least 0.7.
    share = jnp.where(typical < 0.5, typical / 2**0.5, 1)
    cosine = divide_or_zero(jnp.sum(moment.unit_sum**2, axis=-1) - rows, rows * (rows - 1))
    return jnp.clip(
        jnp.minimum(share * (1 - cosine), _share_beside_means(moment)), _LEAST_VARIATION, 1
    )


def _share_beside_means(moment: AnyMoment) -> Array:
    """Returns the share that a few dominant directions leave, as the means of several sites do.

    It is 1 if there are none, or if what they leave is spread evenly, as noise is.
    """
    values, _ = moment.eigenpairs()
    values = jnp.where(values > GRAM_NOISE_FLOOR * values[0], values, 0)
    tails, squares = (jnp.cumsum(x[::-1])[::-1] for x in (values, values**2))
    is_dominant = values[:-1] > _DOMINANCE * tails[1:]
    is_structured = tails[1:] ** 2 < squares[1:] * jnp.arange(len(values) - 1, 0, -1) / 2
    shares = jnp.where(is_dominant & is_structured, divide_or_zero(tails[1:], tails[0]), 1)
    return jnp.min(shares[:_MAX_MEANS], initial=1)


def robust_energy(moment: AnyMoment, energy: float | Array) -> Array:
    """Raises the share `energy` so that it applies to the rows' `variation_share` alone."""
    if isinstance(energy, float) and energy == 1:
        return jnp.float32(1)  # This saves a decomposition.
    share = variation_share(moment)
    return jnp.where(share > _LEAST_VARIATION, 1 - (1 - energy) * share, 1)


def reachable(moment: AnyMoment, energy: float | Array) -> Array:
    """Raises the share `energy` by what a sketch misses, so that less of the rest is left out."""
    unseen = moment.unseen_share()
    return jnp.minimum(energy + jnp.where(unseen > UNSEEN_BY_ROUND_OFF, unseen, 0), 1)


def _needed(shares: Array, energy: float | Array) -> Array:
    """Marks the shortest prefix of the descending `shares` that leaves out at most 1 − `energy`."""
    # Summing from the small end keeps the comparison exact at energy = 1.
    return jnp.cumsum(shares[::-1])[::-1] > 1 - energy


def _append(subspace: Subspace, eigenvectors: Array, count: Array) -> Subspace:
    """Extends a subspace by `count` directions. All of a first task's `eigh` is orthonormal."""
    if subspace.capacity or eigenvectors.shape[1] < subspace.width:
        return extend(subspace, eigenvectors, count)
    return Subspace(eigenvectors * (jnp.arange(subspace.width) < count), count.astype(jnp.int32))


@quick_jit
def cover_moment(subspace: Subspace, moment: AnyMoment, *, energy: float) -> Subspace:
    """Works like `cover_energy`. Of a sketch that is too small, all that it shows is added."""
    _, shares, directions = moment.spectrum_outside(subspace)
    return _append(subspace, directions, jnp.sum(_needed(shares, reachable(moment, energy))))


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
    return cover_moment(subspace, Moment(gram, jnp.zeros(())), energy=energy)


@quick_jit
def pick_task_columns(
    subspace: Subspace, moment: AnyMoment, *, energy: float
) -> tuple[Subspace, Array]:
    """Selects a task's basis from old and new directions, ranked by energy (TRGP's rule).

    From Lin et al., "TRGP: Trust Region Gradient Projection for Continual Learning" (ICLR 2022).
    Every selected new direction is also added to the subspace.

    Args:
        subspace: The protected subspace of the earlier tasks.
        moment: That of the new task's inputs.
        energy: The fraction of the energy that the task's basis keeps, in (0, 1].

    Returns:
        The extended subspace, and a mask (width,) of the task's columns.
    """
    old, new, directions = moment.spectrum_outside(subspace)
    shares = jnp.concatenate([old, new])
    order = jnp.argsort(-shares)
    is_needed = _needed(shares[order], reachable(moment, energy))
    picked = jnp.zeros(shares.shape, bool).at[order].set(is_needed)
    extended = _append(subspace, directions, jnp.sum(picked[subspace.capacity :]))
    columns = jnp.arange(subspace.width)
    is_old = jnp.pad(picked[: subspace.capacity], (0, subspace.width - subspace.capacity))
    return extended, jnp.where(columns < subspace.rank, is_old, columns < extended.rank)
