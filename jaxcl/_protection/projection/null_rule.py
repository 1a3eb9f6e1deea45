"""Finds the null space of the input covariance of all tasks so far, for Adam-NSCL and LRFR."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._protection.collect.sharding import held_sharding, placed
from jaxcl._protection.collect.statistics import Moments, add_moments
from jaxcl._protection.projection.coverage import close_uncovered
from jaxcl._protection.projection.spaces import (
    Subspaces,
    check_decomposed,
    check_max_rank,
    close_layers,
    close_overflowing,
    warn_of_full_layers,
)
from jaxcl._tracing.layout import Leaf
from jaxcl._utils.checks import check_interval, check_type, requires_previous
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.eager import array_module, is_traced
from jaxcl._utils.pytrees import tree_nbytes
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError
from jaxcl.subspaces.basis import Complement, Subspace, bucket
from jaxcl.subspaces.energy import reachable, robust_energy, variation_share
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero
from jaxcl.subspaces.moments import AnyMoment

DEFAULT_ENERGY = 0.99
# The most that `factor` may release of the variation, or under a published rule of the trace.
_MAX_RELEASED = {True: 0.1, False: 0.5}
# How many times larger or smaller than the earlier tasks' mean a task may count in their sum.
_MAX_IMBALANCE = {True: 1.0, False: 10.0}


class NullSpaces(struct.PyTreeNode):
    """The input directions in which each layer may still change, from `null_spaces`.

    Attributes:
        protected: All other directions, in the form that an optimizer's state holds.
        moments: The moments of all tasks so far.
        covariance_ranks: {path: ()}, the rank of each covariance, down to the float32 floor.
        energy_released: {path: ()}, the share of each covariance's trace in its null space.
    """

    protected: Subspaces
    moments: Moments
    covariance_ranks: dict[str, Array]
    energy_released: dict[str, Array]

    @property
    def sizes(self) -> dict[str, int]:
        """The dimension of each layer's null space in the order of use, summed over its groups."""
        leaves, ranks = self.protected.layout.layers, self.protected.ranks
        return {path: leaf.groups * leaf.width - ranks[path] for path, leaf in leaves.items()}

    @property
    def nbytes(self) -> int:
        """The size of the moments, from which all else follows."""
        return tree_nbytes(self.moments)


def protected_part(name: str, spaces: Subspaces | NullSpaces) -> Subspaces:
    """Returns what subspaces or null spaces protect, and raises for any other value."""
    protected = spaces.protected if isinstance(spaces, NullSpaces) else spaces
    check_type(name, protected, Subspaces, "a rule such as principal_subspaces, or NullSpaces")
    return protected


def check_null_rule(energy: float | None, factor: float | None, max_rank: int | None) -> None:
    """Raises unless at most one of the two rules is asked for, and all numbers are valid."""
    check_max_rank(max_rank)
    if energy is not None and factor is not None:
        raise InputError("Give energy or factor, not both: they are two rules.")
    if energy is not None:
        check_interval("energy", energy, "(0, 1]")
    if factor is not None:
        check_interval("factor", factor, "[1, inf)")


@requires_previous
def null_spaces(
    moments: Moments,
    *,
    previous: NullSpaces | None,
    energy: float | None = None,
    factor: float | None = None,
    robust: bool = True,
    max_rank: int | None = None,
    warn_if_full: bool = True,
) -> NullSpaces:
    """Finds the input directions that all tasks so far hardly use, which is Adam-NSCL's rule.

    They are the weakest eigenvectors of each layer's covariance C = Σ XᵀX, summed over the tasks.
    Inputs that were always zero are null outright, and either rule below applies to the spectrum of
    the rest. Embeddings are treated as in `principal_subspaces`. From Wang et al., "Training
    Networks in Null Space of Feature Covariance for Continual Learning" (CVPR 2021).

    Args:
        moments: The new task's moments, from `collect_moments`.
        previous: The null spaces of the earlier tasks, or None for the first task.
        energy: Frees the directions that hold at most 1 − `energy` of the variation, as in
            `principal_subspaces`. By default 0.99.
        factor: The papers' rule instead: frees those with λ ≤ factor · max(λ_min, float32 floor).
            A layer in which that would free over a tenth follows the default `energy`.
        robust: As in `principal_subspaces`. It also scales every task to count equally in the sum.
            False gives the published rule, except where that would lose a layer or a task: `factor`
            may free up to half, and a task may count up to ten times more or less than the others.
        max_rank: Fixes every basis at this many columns. A layer that needs more is frozen. By
            default ranks are padded to a few sizes.
        warn_if_full: Whether to warn of the layers in which this task leaves no room.

    Returns:
        Null spaces for the new task and all of `previous`.
    """
    check_type("moments", moments, Moments, "collect_moments")
    check_null_rule(energy, factor, max_rank)
    tasks, newest = jnp.ones((), jnp.int32), moments
    # Only the new task's rows are checked by their norms, so the sum does not keep them.
    distinct = {}
    for path, moment in moments.distinct.items():
        find_share = moments.layout.layers[path].over_groups(variation_share)
        share = find_share(gathered(moment)) if robust else None
        distinct[path] = moment.replace(norms=None, unit_sum=None, variation=share)
    moments = moments.replace(distinct=distinct)
    if previous is not None:
        check_type("previous", previous, NullSpaces, "null_spaces")
        add = functools.partial(_add_task, earlier=previous.protected.task_count, robust=robust)
        moments, tasks = (
            previous.moments.joined(moments, add).replace(marks=newest.marks),
            previous.protected.task_count + 1,
        )
    moments.check_finite()
    energy = energy or DEFAULT_ENERGY
    split = functools.partial(split_spectrum, energy=energy, factor=factor, robust=robust)
    leaves, sources = moments.layout.layers, moments.sources
    layers: dict[str, Subspace | Complement] = {}
    ranks, needed, released = {}, {}, {}
    for source, moment in moments.distinct.items():
        if factor is not None and not moment.is_exact:
            raise InputError("factor= needs the smallest eigenvalue, which a sketch does not show.")
        leaf = leaves[source]
        spectrum = leaf.over_groups(split)(gathered(moment))
        check_decomposed(source, spectrum)
        basis = stored_basis(spectrum.directions, spectrum.protected, max_rank=max_rank)
        space = placed(leaf, basis, held_sharding(leaf, moment))
        for path in (path for path in sources if sources[path] == source):
            layers[path], needed[path] = space, spectrum.protected
            ranks[path], released[path] = spectrum.rank, spectrum.released
    lookups = {path: counts > 0 for path, counts in moments.lookups.items()}
    protected = Subspaces(layers, lookups, moments.layout, tasks, newest.marks)
    if warn_if_full:
        warn_of_full_layers(previous.protected if previous else None, protected)
    protected = close_overflowing(protected, needed, max_rank)
    if previous is not None:  # The sum does not show why a layer was frozen.
        layers = {p: s for p, s in previous.protected.layers.items() if p in layers}
        were_full = {p: array_module(s).asarray(s.rank) == s.width for p, s in layers.items()}
        protected = close_layers(protected, were_full, "the earlier tasks had left them no room.")
    protected = close_uncovered(protected, newest, dict.fromkeys(leaves, energy), robust=robust)
    return NullSpaces(protected, moments, ranks, released)


def _add_task(
    leaf: Leaf, old: AnyMoment, new: AnyMoment, *, earlier: Array, robust: bool
) -> AnyMoment:
    """Adds a task's moment to the sum of `earlier` ones, scaled so that neither is drowned out."""
    old_size, new_size = (m.mean_energy * (variation_share(m) if robust else 1) for m in (old, new))
    ratio = jnp.where((old_size > 0) & (new_size > 0), old_size / earlier / new_size, 1)
    scale = ratio / jnp.clip(ratio, 1 / _MAX_IMBALANCE[robust], _MAX_IMBALANCE[robust])
    total = add_moments(leaf, old, jax.tree.map(lambda array: (array.T * scale).T, new))
    share = divide_or_zero(old_size + scale * new_size, total.mean_energy)
    return total.replace(variation=share if robust else None)


class Spectrum(NamedTuple):
    """A covariance's eigenvectors, split into those that are protected and those that are null.

    Attributes:
        directions: (width, width), strongest first. From a sketch, only as many as its rank.
        protected: How many of them are protected.
        rank: How many lie above the noise floor.
        released: The share of the trace that lies in the null space.
    """

    directions: Array
    protected: Array
    rank: Array
    released: Array


@functools.partial(quick_jit, static_argnames=("energy", "robust"))
def split_spectrum(
    moment: AnyMoment, *, energy: float, factor: float | None = None, robust: bool = False
) -> Spectrum:
    """Finds the null space of XᵀX, or of the part of it that a sketch shows.

    Inputs that were always zero are null outright. Of the other directions, the weakest that hold
    at most 1 − `energy` of the trace are null; or, given a `factor`, those with
    λ ≤ factor · max(λ_min, noise floor). On a singular matrix λ_min alone would be round-off.
    """
    values, directions = moment.eigenpairs()
    floor = GRAM_NOISE_FLOOR * jnp.maximum(values[0], 0)
    signal = jnp.where(values > floor, values, 0)
    unseen = moment.unseen_share()
    # Summing from the small end keeps the comparison exact at energy = 1.
    tails = (1 - unseen) * jnp.cumsum(divide_or_zero(signal, jnp.sum(signal))[::-1])[::-1]
    is_protected = tails > 1 - reachable(
        moment, robust_energy(moment, energy) if robust else energy
    )
    if factor is not None:
        weakest = jnp.min(values, where=values > -0.5, initial=jnp.inf)  # Dead inputs have −1.
        is_strong = values > factor * jnp.maximum(weakest, floor)
        # On whitened inputs, every eigenvalue is within a factor of the weakest.
        allowed = _MAX_RELEASED[robust] * (variation_share(moment) if robust else 1)
        is_safe = jnp.max(tails, where=~is_strong, initial=0) <= allowed
        is_protected = jnp.where(is_safe, is_strong, is_protected)
    released = unseen + jnp.max(tails, where=~is_protected, initial=0)
    return Spectrum(directions, jnp.sum(is_protected), jnp.sum(signal > 0), released)


def stored_basis(
    directions: Array, protected: Array, *, max_rank: int | None = None
) -> Subspace | Complement:
    """Stores the first `protected` directions by their own basis, or by the others' if thinner.

    Which one is thinner depends on the values, so a basis of fixed shape is always the former.
    """
    xp, (width, shown) = array_module(directions), directions.shape[-2:]
    directions, protected = xp.asarray(directions), xp.asarray(protected)

    def leading(directions: Array, rank: Array, size: int | None = None) -> Subspace:
        size = size or bucket(int(np.max(rank)) or 1, shown)
        directions = xp.pad(directions, [(0, 0)] * (rank.ndim + 1) + [(0, max(0, size - shown))])
        basis = directions[..., :size] * (xp.arange(size) < xp.expand_dims(rank, (-2, -1)))
        return Subspace(jax.device_put(basis), jax.device_put(rank.astype(np.int32)))

    if max_rank is not None or is_traced(directions):
        size = min(max_rank or shown, width)
        return leading(directions, xp.minimum(protected, size), size)
    if shown < width or np.max(protected) <= np.max(width - protected):
        return leading(directions, protected)
    return Complement(leading(directions[..., ::-1], width - protected))
