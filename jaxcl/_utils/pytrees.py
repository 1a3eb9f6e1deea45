"""Addresses the leaves of a pytree by their "/"-joined paths."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx, serialization
from jax import Array

from jaxcl.errors import InputError

PyTree = Any
T = TypeVar("T", bound=type)


def leaves_by_path(
    tree: PyTree, *, is_leaf: Callable[[Any], bool] = lambda node: False
) -> dict[str, Any]:
    """Flattens a tree to {"/"-joined path: leaf}, in the order of `jax.tree.leaves`."""
    leaves: dict[str, Any] = {}
    for keys, node in jax.tree.leaves_with_path(
        tree, is_leaf=lambda node: is_leaf(node) or isinstance(node, nnx.Variable)
    ):
        # NNX wraps a leaf as ".../kernel/value" in some calls and not in others: skip the wrapper.
        for inner_keys, leaf in jax.tree.leaves_with_path(node, is_leaf=is_leaf):
            path = jax.tree_util.keystr((*keys, *inner_keys[1:]), simple=True, separator="/")
            if path in leaves:
                raise InputError(f"Two parameters have the path {path!r}; rename one of them.")
            leaves[path] = leaf
    return leaves


def replace_leaves(tree: PyTree, replacements: Mapping[str, Any]) -> PyTree:
    """Returns a copy of `tree` with new values at the given paths."""
    leaves = [replacements.get(path, leaf) for path, leaf in leaves_by_path(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def with_later_fields(kind: T, complete: Callable[[Any], Any] = lambda restored: restored) -> T:
    """Lets Flax restore a pytree dataclass that was stored before some of its fields existed.

    Those fields become None, and the result is then passed through `complete`.
    """
    names = [f.name for f in dataclasses.fields(kind) if f.metadata.get("pytree_node", True)]

    def store(value: Any) -> dict[str, Any]:
        return serialization.to_state_dict({name: getattr(value, name) for name in names})

    def restore(target: Any, stored: dict[str, Any]) -> Any:
        known = {name: getattr(target, name) for name in names if name in stored}
        fields = dict.fromkeys(names) | serialization.from_state_dict(known, stored)
        return complete(target.replace(**fields))

    serialization.register_serialization_state(kind, store, restore, override=True)
    return kind


def tree_nbytes(tree: PyTree) -> int:
    """Returns the total size in bytes of the arrays in a tree."""
    return sum(array.nbytes for array in jax.tree.leaves(tree))


def within(grown: Array, old: Array) -> Array:
    """Returns `grown` with its leading corner overwritten by `old`, which may be smaller."""
    return jax.lax.dynamic_update_slice(grown, jnp.asarray(old), (0,) * grown.ndim)


def as_tuples(value: Any) -> Any:
    """Returns JSON data with its lists as tuples, which can be hashed."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value
