"""The rules that decide, layer by layer, which input directions are protected."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._checks import check_count, check_interval
from jaxcl.layers.collect import Moments, Samples, check_finite
from jaxcl.layers.layout import Layout, PerLayer, option_values
from jaxcl.subspaces.basis import Subspace, resize, shrink_to_bucket, union, widen
from jaxcl.subspaces.energy import cover_energy, energy_kept
from jaxcl.subspaces.local import LocalFit, fit_local_models, local_bases

_LOW_COVERAGE = 0.5


class Subspaces(struct.PyTreeNode):
    """All that protects the tasks so far.

    Attributes:
        layers: {path: subspace}, for each projected parameter.
        layout: The policy of every parameter.
        tasks: (), int32, the number of tasks that are covered.
    """

    layers: dict[str, Subspace]
    layout: Layout
    tasks: Array

    @property
    def ranks(self) -> dict[str, int]:
        """The protected rank of each layer, in the order in which the model uses them."""
        return {path: int(self.layers[path].rank) for path in self.layout.layers}

    @property
    def nbytes(self) -> int:
        """The size of the bases, without their padding."""
        return sum(
            space.basis.itemsize * space.width * int(space.rank) for space in self.layers.values()
        )


def check_type(name: str, value: Any, expected: type, source: str) -> None:
    """Raises unless `value` has the type that the function `source` returns."""
    if not isinstance(value, expected):
        raise TypeError(
            f"{name} must be {expected.__name__}, as from {source}, not {type(value).__name__}."
        )


def check_energy(energy: PerLayer[float]) -> None:
    """Raises unless every share is in (0, 1]."""
    for share in option_values(energy) or [energy]:
        if not isinstance(share, jax.core.Tracer):
            check_interval("energy", share, "(0, 1]")


def check_cut(cut: float) -> None:
    """Raises unless `cut` is above round-off, and keeps a direction that one space holds alone."""
    check_interval("cut", cut, "[0.01, 0.99]")


def grow_subspaces(
    previous: Subspaces | None,
    layout: Layout,
    grow: Callable[[str, Subspace], Subspace],
    *,
    max_rank: int | None = None,
) -> Subspaces:
    """Adds a task to `previous`.

    Args:
        previous: What protects earlier tasks, if there are any.
        layout: How the new task uses the parameters.
        grow: `grow(path, subspace)` extends one layer's subspace by the new task's inputs.
        max_rank: The fixed capacity of every layer, or None to pad each rank to its bucket.
    """
    if max_rank is not None:
        check_count("max_rank", max_rank)
    if previous is None:
        previous = Subspaces({}, Layout(()), jnp.zeros((), jnp.int32))
    check_type("previous", previous, Subspaces, "principal_subspaces or local_subspaces")
    joint, layers = previous.layout.tightened(layout.leaves), {}
    for path, leaf in joint.layers.items():
        old = previous.layers.get(path) or Subspace.empty(leaf.width)
        new = grow(path, widen(old)) if path in layout.layers else old
        layers[path] = shrink_to_bucket(new) if max_rank is None else _cap(path, old, new, max_rank)
    return Subspaces(layers, joint, previous.tasks + 1)


def _cap(path: str, old: Subspace, new: Subspace, max_rank: int) -> Subspace:
    is_traced = isinstance(old.rank, jax.core.Tracer)
    if (old.capacity if is_traced else old.rank) > max_rank:
        raise ValueError(
            f"max_rank={max_rank} would drop directions that layer {path!r} protects already."
        )
    if not isinstance(new.rank, jax.core.Tracer) and new.rank > max_rank:
        warnings.warn(
            f"Layer {path!r} needs rank {new.rank}, but max_rank={max_rank}: the weakest "
            "directions of the newest task are not protected.",
            stacklevel=4,
        )
    return resize(new, capacity=min(max_rank, new.width))


def principal_subspaces(
    moments: Moments,
    *,
    energy: PerLayer[float] = 0.97,
    previous: Subspaces | None = None,
    max_rank: int | None = None,
) -> Subspaces:
    """GPM's rule: protects the fewest directions U with ‖XU‖² ≥ energy · ‖X‖² in each layer.

    From Saha et al., "Gradient Projection Memory for Continual Learning" (ICLR 2021).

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
    check_finite(moments.layers, moments.layout)
    energies = moments.layout.per_layer("energy", energy)

    def grow(path: str, old: Subspace) -> Subspace:
        return cover_energy(old, moments.layers[path].gram, energy=energies[path])

    return grow_subspaces(previous, moments.layout, grow, max_rank=max_rank)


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
    Projection", Section 4.1.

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
    check_finite(samples.layers, samples.layout)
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
    keys = layer_keys(key, samples.layout)

    def grow(path: str, old: Subspace) -> Subspace:
        models = fit_local_models(keys[path], samples.layers[path].T, fit=fit)
        new = union(old, local_bases(models), cut=cut)
        check_coverage(path, new, samples.layers[path], fit)
        return new

    return grow_subspaces(previous, samples.layout, grow, max_rank=max_rank)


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


def layer_keys(key: Array, layout: Layout) -> dict[str, Array]:
    """An independent key for each projected layer."""
    return {path: jax.random.fold_in(key, index) for index, path in enumerate(layout.layers)}
