"""Resizes subspaces and moments when an embedding table of the model grows, as by one more head."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcl._protection.collect.statistics import InputStatistics
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Layout, Leaf
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.errors import InputError


def grow_tables(tree: PyTree, params: PyTree) -> PyTree:
    """Gives all subspaces and moments in `tree` the shapes of `params`, with new rows left free."""
    weights = leaves_by_path(params)

    def grow_leaf(leaf: Leaf) -> Leaf:
        shape = weights[leaf.path].shape
        if shape != leaf.shape and (leaf.lookup_axis is None or leaf.input_axes is not None):
            raise InputError(
                f"{leaf.path!r} is not a table, so it cannot grow from {leaf.shape} to {shape}."
            )
        return dataclasses.replace(leaf, shape=shape)

    def has_layout(node: PyTree) -> bool:
        return isinstance(node, Subspaces | InputStatistics)

    def grow(node: PyTree) -> PyTree:
        if not has_layout(node):
            return node
        layout = Layout(tuple(map(grow_leaf, node.layout.leaves)))
        lookups = {
            path: jnp.pad(read, (0, layout.tables[path].table_rows - len(read)))
            for path, read in node.lookups.items()
        }
        return node.replace(layout=layout, lookups=lookups)

    return jax.tree.map(grow, tree, is_leaf=has_layout)
