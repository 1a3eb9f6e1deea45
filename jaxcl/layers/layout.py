"""What may happen to each parameter of a model, and how its weights are read as matrices."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

PyTree = Any
T = TypeVar("T")

# One value for all layers, one for each in the order that the model uses them, or one per path.
PerLayer: TypeAlias = T | Sequence[T] | Mapping[str, T]


class Policy(enum.IntEnum):
    """How far a parameter may change after a task, from loosest to tightest."""

    FREE = 0
    PROJECTED = 1
    FROZEN = 2


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One parameter array.

    Attributes:
        path: Its keys in the parameter tree, joined by "/".
        shape: Its shape.
        policy: What may happen to it.
        reason: Why.
        input_axes: For a projected leaf, the axes that meet the layer's input, in the order of
            the input's features. The other axes are outputs.
    """

    path: str
    shape: tuple[int, ...]
    policy: Policy
    reason: str
    input_axes: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        """The number of input features."""
        return math.prod(self.shape[axis] for axis in self.input_axes)

    @property
    def output_axes(self) -> tuple[int, ...]:
        """The axes that do not meet the input."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.input_axes)

    @property
    def outputs(self) -> int:
        """The number of output features."""
        return math.prod(self.shape[axis] for axis in self.output_axes)

    def to_matrix(self, array: Array) -> Array:
        """Reads an array of this leaf's shape as (width, outputs)."""
        return jnp.transpose(array, self.input_axes + self.output_axes).reshape(self.width, -1)

    def from_matrix(self, matrix: Array) -> Array:
        """The inverse of `to_matrix`."""
        order = self.input_axes + self.output_axes
        unflattened = matrix.reshape([self.shape[axis] for axis in order])
        return jnp.transpose(unflattened, np.argsort(order).tolist())


def tighter(old: Leaf, new: Leaf) -> Leaf:
    """Combines two uses of one parameter, so that both stay protected."""
    if old.shape != new.shape:
        raise ValueError(
            f"Parameter {old.path!r} has shape {new.shape}, but had {old.shape} when the earlier "
            "tasks were traced. Were their subspaces made for another model?"
        )
    if old.policy == new.policy == Policy.PROJECTED and old.input_axes != new.input_axes:
        return Leaf(old.path, old.shape, Policy.FROZEN, "is multiplied along different axes")
    return new if new.policy > old.policy else old


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Every parameter of a model, in the order in which the model first uses them."""

    leaves: tuple[Leaf, ...]

    @property
    def by_path(self) -> dict[str, Leaf]:
        """All leaves."""
        return {leaf.path: leaf for leaf in self.leaves}

    @property
    def layers(self) -> dict[str, Leaf]:
        """The projected leaves."""
        return {leaf.path: leaf for leaf in self.leaves if leaf.policy == Policy.PROJECTED}

    def tightened(self, uses: Iterable[Leaf]) -> "Layout":
        """Adds further uses, such as a later task's. No policy is ever loosened."""
        leaves = self.by_path
        for use in uses:
            leaves[use.path] = tighter(leaves.get(use.path, use), use)
        return Layout(tuple(leaves.values()))

    def per_layer(self, name: str, value: PerLayer[Any]) -> dict[str, Any]:
        """Spreads the option `name` over the projected layers."""
        paths = list(self.layers)
        if isinstance(value, Mapping):
            if set(value) != set(paths):
                raise ValueError(f"{name} names {sorted(value)}, but the layers are {paths}.")
            return dict(value)
        values = option_values(value)
        if len(values) not in (1, len(paths)):
            raise ValueError(f"{name} has {len(values)} values, but the layers are {paths}.")
        return dict(zip(paths, values * len(paths), strict=False))


def option_values(value: PerLayer[Any]) -> list[Any]:
    """The values that a per-layer option holds, to check them before the layers are known."""
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, Sequence) or np.ndim(value) == 1 else [value]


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
                raise ValueError(f"Two parameters have the path {path!r}; rename one of them.")
            leaves[path] = leaf
    return leaves


def replace_leaves(tree: PyTree, replacements: Mapping[str, Any]) -> PyTree:
    """A copy of `tree` with new values at the given paths."""
    leaves = [replacements.get(path, leaf) for path, leaf in leaves_by_path(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
