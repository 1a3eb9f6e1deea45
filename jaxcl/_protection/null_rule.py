"""Adam-NSCL's and LRFR's rule: train in the null space of the covariance of all tasks so far."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._protection.protected_spaces import Subspaces, warn_of_full_layers
from jaxcl._protection.statistics import Moments
from jaxcl._utils.checks import check_interval, check_type
from jaxcl.subspaces.basis import Complement, Subspace, bucket, project_off
from jaxcl.subspaces.linalg import divide_or_zero
from jaxcl.subspaces.null import Spectrum, split_spectrum

DEFAULT_ENERGY = 0.99
_MUCH_RELEASED = 0.1


class NullSpaces(struct.PyTreeNode):
    """The directions in which each layer may still change.

    Attributes:
        protected: All the rest, in the form that an optimizer's state holds.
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
        return sum(array.nbytes for array in jax.tree.leaves(self.moments))


def check_null_rule(energy: float | None, factor: float | None) -> None:
    """Raises unless at most one of the two rules is asked for, with a valid number."""
    if energy is not None and factor is not None:
        raise ValueError("Give energy or factor, not both: they are two rules.")
    if energy is not None:
        check_interval("energy", energy, "(0, 1]")
    if factor is not None:
        check_interval("factor", factor, "[1, inf)")


def null_spaces(
    moments: Moments,
    *,
    previous: NullSpaces | None = None,
    energy: float | None = None,
    factor: float | None = None,
) -> NullSpaces:
    """Adam-NSCL's and LRFR's rule: frees the weakest directions of the summed covariance.

    From Wang et al., "Training Networks in Null Space of Feature Covariance for Continual Learning"
    (CVPR 2021). Inputs that were always zero are null outright, and either rule below applies to
    the spectrum of the rest. Embeddings and full layers are treated as in `principal_subspaces`.

    Args:
        moments: The new task's moments, from `collect_moments`.
        previous: The null spaces of earlier tasks, whose moments are added.
        energy: Frees the directions that hold at most 1 − `energy` of the trace. By default 0.99.
        factor: The papers' rule instead: frees those with λ ≤ factor · max(λ_min, float32 floor).
            On whitened inputs that is all of them, so releasing over a tenth draws a warning.

    Returns:
        Null spaces for the new task and all of `previous`. A task counts by its inputs' summed
        energy, and one that the others drown out draws a warning.
    """
    check_type("moments", moments, Moments, "collect_moments")
    check_null_rule(energy, factor)
    null = find_null_spaces(moments, previous=previous, energy=energy, factor=factor)
    warn_of_full_layers(previous.protected if previous else None, null.protected)
    return null


def find_null_spaces(
    moments: Moments, *, previous: NullSpaces | None, energy: float | None, factor: float | None
) -> NullSpaces:
    """`null_spaces` without the checks of its options, and its report of full layers."""
    tasks, newest = jnp.ones((), jnp.int32), moments
    if previous is not None:
        check_type("previous", previous, NullSpaces, "null_spaces")
        moments, tasks = previous.moments.joined(moments), previous.protected.task_count + 1
    moments.check_finite()
    split = functools.partial(split_spectrum, energy=energy or DEFAULT_ENERGY, factor=factor)
    leaves, sources = moments.layout.layers, moments.sources
    spaces, ranks, released = {}, {}, {}
    for source, moment in moments.distinct.items():
        parts = leaves[source].over_groups(split)(moment.gram)
        spaces[source], ranks[source], released[source] = (
            _thinner(parts),
            parts.rank,
            parts.released,
        )
    layers, ranks, released = (
        {path: by_source[source] for path, source in sources.items()}
        for by_source in (spaces, ranks, released)
    )
    warned = factor is not None and _warn_of_much_released(
        released, f"factor={factor}", "the old inputs'", "Use a smaller factor, or energy= instead."
    )
    if previous is not None and not warned and (energy or DEFAULT_ENERGY) > 1 - _MUCH_RELEASED:
        for part, whose in ((previous.moments, "the earlier tasks'"), (newest, "the new task's")):
            _warn_of_much_released(
                {
                    path: _share_outside(layers[path], m.gram)
                    for path, m in part.layers.items()
                    if path in layers
                },
                "Summing covariances of very different sizes",
                whose,
                "Collect alike numbers of examples from all tasks, or protect more.",
            )
    lookups = {path: counts > 0 for path, counts in moments.lookups.items()}
    return NullSpaces(Subspaces(layers, lookups, moments.layout, tasks), moments, ranks, released)


def _thinner(split: Spectrum) -> Subspace | Complement:
    """What is protected, by its own basis or the null space's. Under `jit` no size is known."""
    width = split.directions.shape[-1]

    def leading(directions: Array, rank: Array) -> Subspace:
        size = width if isinstance(rank, jax.core.Tracer) else bucket(int(np.max(rank)) or 1, width)
        is_real = jnp.arange(size) < rank[..., None, None]
        return Subspace(directions[..., :size] * is_real, rank.astype(jnp.int32))

    protected, null = split.protected, width - split.protected
    if isinstance(protected, jax.core.Tracer) or np.max(protected) <= np.max(null):
        return leading(split.directions, protected)
    return Complement(leading(split.directions[..., ::-1], null))


@jax.jit
def _share_outside(protected: Subspace | Complement, gram: Array) -> Array:
    """tr(P C) / tr(C), with P the projector onto the null space."""
    outside, whole = (
        jnp.trace(c, axis1=-2, axis2=-1) for c in (project_off(protected, gram), gram)
    )
    return divide_or_zero(outside, whole)


def _warn_of_much_released(shares: dict[str, Array], cause: str, whose: str, advice: str) -> bool:
    known = {p: np.max(s) for p, s in shares.items() if not isinstance(s, jax.core.Tracer)}
    if much := {path: f"{share:.0%}" for path, share in known.items() if share > _MUCH_RELEASED}:
        warnings.warn(
            f"{cause} leaves much of {whose} energy unprotected: {much}. {advice}", stacklevel=4
        )
    return bool(much)
