"""Shards each layer's statistics and basis like its weight, and checks that they fit in memory."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxcl._tracing.layout import EIGH_MATRICES, Layout, Leaf
from jaxcl._utils.memory import check_fits
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.sharding import mesh_axes, place, sharding_of

T = TypeVar("T")
Shardings = Mapping[str, NamedSharding | None]


def weight_shardings(params: PyTree) -> Shardings:
    """Returns the sharding of each parameter by its path, or None if it is not split."""
    return {path: sharding_of(value) for path, value in leaves_by_path(params).items()}


def layer_sharding(leaf: Leaf, weight: NamedSharding | None) -> NamedSharding | None:
    """Returns the sharding of an array (*stack, width, n), given that of the layer's weight."""
    if weight is None:
        return None
    whole_groups = [axis for axis, count in leaf.group_axes if count == leaf.shape[axis]]
    groups, width = (
        sum((mesh_axes(weight, axis) for axis in axes), ()) or None
        for axes in (whole_groups, leaf.input_axes or ())
    )
    return weight.update(spec=PartitionSpec(*[groups] * len(leaf.stack), width))


def held_sharding(leaf: Leaf, value: PyTree) -> NamedSharding | None:
    """Returns the sharding of the matrix in a layer's moment, sketch or subspace."""
    return next(sharding_of(array) for array in jax.tree.leaves(value) if _is_matrix(leaf, array))


def placed(leaf: Leaf, value: T, sharding: NamedSharding | None) -> T:
    """Shards the matrix in a layer's moment, sketch or subspace."""
    return jax.tree.map(lambda x: place(x, sharding) if _is_matrix(leaf, x) else x, value)


def _is_matrix(leaf: Leaf, array: jax.Array) -> bool:
    return array.ndim == len(leaf.stack) + 2


def check_statistics_fit(
    layout: Layout,
    identify: Callable[[str], Hashable],
    *,
    columns: Mapping[str, int],
    shardings: Shardings,
) -> None:
    """Raises unless a device can hold its part of all layers' statistics, and decompose any one.

    Args:
        layout: The layers.
        identify: Equal for layers that share their statistics.
        columns: The number of columns of each layer's statistics.
        shardings: From `weight_shardings`.
    """
    layers = {identify(path): leaf for path, leaf in reversed(layout.layers.items())}.values()

    def nbytes(leaf: Leaf, weight: NamedSharding | None = None) -> int:
        shape = (*leaf.stack, leaf.width, columns[leaf.path])
        sharding = layer_sharding(leaf, weight)
        return 4 * math.prod(sharding.shard_shape(shape) if sharding else shape)

    if largest := max(layers, key=nbytes, default=None):
        # Adding a batch or a task makes a second copy of everything.
        total, working = (
            sum(nbytes(leaf, shardings.get(leaf.path)) for leaf in layers),
            nbytes(largest),
        )
        check_fits(
            f"The statistics of {len(layout.layers)} layer(s), with the work on layer "
            f"{largest.path!r}, which has {largest.width:,} inputs,",
            total + max(total, EIGH_MATRICES * working),
            on_device=True,
            advice="Keep a sketch of each layer with sketch_rank=256 or less, collect fewer layers "
            "with layers= (which freezes the others), or shard the weights.",
        )
