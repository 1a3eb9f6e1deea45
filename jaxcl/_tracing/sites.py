"""Describes each place where a model uses a projected weight, and extracts its input rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._tracing.axes import Axes, Axis, Part, flatten, reshape
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.products import Index, Product
from jaxcl._tracing.program import RAGGED_DOT, Operand, Operation
from jaxcl._tracing.roles import Role

State = TypeVar("State")

# A convolution's patches are extracted in chunks of about this many elements.
_MAX_PATCH_NUMBERS = 2**23


class View(NamedTuple):
    """Describes an intermediate value that is linear in a parameter, such as its transpose.

    Attributes:
        leaf: The parameter.
        axes: The value's axes, in terms of the parameter's. Along a known part, each element
            is the same function of the corresponding element of the parameter.
        loops: The axis that each enclosing loop scans, in the same terms, outermost first.
        picks: (axis, index) for each of the parameter's axes of which one entry was taken.
        is_plain: Whether the value is the parameter itself, at most transposed and cast.
    """

    leaf: Leaf
    axes: Axes
    loops: Axes = ()
    picks: tuple[tuple[int, int], ...] = ()
    is_plain: bool = True

    def whole_axis(self, axis: Axis) -> int | None:
        """Returns the parameter axis that `axis` equals, or None if it is not one whole axis."""
        if len(axis) != 1 or (own := axis[0].axis) is None:
            return None
        return own if axis[0] == Part(own, self.leaf.shape[own]) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One place where a weight multiplies activations. A shared layer has several sites.

    Attributes:
        leaf: The weight, with the policy that this use alone would give it.
        view: How the operation's weight operand depends on it.
        product: The operation, described as a matrix product.
        operand: The location of the activations in the program.
        grouped: The axes of `shape` that index the leaf's groups.
        groups: The leaf's group for each index into those axes, flattened.
        reads_examples: Whether row i is just the model's input example i, flattened.
    """

    leaf: Leaf
    view: View
    product: Product
    operand: Operand
    grouped: tuple[int, ...]
    groups: tuple[int, ...]
    reads_examples: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch shape of the rows: the enclosing loops' lengths, then `product.shape`."""
        return self.operand.loop_shape + self.product.shape

    @property
    def row_count(self) -> int:
        """The number of rows for each of `groups`."""
        return math.prod(self.shape) // len(self.groups)

    @property
    def is_plain(self) -> bool:
        """Whether the operation is `rows @ leaf.to_matrix(weight)`, outside any loop or call."""
        is_ungrouped = all(count == 1 for _, count in self.product.groups)
        return self.view.is_plain and is_ungrouped and len(self.operand.route) == 1

    @property
    def _features(self) -> Axis:
        return flatten(self.view.axes[axis] for axis in self.product.feature_axes)

    @property
    def output_parts(self) -> Axis:
        """The parts of the weight that make up the result's features."""
        return flatten(self.view.axes[axis] for axis in self.product.output_axes)

    @property
    def reads_trailing_axes(self) -> bool:
        """Whether the rows are simply the operand reshaped to (-1, width)."""
        operation, parts = self.operand.route[-1], self._features
        if operation.name != "dot_general" or self.product.groups or any(p.flipped for p in parts):
            return False
        rank = operation.operand_type(self.operand.position).ndim
        contracted = operation.options["dimension_numbers"][0][self.operand.position]
        is_trailing = tuple(contracted) == tuple(range(rank - len(contracted), rank))
        return is_trailing and _own_order(parts) == list(range(len(parts)))

    @property
    def signature(self) -> tuple[Hashable, ...]:
        """A key that is equal for sites with the same input rows."""
        *calls, operation = self.operand.route
        features = tuple((part.size, part.flipped) for part in self._features)
        return (
            (*calls, operation.operands[self.operand.position]),
            (self.product.geometry, features, *_own_order(self._features)),
            (self.grouped, self.groups, self.leaf.stack),
        )

    def _by_group(self, array: Array) -> Array:
        """Rearranges an array from (*shape, ...) to (len(groups), row_count, ...)."""
        moved = jnp.moveaxis(array, self.grouped, range(len(self.grouped)))
        return moved.reshape(len(self.groups), -1, *array.shape[len(self.shape) :])

    def rows(self, activations: Array) -> Array:
        """Converts the recorded activations to float32 rows (len(groups), row_count, width)."""
        to_rows = self.product.to_rows
        for _ in self.operand.loop_shape:
            to_rows = jax.vmap(to_rows)
        rows = self._by_group(to_rows(activations))
        return _in_own_order(rows, self._features).astype(jnp.float32)

    def output_rows(self, result: Array) -> Array:
        """Converts an array like the result to rows (len(groups), row_count, outputs)."""
        loops = len(self.operand.loop_shape)
        rows = result.transpose(*range(loops), *(loops + axis for axis in self.product.result_axes))
        return _in_own_order(self._by_group(rows.reshape(*self.shape, -1)), self.output_parts)

    def add_to_groups(self, add: Callable[..., State], state: State, *arrays: Array) -> State:
        """Applies `add(state, *arrays)` to each of `groups`, which is the arrays' first axis.

        Each array of `state` starts with the leaf's `stack` shape.
        """
        if not self.leaf.stack:
            return add(state, *(array[0] for array in arrays))
        groups = np.array(self.groups)
        new = jax.vmap(add)(jax.tree.map(lambda whole: whole[groups], state), *arrays)
        return jax.tree.map(lambda whole, part: whole.at[groups].set(part), state, new)

    def fold(
        self,
        add: Callable[[State, Array, Array], State],
        state: State,
        activations: Array,
        is_real: Array,
    ) -> State:
        """Folds `add(state, rows, is_real)` over all input rows, in chunks of bounded size.

        Args:
            add: Takes rows (len(groups), n, width) and a mask (len(groups), n) of the real ones.
                Masked rows are zero.
            state: The initial state.
            activations: The recorded operand.
            is_real: A mask of shape `shape`, which is False for padding.
        """

        def add_rows(state: State, activations: Array, is_real: Array) -> State:
            rows, is_real = self.rows(activations), self._by_group(is_real)
            if any(call.name == RAGGED_DOT for call in self.operand.route):
                is_real &= jnp.any(rows != 0, axis=-1)  # The other rows went to other experts.
            return add(state, jnp.where(is_real[..., None], rows, 0), is_real)

        chunks = math.ceil(math.prod(self.shape) * self.leaf.width / _MAX_PATCH_NUMBERS)
        if self.product.example_axis is None or chunks == 1:
            return add_rows(state, activations, is_real)
        loops = len(self.operand.loop_shape)
        axis, origin = self.product.example_axis, self.product.origins[self.product.example_axis]
        assert origin is not None
        examples = self.product.shape[axis]
        size = math.ceil(examples / chunks)

        def add_chunk(index: Array, state: State) -> State:
            # The last chunk is shifted back to fit, so the examples that it repeats are masked.
            start = jnp.minimum(index * size, examples - size)
            take = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size
            )
            is_new = jax.lax.broadcasted_iota(jnp.int32, self.shape, loops + axis) >= index * size
            return add_rows(
                state,
                take(activations, axis=loops + origin),
                take(is_real & is_new, axis=loops + axis),
            )

        return jax.lax.fori_loop(0, math.ceil(examples / size), add_chunk, state)

    def mean_rows(self, activations: Array) -> Array:
        """Returns the input rows of the activations' mean over their first batch axis."""
        axes = self.product.origins[len(self.product.groups) :][:1]
        loops = len(self.operand.loop_shape)
        mean = jnp.mean(
            activations, [loops + a for a in axes if a is not None], "float32", keepdims=True
        )
        return self.rows(mean)

    def result(self, outputs: Array) -> Array:
        """Rearranges a plain site's output rows (row_count, outputs) into the layer's result."""
        rows = len(self.product.result_axes) - len(self.product.output_axes)
        own_axes = [self.view.whole_axis(self.view.axes[a]) or 0 for a in self.product.output_axes]
        order = [*range(rows), *(rows + np.argsort(own_axes, kind="stable"))]
        axes = [self.product.result_axes[index] for index in order]
        result = self.operand.route[-1].result_type()
        unflattened = outputs.reshape([result.shape[axis] for axis in axes])
        return jnp.transpose(unflattened, np.argsort(axes).tolist()).astype(result.dtype)


def _own_order(parts: Axis) -> list[int]:
    """Returns the permutation that sorts parts as they lie in the parameter."""
    return sorted(range(len(parts)), key=lambda i: (parts[i].axis, -parts[i].stride))


def _in_own_order(rows: Array, parts: Axis) -> Array:
    """Reorders the features of rows (groups, n, features) from `parts` to the parameter's order."""
    features = rows.reshape(*rows.shape[:2], *(part.size for part in parts))
    features = jnp.flip(features, [2 + i for i, part in enumerate(parts) if part.flipped])
    return jnp.transpose(features, [0, 1, *(2 + i for i in _own_order(parts))]).reshape(rows.shape)


def make_site(view: View, product: Product, operand: Operand) -> Site | None:
    """Returns the site of a product, or None unless it contracts whole axes of the parameter."""
    shape = view.leaf.shape
    features = flatten(view.axes[axis] for axis in product.feature_axes)
    input_axes = sorted({part.axis for part in features if part.axis is not None})
    if 0 in shape or any(part.axis is None for part in features):
        return None
    if math.prod(part.size for part in features) != math.prod(shape[axis] for axis in input_axes):
        return None

    # Blocks that are not blocks of the leaf pool their rows, which protects more than is needed.
    blocks = [*view.loops, *(reshape((view.axes[a],), [count])[0] for a, count in product.groups)]
    grouped = tuple(
        index
        for index, parts in enumerate(blocks)
        if parts and all(_is_leading(part, shape) for part in parts)
    )
    indices = [(p.axis, p.size) for i in grouped for p in blocks[i] if p.axis is not None]
    counts = dict(sorted([*indices, *((axis, shape[axis]) for axis, _ in view.picks)]))
    numbers = np.arange(math.prod(counts.values())).reshape(tuple(counts.values()))
    order = [list(counts).index(axis) for axis, _ in (*view.picks, *indices)]
    groups = numbers.transpose(order)[tuple(index for _, index in view.picks)]

    axes = tuple(input_axes), tuple(counts.items())
    primitive = operand.route[-1].name
    leaf = Leaf(view.leaf.path, shape, Policy.PROJECTED, Role.WEIGHT, *axes, primitive=primitive)
    return Site(leaf, view, product, operand, grouped, tuple(np.ravel(groups).tolist()))


def _is_leading(part: Part, shape: tuple[int, ...]) -> bool:
    """Returns whether a part indexes equal consecutive blocks of one axis of the parameter."""
    return (
        part.axis is not None and not part.flipped and part.size * part.stride == shape[part.axis]
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup:
    """One place where rows of an embedding table are selected by index.

    Attributes:
        leaf: The table, with the policy that this use alone would give it.
        operand: The location of the indices in the program.
        column: Their position on that operand's last axis, or None for a scalar index.
    """

    leaf: Leaf
    operand: Operand
    column: int | None

    def counts(self, indices: Array, is_real: Array) -> Array:
        """Counts how often each row is read, in float32. Masked indices do not count."""
        if self.column is not None:
            indices, is_real = indices[..., self.column], is_real[..., self.column]
        rows = self.leaf.table_rows
        # An index out of range reads the nearest row or none.
        indices = jnp.clip(indices.astype(jnp.int32), 0, rows - 1)
        return jnp.zeros(rows, jnp.float32).at[indices].add(is_real)


def make_lookup(view: View, index: Index, route: tuple[Operation, ...]) -> Lookup | None:
    """Returns the lookup along one axis, or None unless that is a whole axis of the parameter."""
    if (axis := view.whole_axis(view.axes[index.axis])) is None:
        return None
    leaf = Leaf(view.leaf.path, view.leaf.shape, Policy.PROJECTED, Role.TABLE, lookup_axis=axis)
    return Lookup(leaf, Operand(route, index.position), index.column)
