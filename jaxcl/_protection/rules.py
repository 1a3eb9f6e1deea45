"""The rules that decide, layer by layer, which input directions are protected."""

import functools
import warnings
from collections.abc import Callable, Mapping

import jax
from jax import Array

from jaxcl._protection.protected_spaces import Subspaces, grow_subspaces, warn_of_full_layers
from jaxcl._protection.statistics import Moments, Samples, layer_keys
from jaxcl._utils.checks import PerLayer, check_interval, check_type, option_values
from jaxcl.subspaces.basis import Subspace, union
from jaxcl.subspaces.energy import cover_energy, energy_kept
from jaxcl.subspaces.local_models import LocalFit, fit_local_models, local_bases

_LOW_COVERAGE = 0.5


def check_energy(energy: PerLayer[float]) -> None:
    """Raises unless every share is in (0, 1]."""
    for share in option_values(energy) or [energy]:
        if not isinstance(share, jax.core.Tracer):
            check_interval("energy", share, "(0, 1]")


def rising_energy(energy: PerLayer[float], step: float) -> Callable[[int], PerLayer[float]]:
    """For a task's index t, the shares energy + step · t, up to 1."""
    check_energy(energy)
    check_interval("energy_step", step, "[0, 1]")
    shares = energy if isinstance(energy, Mapping) else option_values(energy)
    return lambda task: jax.tree.map(lambda share: min(share + step * task, 1.0), shares)


def check_cut(cut: float) -> None:
    """Raises unless `cut` is above round-off, and keeps a direction that one space holds alone."""
    check_interval("cut", cut, "[0.01, 0.99]")


def principal_subspaces(
    moments: Moments,
    *,
    energy: PerLayer[float] = 0.97,
    previous: Subspaces | None = None,
    max_rank: int | None = None,
) -> Subspaces:
    """GPM's rule: protects the fewest directions U with ‖XU‖² ≥ energy · ‖X‖² in each layer.

    From Saha et al., "Gradient Projection Memory for Continual Learning" (ICLR 2021). Of an
    embedding, every row that was read is protected. A layer that this fills draws a warning.

    Args:
        moments: The new task's moments, from `collect_moments`.
        energy: The share to keep, in (0, 1]: one number, one for each layer in the order that the
            model uses them, or {path: share}. At 1.0 every direction is kept whose singular value
            is above about 8e-4 of the largest, below which float32 moments are round-off.
        previous: The subspaces of earlier tasks.
        max_rank: Fixes every basis at this many columns, so that a training step compiles once.
            A layer that needs more draws a warning. By default ranks are padded to a few sizes.

    Returns:
        Subspaces that cover the new task and all of `previous`.
    """
    check_type("moments", moments, Moments, "collect_moments")
    check_energy(energy)
    moments.check_finite()
    subspaces = cover_moments(moments, energy=energy, previous=previous, max_rank=max_rank)
    warn_of_full_layers(previous, subspaces)
    return subspaces


def cover_moments(
    moments: Moments,
    *,
    energy: PerLayer[float],
    previous: Subspaces | None,
    max_rank: int | None = None,
) -> Subspaces:
    """`principal_subspaces` without its checks and its report."""
    energies, leaves = moments.layout.per_layer("energy", energy), moments.layout.layers
    sources = moments.sources

    def grow(path: str, old: Subspace) -> Subspace:
        cover = functools.partial(cover_energy, energy=energies[path])
        return leaves[path].over_groups(cover)(old, moments.distinct[sources[path]].gram)

    return grow_subspaces(
        previous,
        moments.layout,
        moments.lookups,
        grow,
        identify=lambda path: (sources[path], id(energies[path])),
        max_rank=max_rank,
    )


def local_subspaces(
    key: Array,
    samples: Samples,
    *,
    anchors: int = LocalFit.anchors,
    rank: int = LocalFit.rank,
    previous: Subspaces | None = None,
    max_rank: int | None = None,
    cut: float = 0.25,
    kernel: str = LocalFit.kernel,
    bandwidth: float = LocalFit.bandwidth,
    distance: str = LocalFit.distance,
    anchor_rule: str = LocalFit.anchor_rule,
    sweeps: int = LocalFit.sweeps,
    ridge: float = LocalFit.ridge,
) -> Subspaces:
    """LMSP's rule: protects the union of local low-rank spaces in each layer.

    From "Divide and Orthogonalize: Efficient Continual Learning with Local Model Space
    Projection", Section 4.1. Embeddings and full layers are treated as in `principal_subspaces`.

    Args:
        key: Draws the anchors.
        samples: The new task's samples, from `collect_samples`.
        anchors: The number of local spaces in each layer.
        rank: The rank of each.
        previous: The subspaces of earlier tasks.
        max_rank: As in `principal_subspaces`.
        cut: The singular value of the stacked local bases above which a direction is protected,
            in [0.01, 0.99]. A direction that one space holds alone has the value 1.
        kernel: One of the paper's seven kernels. This option and the rest are those of
            `jaxcl.subspaces.LocalFit`.
        bandwidth: The kernel's bandwidth.
        distance: "angular" or "euclidean".
        anchor_rule: "random" or "kmeans".
        sweeps: The number of AltMin sweeps.
        ridge: AltMin's ridge weight.

    Returns:
        Subspaces that cover the new task and all of `previous`.
    """
    check_type("samples", samples, Samples, "collect_samples")
    check_cut(cut)
    samples.check_finite()
    fit = LocalFit(
        anchors=anchors,
        rank=rank,
        kernel=kernel,
        bandwidth=bandwidth,
        distance=distance,
        anchor_rule=anchor_rule,
        sweeps=sweeps,
        ridge=ridge,
    )
    keys, leaves, rows = layer_keys(key, samples.layout), samples.layout.layers, samples.layers

    def grow(path: str, old: Subspace) -> Subspace:
        cover = functools.partial(cover_locally, fit=fit, cut=cut)
        new = leaves[path].over_groups(cover)(keys[path], old, rows[path])
        check_coverage(path, new, rows[path], fit)
        return new

    subspaces = grow_subspaces(
        previous,
        samples.layout,
        samples.lookups,
        grow,
        identify=samples.sources.get,
        max_rank=max_rank,
    )
    warn_of_full_layers(previous, subspaces)
    return subspaces


def cover_locally(
    key: Array, protected: Subspace, rows: Array, *, fit: LocalFit, cut: float
) -> Subspace:
    """Adds the union of the local spaces of `rows` (n, width) to a subspace."""
    return union(protected, local_bases(fit_local_models(key, rows.T, fit=fit)), cut=cut)


def check_coverage(path: str, protected: Subspace, rows: Array, fit: LocalFit) -> Array:
    """The share of the rows' energy that local spaces protect, with a warning if it is low."""
    share = energy_kept(protected, rows)
    if not isinstance(share, jax.core.Tracer) and share < _LOW_COVERAGE:
        warnings.warn(
            f"The local spaces protect only {float(share):.0%} of the input energy of layer "
            f"{path!r}. Raise bandwidth={fit.bandwidth} (a compact kernel needs about 1.5 or "
            f"more), anchors={fit.anchors} or rank={fit.rank}.",
            stacklevel=2,
        )
    return share
