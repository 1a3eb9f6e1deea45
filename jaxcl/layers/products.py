"""Dense and convolutional operations, read as rows (n, width) times a matrix (width, outputs)."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.layers.program import Operation
from jaxcl.subspaces.linalg import PRECISION


@dataclasses.dataclass(frozen=True)
class Product:
    """An operation that is linear in one weight operand.

    Attributes:
        input_axes: The leaf's axes that meet the input, in the order of the rows' features.
        row_count: n.
        to_rows: Turns the other operand into rows (n, width).
        from_rows: Turns output rows (n, outputs) into the operation's result.
    """

    input_axes: tuple[int, ...]
    row_count: int
    to_rows: Callable[[Array], Array]
    from_rows: Callable[[Array], Array]


def read_product(operation: Operation, position: int, axes: Sequence[int]) -> Product | None:
    """Reads an operation as a product, or returns None if it is not one that is understood.

    Args:
        operation: The operation.
        position: Which of its operands is the weight.
        axes: For each axis of that operand, the axis of the parameter leaf that it is.
    """
    if not jnp.issubdtype(operation.operand_type(position).dtype, jnp.floating):
        return None
    if operation.name not in ("dot_general", "conv_general_dilated"):
        return None
    if jnp.issubdtype(operation.operand_type(1 - position).dtype, jnp.complexfloating):
        return None
    if operation.name == "dot_general":
        return _dense(operation, position, axes)
    return _convolution(operation, axes) if position == 1 else None


def _unflatten(operation: Operation, order: Sequence[int]) -> Callable[[Array], Array]:
    """Undoes flattening the result, with its axes in `order`, to a matrix."""
    result = operation.result_type

    def from_rows(rows: Array) -> Array:
        unflattened = rows.reshape([result.shape[axis] for axis in order])
        return jnp.transpose(unflattened, np.argsort(order).tolist()).astype(result.dtype)

    return from_rows


def _dense(operation: Operation, position: int, axes: Sequence[int]) -> Product | None:
    contracted, (batched, _) = operation.options["dimension_numbers"]
    if batched or not contracted[position]:
        return None
    shape = operation.operand_type(1 - position).shape
    # Sorting by the leaf's axes gives all uses of a weight one feature order.
    pairs = sorted(
        zip((axes[a] for a in contracted[position]), contracted[1 - position], strict=True)
    )
    input_axes, feature_axes = zip(*pairs, strict=True)
    row_axes = tuple(axis for axis in range(len(shape)) if axis not in feature_axes)
    output_axes = [axis for axis in axes if axis not in input_axes]
    row_count = math.prod(shape[axis] for axis in row_axes)
    width = math.prod(shape[axis] for axis in feature_axes)

    # The result has the first operand's remaining axes, and then the second's.
    first_row, first_output = (0, len(row_axes)) if position == 1 else (len(output_axes), 0)
    order = [first_row + i for i in range(len(row_axes))]
    order += [first_output + int(i) for i in np.argsort(output_axes)]

    def to_rows(inputs: Array) -> Array:
        return jnp.transpose(inputs, row_axes + feature_axes).reshape(row_count, width)

    return Product(input_axes, row_count, to_rows, _unflatten(operation, order))


def _convolution(operation: Operation, axes: Sequence[int]) -> Product | None:
    options = operation.options
    if options["feature_group_count"] != 1 or options["batch_group_count"] != 1:
        return None
    numbers = options["dimension_numbers"]
    _, *kernel_axes = numbers.rhs_spec  # Patches list channels first and positions second.
    batch_axis, channel_axis, *spatial_axes = numbers.out_spec
    order = (batch_axis, *spatial_axes, channel_axis)
    kernel_shape = [operation.operand_type(1).shape[axis] for axis in kernel_axes]
    row_count = math.prod(operation.result_type.shape[axis] for axis in order[:-1])

    def to_rows(inputs: Array) -> Array:
        patches = jax.lax.conv_general_dilated_patches(
            inputs.astype(jnp.float32),
            kernel_shape[1:],
            options["window_strides"],
            options["padding"],
            lhs_dilation=options["lhs_dilation"],
            rhs_dilation=options["rhs_dilation"],
            dimension_numbers=numbers,
            precision=PRECISION,
        )
        return jnp.transpose(patches, order).reshape(row_count, math.prod(kernel_shape))

    input_axes = tuple(axes[axis] for axis in kernel_axes)
    return Product(input_axes, row_count, to_rows, _unflatten(operation, order))
