"""The rules that decide, layer by layer, which input directions are protected."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.collect.statistics import Moments, Samples, layer_keys
from jaxcl._protection.projection.coverage import close_uncovered
from jaxcl._protection.projection.spaces import Subspaces, close_layers, protect_task
from jaxcl._utils.checks import (
    PerLayer,
    check_interval,
    check_layers,
    check_type,
    requires_previous,
)
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.eager import array_module, eager_check, is_traced
from jaxcl._utils.sharding import gathered
from jaxcl.subspaces.basis import WIDE_CAPACITY, Subspace, resize, shrink_to_bucket, union, widen
from jaxcl.subspaces.energy import cover_moment, energy_kept, pick_task_columns, robust_energy
from jaxcl.subspaces.local_models import LocalFit, LocalModel, fit_local_models, local_bases
from jaxcl.subspaces.moments import AnyMoment
from jaxcl.subspaces.row_norms import unit_rows

_LOW_COVERAGE = 0.5


@eager_check
def check_energy(energy: PerLayer[float]) -> None:
    """Raises unless every share of the energy is in (0, 1]."""
    check_layers(check_interval, "energy", energy, "(0, 1]")


def check_cut(cut: float) -> None:
    """Raises unless `cut` is above round-off, and keeps a direction that one space holds alone."""
    check_interval("cut", cut, "[0.01, 0.99]")


@requires_previous
def principal_subspaces(
    moments: Moments,
    *,
    previous: Subspaces | None,
    energy: PerLayer[float] = 0.97,
    robust: bool = True,
    max_rank: int | None = None,
    warn_if_full: bool = True,
) -> Subspaces:
    """Protects the principal directions of each layer's inputs, which is GPM's rule.

    For inputs X, it adds the fewest directions to the basis U that leave out at most the share
    1 − `energy` of their variation. Of an embedding, every row that was read is protected. From
    Saha et al., "Gradient Projection Memory for Continual Learning" (ICLR 2021).

    Args:
        moments: The new task's moments, from `collect_moments`.
        previous: The subspaces of the earlier tasks, or None for the first task.
        energy: The share to keep, in (0, 1]: one number, one for each layer in the order that the
            model uses them, or {glob: share}. At 1.0 every direction is kept whose singular value
            is above about 8e-4 of the largest, below which float32 moments are round-off.
        robust: Whether the inputs' mean, and the excess of a few huge rows, are kept from using up
            the share, and a layer whose sketch cannot reach it is frozen. False gives the published
            rule, ‖XU‖² ≥ energy · ‖X‖².
        max_rank: Fixes every basis at this many columns, so that a training step compiles once.
            A layer that needs more is frozen. By default ranks are padded to a few sizes.
        warn_if_full: Whether to warn of the layers in which this task leaves no room.

    Returns:
        Subspaces that cover the new task and all of `previous`.
    """
    energies, leaves = _layer_energies(moments, energy), moments.layout.layers
    sources, layers = moments.sources, moments.layers

    def grow(path: str, old: Subspace) -> Subspace:
        moment = gathered(layers[path])
        cover = functools.partial(_cover, energy=energies[path], robust=robust)
        return leaves[path].over_groups(cover)(_padded_for(moment, old), moment)

    grown = protect_task(
        previous,
        moments.layout,
        moments.lookups,
        grow,
        marks=moments.marks,
        identify=lambda path: (sources[path], id(energies[path])),
        max_rank=max_rank,
        warn_if_full=warn_if_full,
        placed_like=layers,
    )
    return close_uncovered(grown, moments, energies, robust=robust)


def _cover(old: Subspace, moment: AnyMoment, *, energy: float, robust: bool) -> Subspace:
    return cover_moment(old, moment, energy=robust_energy(moment, energy) if robust else energy)


def _padded_for(moment: AnyMoment, old: Subspace) -> Subspace:
    """Pads a basis so that all tasks share compiled code, or drops an empty one to save work."""
    if not moment.is_exact:  # A sketch is for layers so wide that the padding would cost too much.
        return shrink_to_bucket(old)
    is_wide_and_empty = old.width > WIDE_CAPACITY and not is_traced(old) and not np.any(old.rank)
    return resize(old, capacity=0) if is_wide_and_empty or not old.capacity else widen(old)


@requires_previous
def task_subspaces(
    moments: Moments,
    *,
    previous: Subspaces | None,
    energy: PerLayer[float] = 0.97,
    robust: bool = True,
    max_rank: int | None = None,
    warn_if_full: bool = True,
) -> tuple[Subspaces, dict[str, Array]]:
    """Picks a basis for the new task from both old and new directions, which is TRGP's rule.

    The directions that hold most of the task's energy form its basis, and the new ones among them
    are added to what is protected. The arguments are as in `principal_subspaces`. From Lin et al.,
    "TRGP: Trust Region Gradient Projection for Continual Learning" (ICLR 2022).

    Returns:
        Subspaces that cover the new task and all of `previous`, and for each layer a mask (width,)
        of the basis columns that belong to the task. Layers with groups follow GPM's rule, and
        have no mask.
    """
    energies, layers, masks = _layer_energies(moments, energy), moments.layers, {}

    def grow(path: str, old: Subspace) -> Subspace:
        moment, share = gathered(layers[path]), energies[path]
        old = _padded_for(moment, old)
        if moments.layout.layers[path].stack:
            return jax.vmap(functools.partial(_cover, energy=share, robust=robust))(old, moment)
        kept = robust_energy(moment, share) if robust else share
        new, mask = pick_task_columns(old, moment, energy=kept)
        is_kept = np.arange(new.width) < (max_rank or new.width)
        masks[path] = jax.device_put(array_module(mask).logical_and(mask, is_kept))
        return new

    grown = protect_task(
        previous,
        moments.layout,
        moments.lookups,
        grow,
        marks=moments.marks,
        max_rank=max_rank,
        warn_if_full=warn_if_full,
        placed_like=layers,
    )
    return close_uncovered(grown, moments, energies, robust=robust), masks


def _layer_energies(moments: Moments, energy: PerLayer[float]) -> dict[str, float]:
    """Checks the arguments of an energy rule, and returns the share for each layer."""
    check_type("moments", moments, Moments, "collect_moments")
    check_energy(energy)
    moments.check_finite()
    return moments.layout.per_layer("energy", energy)


class LocalSpaces(NamedTuple):
    """The local spaces of one layer and task, from `local_subspaces`.

    Attributes:
        bases: S, (anchors, width, rank). Each has orthonormal or zero columns.
        models: The local low-rank models from which the bases come, stacked likewise.
        energy_kept: The share of the samples' squared norm that is protected afterwards.
    """

    bases: Array
    models: LocalModel
    energy_kept: Array


@functools.partial(quick_jit, static_argnames="fit")
def _add_local_spaces(
    key: Array, old: Subspace, rows: Array, *, fit: LocalFit, cut: float
) -> tuple[Subspace, LocalSpaces, Array]:
    """Fits the local spaces of one layer's inputs (n, width), and adds their union to `old`.

    It also returns whether most of the energy, or most of a typical row, is left out.
    """
    models = fit_local_models(key, rows.T, fit=fit)
    bases = local_bases(models)
    new = union(old, bases, cut=cut)
    kept = energy_kept(new, rows)
    is_exposed = jnp.minimum(kept, energy_kept(new, unit_rows(rows))) < _LOW_COVERAGE
    return new, LocalSpaces(bases, models, kept), is_exposed


@requires_previous
def local_subspaces(
    key: Array,
    samples: Samples,
    *,
    previous: Subspaces | None,
    anchors: int = LocalFit.anchors,
    rank: int = LocalFit.rank,
    max_rank: int | None = None,
    cut: float = 0.25,
    warn_if_full: bool = True,
    return_local_spaces: bool = False,
    **fit_options: Any,
) -> Any:
    """Protects the union of local low-rank spaces of each layer's inputs, which is LMSP's rule.

    From "Divide and Orthogonalize: Efficient Continual Learning with Local Model Space
    Projection", Section 4.1. Embeddings are treated as in `principal_subspaces`. A layer is frozen
    if the spaces hold less than half of its inputs' energy.

    Args:
        key: The random key that draws the anchors.
        samples: The new task's samples, from `collect_samples`.
        previous: The subspaces of the earlier tasks, or None for the first task.
        anchors: The number of local spaces in each layer.
        rank: The rank of each local space.
        max_rank: Fixes the size of every basis, as in `principal_subspaces`.
        cut: The singular value of the stacked local bases above which a direction is protected,
            in [0.01, 0.99]. A direction that one space holds alone has the value 1.
        warn_if_full: Whether to warn of the layers in which this task leaves no room.
        return_local_spaces: Whether to return the spaces themselves too. Layers that read the
            same input are then fitted separately.
        **fit_options: The other options of `jaxcl.subspaces.LocalFit`, such as the `kernel`.

    Returns:
        Subspaces that cover the new task and all of `previous`. With `return_local_spaces`, a pair
        of those and {path: `LocalSpaces`} for the layers without groups.
    """
    check_type("samples", samples, Samples, "collect_samples")
    check_cut(cut)
    samples.check_finite()
    fit = LocalFit(anchors=anchors, rank=rank, **fit_options)
    keys, leaves, rows = layer_keys(key, samples.layout), samples.layout.layers, samples.layers
    local_spaces, exposed = {}, dict[str, Array]()

    def grow(path: str, old: Subspace) -> Subspace:
        add = functools.partial(_add_local_spaces, fit=fit, cut=cut)
        new, found, is_exposed = leaves[path].over_groups(add)(keys[path], widen(old), rows[path])
        # Layers with the same input may share this result.
        for other in (p for p in leaves if samples.sources[p] == samples.sources[path]):
            exposed.setdefault(other, is_exposed)
        exposed[path] = is_exposed
        if return_local_spaces and not leaves[path].stack:
            local_spaces[path] = found
        return new

    subspaces = protect_task(
        previous,
        samples.layout,
        samples.lookups,
        grow,
        marks=samples.marks,
        identify=lambda path: path if return_local_spaces else samples.sources[path],
        max_rank=max_rank,
        warn_if_full=warn_if_full,
    )
    subspaces = close_layers(
        subspaces,
        {path: flags for path, flags in exposed.items() if path in subspaces.layers},
        f"the local spaces hold less than half of their inputs. Raise bandwidth={fit.bandwidth} (a "
        f"compact kernel needs about 1.5 or more), anchors={fit.anchors} or rank={fit.rank}.",
    )
    return (subspaces, local_spaces) if return_local_spaces else subspaces
