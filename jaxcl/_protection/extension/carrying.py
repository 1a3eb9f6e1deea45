"""Carries subspaces, moments and curvatures over to a layout whose parameters moved or grew."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxcl._protection.collect.marks import Marks
from jaxcl._protection.collect.statistics import InputStatistics, Moments
from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.projection.null_rule import NullSpaces
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Layout, Leaf
from jaxcl._utils.pytrees import PyTree, leaves_by_path, within
from jaxcl.errors import InputError


def carried_over(
    old: Any, layout: Layout, origins: Mapping[str, str], *, marks: Marks | None = None
) -> Any:
    """Returns `old` for a new layout, in which the added rows of each table are unread.

    Args:
        old: Subspaces, null spaces or statistics. Or a curvature, if nothing has moved.
        layout: The new layout.
        origins: {a new path: the old path whose protection it takes}.
        marks: The new marks of subspaces.
    """

    def moved(by_path: Mapping[str, Any]) -> dict[str, Any]:
        return {path: by_path[origins[path]] for path in layout.layers}

    if isinstance(old, NullSpaces):
        protected = carried_over(old.protected, layout, origins, marks=marks)
        moments = carried_over(old.moments, layout, origins)
        return NullSpaces(
            protected, moments, moved(old.covariance_ranks), moved(old.energy_released)
        )
    lookups = {}
    for path, leaf in layout.tables.items():
        read = old.lookups[origins[path]]
        lookups[path] = jnp.pad(read, (0, leaf.table_rows - len(read)))
    if isinstance(old, InputStatistics):
        sources = moved(old.sources)
        new = old.of(layout, lookups, sources.get, lambda leaf: old.distinct[sources[leaf.path]])
        return new.replace(is_normalized=old.is_normalized) if isinstance(old, Moments) else new
    if isinstance(old, Subspaces):
        old = old.replace(marks=marks)
    return old.replace(layers=moved(old.layers), lookups=lookups, layout=layout)


def grow_tables(tree: PyTree, params: PyTree) -> PyTree:
    """Fits all protection in `tree` to `params`, whose tables have grown, as by one more head."""
    weights = leaves_by_path(params)

    def grow_leaf(leaf: Leaf) -> Leaf:
        shape = weights[leaf.path].shape
        if shape != leaf.shape and (leaf.lookup_axis is None or leaf.input_axes is not None):
            raise InputError(
                f"{leaf.path!r} is not a table, so it cannot grow from {leaf.shape} to {shape}."
            )
        return dataclasses.replace(leaf, shape=shape)

    def has_layout(node: PyTree) -> bool:
        return isinstance(node, Subspaces | InputStatistics | Curvature)

    def grow(node: PyTree) -> PyTree:
        if not has_layout(node):
            return node
        layout = Layout(tuple(map(grow_leaf, node.layout.leaves)))
        if isinstance(node, Curvature):
            tables = {path: within(weights[path], node.reference[path]) for path in layout.tables}
            node = node.replace(reference=node.reference | tables)
        return carried_over(node, layout, {path: path for path in weights})

    return jax.tree.map(grow, tree, is_leaf=has_layout)
