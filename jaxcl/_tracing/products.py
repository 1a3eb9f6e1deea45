"""Describes dense layers and convolutions as `rows @ matrix`, and recognises embedding lookups."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._tracing.axes import convolution_origins
from jaxcl._tracing.program import Operation

PRODUCTS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass(frozen=True)
class Product:
    """A `dot_general` or convolution, described as input rows times a weight matrix.

    Attributes:
        feature_axes: The weight's contracted axes, in the order of the rows' features.
        output_axes: The weight's other axes.
        groups: (axis, count) for each output axis that splits into blocks with separate inputs.
        shape: The block counts of `groups`, followed by the batch shape of the rows.
        origins: For each axis of `shape`, the input axis that it comes from, or None.
        to_rows: Turns the input into rows (*shape, width).
        result_axes: Without groups, the result's axis for each of `shape` and `output_axes`.
        example_axis: If rows are much larger than the input, the axis of `shape` to chunk.
        geometry: A key that is equal for products that build the same rows from one input.
    """

    feature_axes: tuple[int, ...]
    output_axes: tuple[int, ...]
    groups: tuple[tuple[int, int], ...]
    shape: tuple[int, ...]
    origins: tuple[int | None, ...]
    to_rows: Callable[[Array], Array]
    result_axes: tuple[int, ...]
    example_axis: int | None
    geometry: Hashable


def read_product(operation: Operation, position: int) -> Product | None:
    """Describes an operation with a weight at `position` as a product, or returns None."""
    if operation.name not in PRODUCTS:
        return None
    if not jnp.issubdtype(operation.operand_type(position).dtype, jnp.floating):
        return None
    if jnp.issubdtype(operation.operand_type(1 - position).dtype, jnp.complexfloating):
        return None
    if operation.name == "dot_general":
        return _dense(operation, position)
    is_kernel = position == 1 and operation.options["batch_group_count"] == 1
    return _convolution(operation) if is_kernel else None


def _dense(operation: Operation, position: int) -> Product:
    contracted, batched = operation.options["dimension_numbers"]
    shapes = [operation.operand_type(side).shape for side in (0, 1)]
    others = [
        tuple(axis for axis in range(len(shape)) if axis not in (*contracted[side], *batched[side]))
        for side, shape in enumerate(shapes)
    ]
    side = 1 - position
    origins, features = (*batched[side], *others[side]), tuple(contracted[side])
    shape = tuple(shapes[side][axis] for axis in origins)
    # The result has the first operand's other axes, and then the second's.
    first, second = range(len(others[0])), range(len(others[0]), len(others[0] + others[1]))
    return Product(
        feature_axes=tuple(contracted[position]),
        output_axes=others[position],
        groups=tuple((axis, shapes[position][axis]) for axis in batched[position]),
        shape=shape,
        origins=origins,
        to_rows=lambda inputs: jax.lax.collapse(
            jnp.transpose(inputs, origins + features), len(origins)
        ),
        result_axes=(*first, *second) if position == 1 else (*second, *first),
        example_axis=None,
        geometry=(origins, features),
    )


class _Window(NamedTuple):
    """The geometry of a convolution's kernel along one spatial axis."""

    size: int
    dilation: int
    stride: int
    positions: int
    padding: tuple[int, int, int]


def _patches(
    inputs: Array, *, order: tuple[int, ...], windows: tuple[_Window, ...], groups: int
) -> Array:
    """Extracts patches (groups, batch, *positions, features); features are (*window, channels).

    Slicing is exact on every device, and on a CPU much faster than an identity convolution.
    """
    inputs = jnp.transpose(inputs, order)
    padding = [(0, 0, 0), *(window.padding for window in windows), (0, 0, 0)]
    patches = jax.lax.pad(inputs, jnp.zeros((), inputs.dtype), padding)
    for axis, window in enumerate(windows, start=1):
        length = (window.positions - 1) * window.stride + 1
        starts = range(0, window.size * window.dilation, window.dilation)
        shifts = [jax.lax.slice_in_dim(patches, i, i + length, window.stride, axis) for i in starts]
        patches = jnp.stack(shifts, axis=-2)
    grouped = jnp.moveaxis(patches.reshape(*patches.shape[:-1], groups, -1), -2, 0)
    return grouped.reshape(*grouped.shape[: 2 + len(windows)], -1)


def _convolution(operation: Operation) -> Product:
    options, result_shape = operation.options, operation.result_type().shape
    numbers, groups = options["dimension_numbers"], options["feature_group_count"]
    output_axis, channel_axis, *window_axes = numbers.rhs_spec
    windows = tuple(
        _Window(
            size=operation.operand_type(1).shape[axis],
            dilation=options["rhs_dilation"][i],
            stride=options["window_strides"][i],
            positions=result_shape[numbers.out_spec[2 + i]],
            padding=(*options["padding"][i], options["lhs_dilation"][i] - 1),
        )
        for i, axis in enumerate(window_axes)
    )
    order = (numbers.lhs_spec[0], *numbers.lhs_spec[2:], numbers.lhs_spec[1])
    row_axes, origins = (numbers.out_spec[0], *numbers.out_spec[2:]), convolution_origins(operation)
    return Product(
        feature_axes=(*window_axes, channel_axis),
        output_axes=(output_axis,),
        groups=((output_axis, groups),),
        shape=(groups, *(result_shape[axis] for axis in row_axes)),
        origins=(None, *(origins[axis] for axis in row_axes)),
        to_rows=functools.partial(_patches, order=order, windows=windows, groups=groups),
        result_axes=(*row_axes, numbers.out_spec[1]),
        example_axis=1,
        geometry=(order, windows, groups),
    )


class Index(NamedTuple):
    """The indices with which an operation selects single entries of its first operand.

    Attributes:
        axis: The indexed axis of the first operand.
        position: Which operand holds the indices.
        column: Their position on that operand's last axis, or None for a scalar index.
    """

    axis: int
    position: int
    column: int | None


def read_indices(operation: Operation) -> list[Index]:
    """Returns an `Index` for each axis along which an operation looks up its first operand."""
    if operation.name == "gather":
        axes = operation.options["dimension_numbers"].start_index_map
        indices = [Index(axis, 1, column) for column, axis in enumerate(axes)]
    elif operation.name == "dynamic_slice":
        indices = [Index(axis, 1 + axis, None) for axis in range(operation.operand_type(0).ndim)]
    else:
        return []
    return [index for index in indices if operation.options["slice_sizes"][index.axis] == 1]


def is_channels_last(convolution: Operation) -> bool:
    """Returns whether a convolution has NHWC inputs and an HWIO kernel, in any dimension."""
    rank = convolution.result_type().ndim
    images, kernel = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    return tuple(convolution.options["dimension_numbers"]) == (images, kernel, images)
