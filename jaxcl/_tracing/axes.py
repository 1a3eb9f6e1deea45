"""Tracks the axes of one array, such as a weight, through the operations of a jaxpr."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from jaxcl._tracing.program import Operation


class Part(NamedTuple):
    """A factor of an axis: `size` steps of length `stride` along `axis` of the tracked array.

    A part of unknown origin has the axis None. One that was sliced from a whole axis has the
    `window` of indices that it covered then. Only padding masks are followed through slices.
    """

    axis: int | None
    size: int
    stride: int = 1
    flipped: bool = False
    window: range | None = None


# An axis lists the parts that were flattened into it, major to minor. An axis of size 1 has none.
Axis: TypeAlias = tuple[Part, ...]
Axes: TypeAlias = tuple[Axis, ...]

# Primitives that move or select the operand's elements without changing them.
REARRANGING = frozenset({
    "transpose", "reshape", "squeeze", "broadcast_in_dim", "rev", "slice", "split", "unstack",
    "concatenate", "stack", "pad", "tile",
})  # fmt: skip
# Primitives that return the operand's value.
COPYING = frozenset({
    "convert_element_type", "copy", "copy_p", "name", "stop_gradient", "reduce_precision",
    "device_put", "sharding_constraint", "reshard", "mesh_cast", "optimization_barrier",
    "CheckpointName",
})  # fmt: skip
# Primitives that keep each element at its position.
_ELEMENTWISE = frozenset({
    "add", "add_any", "sub", "neg", "mul", "div", "rem", "max", "min", "abs", "sign", "clamp",
    "pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p",
    "logistic", "tanh", "sin", "cos", "erf", "erfc", "floor", "ceil", "round", "is_finite", "eq",
    "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n", "cumsum", "cumprod",
})  # fmt: skip
_REDUCING = frozenset({
    "reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax",
    "argmin",
})  # fmt: skip


def own_axes(shape: Sequence[int]) -> Axes:
    """Returns the axes of the tracked array itself."""
    return tuple((Part(axis, size),) if size != 1 else () for axis, size in enumerate(shape))


def unknown_axes(shape: Iterable[int]) -> Axes:
    """Returns the axes of an array that is unrelated to the tracked one."""
    return tuple((Part(None, size),) if size != 1 else () for size in shape)


def flatten(axes: Iterable[Axis]) -> Axis:
    """Returns the single axis that results from flattening `axes`."""
    return tuple(itertools.chain.from_iterable(axes))


def reshape(axes: Axes, shape: Sequence[int]) -> Axes:
    """Returns the axes after a reshape. Parts that `shape` splits unevenly become unknown.

    `shape` may be a prefix of the new shape.
    """
    if 0 in shape:
        return unknown_axes(shape)
    pending, result = collections.deque(flatten(axes)), []
    for size in shape:
        parts = []
        while size > 1:
            part = pending.popleft()
            if size % part.size == 0:
                parts.append(part)
                size //= part.size
            elif part.size % size == 0:
                rest = part.size // size
                parts.append(part._replace(size=size, stride=part.stride * rest))
                pending.appendleft(part._replace(size=rest))
                size = 1
            else:
                pending.appendleft(Part(None, part.size * pending.popleft().size))
        result.append(tuple(parts))
    return tuple(result)


def moved(operation: Operation, position: int, axes: Axes) -> list[Axes] | None:
    """Returns the axes of each result, given one operand's, or None for an unknown primitive."""
    options = operation.options
    if operation.name == "reshape":
        order = options["dimensions"] or range(len(axes))
        return [reshape(tuple(axes[axis] for axis in order), operation.result_type().shape)]
    if operation.name == "rev":
        for axis in options["dimensions"]:
            flipped = tuple(part._replace(flipped=not part.flipped) for part in axes[axis])
            axes = (*axes[:axis], flipped, *axes[axis + 1 :])
        return [axes]
    origins = _origins(operation, position)
    if origins is None:
        return None
    shape = operation.operand_type(position).shape

    def result_axes(result_shape: Sequence[int]) -> Axes:
        return tuple(
            axes[origin] if origin is not None and shape[origin] == size else unknown
            for origin, size, unknown in zip(
                origins, result_shape, unknown_axes(result_shape), strict=True
            )
        )

    return [result_axes(operation.result_type(i).shape) for i in range(len(operation.results))]


def _origins(operation: Operation, position: int) -> Sequence[int | None] | None:
    """Returns the operand axis that each result axis comes from. The caller compares sizes."""
    name, options = operation.name, operation.options
    if name in COPYING and len(operation.results) > 1:
        return None
    if name.startswith("reduce_window_"):
        return _pooling_origins(operation)
    if name not in {*REARRANGING, *COPYING, *_ELEMENTWISE, *_REDUCING, *_MIXING}:
        return None
    own: list[int | None] = list(range(operation.operand_type(position).ndim))
    rank = operation.result_type().ndim

    def without(dropped: Sequence[int]) -> list[int | None]:
        return [axis for axis in own if axis not in dropped]

    if not own:
        return [None] * rank
    if name in _MIXING:
        return _MIXING[name](operation, position)
    if name in _REDUCING:
        return without(options["axes"])
    match name:
        case "transpose":
            return options["permutation"]
        case "squeeze":
            return without(options["dimensions"])
        case "unstack":
            return without([options["axis"]])
        case "stack":
            return [*own[: options["axis"]], None, *own[options["axis"] :]]
        case "broadcast_in_dim":
            origins = dict(zip(options["broadcast_dimensions"], own, strict=True))
            return [origins.get(axis) for axis in range(rank)]
        case "pad":
            return [
                None if any(padding) else axis
                for axis, padding in zip(own, options["padding_config"], strict=True)
            ]
    return own


def _pooling_origins(operation: Operation) -> list[int | None]:
    """Keeps the axes along which the window covers one element at a time, such as the batch."""
    names = ("window_dimensions", "window_strides", "base_dilation", "padding")
    windows = zip(*(operation.options[name] for name in names), strict=True)
    return [axis if window == (1, 1, 1, (0, 0)) else None for axis, window in enumerate(windows)]


def _dot_origins(operation: Operation, position: int) -> list[int | None]:
    contracted, batched = operation.options["dimension_numbers"]
    origins: list[int | None] = list(batched[position])
    for side in (0, 1):
        for axis in range(operation.operand_type(side).ndim):
            if axis not in (*contracted[side], *batched[side]):
                origins.append(axis if side == position else None)
    return origins


def convolution_origins(operation: Operation, position: int = 0) -> list[int | None]:
    """Maps output axes to input axes, for the batch axis and spatial axes with the same grid."""
    options, result_shape = operation.options, operation.result_type().shape
    numbers, shape = options["dimension_numbers"], operation.operand_type(0).shape
    origins: list[int | None] = [None] * len(result_shape)
    if position == 0:
        origins[numbers.out_spec[0]] = numbers.lhs_spec[0]
        steps = zip(options["window_strides"], options["lhs_dilation"], strict=True)
        spatial = zip(numbers.lhs_spec[2:], numbers.out_spec[2:], steps, strict=True)
        for origin, axis, step in spatial:
            if math.prod(step) == 1 and shape[origin] == result_shape[axis]:
                origins[axis] = origin
    return origins


def _gather_origins(operation: Operation, position: int) -> list[int | None]:
    numbers = operation.options["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = (axis for axis in range(operation.operand_type(0).ndim) if axis not in dropped)
    indexed = itertools.count()
    origins: list[int | None] = []
    for axis in range(operation.result_type().ndim):
        side, origin = (0, next(sliced)) if axis in numbers.offset_dims else (1, next(indexed))
        origins.append(origin if side == position else None)
    return origins


# Operations whose result has axes from two operands.
_MIXING = {
    "dot_general": _dot_origins,
    "conv_general_dilated": convolution_origins,
    "gather": _gather_origins,
}
