"""Lets what protects a model follow it when one of its tables grows, as for one more head."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcl._protection.protected_spaces import Subspaces
from jaxcl._protection.statistics import Collected
from jaxcl._tracing.layout import Layout, Leaf
from jaxcl._utils.pytrees import PyTree, leaves_by_path


def grow_tables(tree: PyTree, params: PyTree) -> PyTree:
    """Gives all subspaces and moments in `tree` the shapes of `params`. New rows are unread."""
    weights = leaves_by_path(params)

    def grow_leaf(leaf: Leaf) -> Leaf:
        shape = weights[leaf.path].shape
        if shape != leaf.shape and (leaf.lookup_axis is None or leaf.input_axes is not None):
            raise ValueError(
                f"{leaf.path!r} is no table, and cannot go from {leaf.shape} to {shape}."
            )
        return dataclasses.replace(leaf, shape=shape)

    def has_layout(node: PyTree) -> bool:
        return isinstance(node, Subspaces | Collected)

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
