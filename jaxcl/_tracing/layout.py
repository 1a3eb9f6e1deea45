"""Describes how each parameter of a model is protected, and how a weight is read as a matrix."""

import dataclasses
import enum
import fnmatch
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._tracing.roles import Role
from jaxcl._utils.checks import PerLayer, option_values, some_of
from jaxcl._utils.memory import check_fits
from jaxcl.errors import InputError

# Decomposing a matrix holds its eigenvectors, and twice as much again as workspace.
EIGH_MATRICES = 3

T = TypeVar("T")


class Policy(enum.IntEnum):
    """How a parameter may change after a task, ordered from least to most restrictive."""

    FREE = 0
    PROJECTED = 1
    FROZEN = 2


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Describes one parameter array: its policy, and the axes along which the model uses it.

    Attributes:
        path: Its keys in the parameter tree, joined by "/".
        shape: Its shape.
        policy: Whether it is free, projected or frozen.
        role: Why it has that policy.
        input_axes: If it is multiplied, the axes longer than 1 that are contracted with the
            layer's input, in ascending order. Flattened, they are the input's features.
        group_axes: (axis, count) for each axis that splits into `count` equal blocks with separate
            inputs: the groups of a convolution, experts, or the layers of a `scan`.
        lookup_axis: If it is indexed like an embedding, the indexed axis. A tied embedding has
            both this and `input_axes`.
        old_shape: If it has grown since the old tasks, as a head does, the shape of the leading
            block to which its policy applies. The entries beyond that block are free.
        is_partial: Whether it is projected, but some of the old tasks did not use it. Its basis
            then says nothing about their inputs.
        primitive: The JAX primitive that uses it, if its role names one.
    """

    path: str
    shape: tuple[int, ...]
    policy: Policy
    role: Role
    input_axes: tuple[int, ...] | None = None
    group_axes: tuple[tuple[int, int], ...] = ()
    lookup_axis: int | None = None
    old_shape: tuple[int, ...] | None = None
    is_partial: bool = False
    primitive: str = ""

    @property
    def reason(self) -> str:
        """Its role as a phrase, such as "reaches no output"."""
        return self.role.value.format(self.primitive)

    @property
    def width(self) -> int:
        """The number of input features of a group."""
        return math.prod(self.shape[axis] for axis in self.input_axes or ())

    @property
    def groups(self) -> int:
        """The number of groups."""
        return math.prod(count for _, count in self.group_axes)

    @property
    def outputs(self) -> int:
        """The number of output features of a group."""
        return math.prod(self.shape) // (self.groups * self.width)

    @property
    def table_rows(self) -> int:
        """The number of rows of an embedding table, or 0 for any other parameter."""
        return 0 if self.lookup_axis is None else self.shape[self.lookup_axis]

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading shape of this layer's matrices, moments and bases: (groups,) or ()."""
        return (self.groups,) if self.group_axes else ()

    def over_groups(self, function: Callable[..., T]) -> Callable[..., T]:
        """Maps a function of one group's arrays over this layer's groups, if it has any."""
        return jax.vmap(function) if self.group_axes else function

    def _matrix_order(self) -> tuple[list[int], list[int]]:
        """Returns the shape with group axes split, and its order as (groups, inputs, outputs)."""
        counts, axes = dict(self.group_axes), []
        for axis, size in enumerate(self.shape):
            if axis in counts:
                axes.append((0, counts[axis]))
            axes.append((1 if axis in (self.input_axes or ()) else 2, size // counts.get(axis, 1)))
        return [size for _, size in axes], sorted(range(len(axes)), key=lambda i: axes[i][0])

    def to_matrix(self, array: Array) -> Array:
        """Rearranges an array of this leaf's shape into a matrix (*stack, width, outputs)."""
        shape, order = self._matrix_order()
        return jnp.transpose(array.reshape(shape), order).reshape(*self.stack, self.width, -1)

    def from_matrix(self, matrix: Array) -> Array:
        """Rearranges a matrix (*stack, width, outputs) back into this leaf's shape."""
        shape, order = self._matrix_order()
        unflattened = matrix.reshape([shape[axis] for axis in order])
        return jnp.transpose(unflattened, np.argsort(order).tolist()).reshape(self.shape)

    def free_where_new(self, update: Array, constrained: Array) -> Array:
        """Returns `constrained` within `old_shape`, and the unchanged `update` beyond it."""
        if self.old_shape is None:
            return constrained
        is_old = [
            jax.lax.broadcasted_iota(jnp.int32, self.shape, axis) < size
            for axis, size in enumerate(self.old_shape)
        ]
        return jnp.where(functools.reduce(jnp.logical_and, is_old), constrained, update)

    def in_role(self, role: Role, **changes: Any) -> "Leaf":
        """Returns this leaf with a role that names no primitive, and with any other changes."""
        return dataclasses.replace(self, role=role, primitive="", **changes)

    def frozen(self, role: Role, primitive: str = "") -> "Leaf":
        """Returns this leaf with the policy `FROZEN` and the given role."""
        return Leaf(self.path, self.shape, Policy.FROZEN, role, primitive=primitive)


def tighter(old: Leaf, new: Leaf) -> Leaf:
    """Combines two uses of one parameter into a leaf whose policy protects both."""
    if old.shape != new.shape:
        raise InputError(
            f"Parameter {old.path!r} has shape {new.shape}, but had {old.shape} when the earlier "
            "tasks were traced. If it has grown, call jaxcl.extend_protection first. Otherwise, "
            "were their subspaces made for another model?"
        )
    if old.old_shape != new.old_shape and Policy.FREE not in (old.policy, new.policy):
        block = tuple(map(max, old.old_shape or old.shape, new.old_shape or new.shape))
        old_shape = None if block == old.shape else block
        old, new = (dataclasses.replace(use, old_shape=old_shape) for use in (old, new))
    if not old.policy == new.policy == Policy.PROJECTED:
        return new if new.policy > old.policy else old
    products = {(u.input_axes, u.group_axes) for u in (old, new) if u.input_axes is not None}
    lookups = {use.lookup_axis for use in (old, new) if use.lookup_axis is not None}
    multiplied = old if old.input_axes is not None else new
    # Freezing rows and projecting inputs commute only if they act on different axes.
    if len(products) > 1 or len(lookups) > 1 or lookups.intersection(multiplied.input_axes or ()):
        return old.frozen(Role.MIXED_AXES)
    if products and lookups:
        return multiplied.in_role(Role.TIED, lookup_axis=lookups.pop())
    return old


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The policies of all parameters of a model, in the order in which it first uses them."""

    leaves: tuple[Leaf, ...]

    @property
    def by_path(self) -> dict[str, Leaf]:
        """All leaves, keyed by path."""
        return {leaf.path: leaf for leaf in self.leaves}

    @property
    def layers(self) -> dict[str, Leaf]:
        """The weights of dense and convolutional layers that are projected, keyed by path."""
        return {leaf.path: leaf for leaf in self.leaves if leaf.input_axes is not None}

    @property
    def tables(self) -> dict[str, Leaf]:
        """The embedding tables that are projected, keyed by path."""
        return {leaf.path: leaf for leaf in self.leaves if leaf.lookup_axis is not None}

    def tightened(self, uses: Iterable[Leaf]) -> "Layout":
        """Returns the layout with further uses added, such as a later task's. No policy loosens."""
        leaves = self.by_path
        for use in uses:
            leaves[use.path] = tighter(leaves.get(use.path, use), use)
        return Layout(tuple(leaves.values()))

    def check_widths(self) -> None:
        """Raises if a layer's covariance and its eigendecomposition do not fit on the device."""
        for path, leaf in self.layers.items():
            check_fits(
                f"The covariance of layer {path!r}, which has {leaf.width:,} inputs,",
                (1 + EIGH_MATRICES) * 4 * leaf.groups * leaf.width**2,
                on_device=True,
                advice="Give the layer fewer inputs, for example by pooling or smaller images.",
            )

    def per_layer(self, name: str, value: PerLayer[Any]) -> dict[str, Any]:
        """Expands the per-layer option `name` to a dictionary {layer path: value}."""
        paths = list(self.layers)
        if isinstance(value, Mapping):
            globs = {path: _closest_glob(name, path, value) for path in paths}
            unused = [glob for glob in value if not any(_matches(path, glob) for path in paths)]
            if unused or None in globs.values():
                raise InputError(
                    f"{name} names {sorted(value)}, but the layers are {some_of(paths)}. Each name "
                    'must match a layer, and each layer a name, which may be "*".'
                )
            return {path: value[glob] for path, glob in globs.items() if glob is not None}
        values = option_values(value)
        if len(values) not in (1, len(paths)):
            raise InputError(
                f"{name} has {len(values)} values, but the layers are {some_of(paths)}."
            )
        return dict(zip(paths, values * len(paths), strict=False))


def _matches(path: str, glob: str) -> bool:
    return path == glob or fnmatch.fnmatchcase(path, glob)


def _closest_glob(name: str, path: str, globs: Collection[str]) -> str | None:
    """Returns the path itself or else the longest glob that matches. JAX reorders dictionaries."""
    if path in globs:
        return path
    matches = sorted((glob for glob in globs if _matches(path, glob)), key=len, reverse=True)
    if len(matches) > 1 and len(matches[0]) == len(matches[1]):
        raise InputError(
            f"In {name}, both {matches[0]!r} and {matches[1]!r} match {path!r}. The longer glob "
            "counts, so make one of them longer."
        )
    return matches[0] if matches else None
