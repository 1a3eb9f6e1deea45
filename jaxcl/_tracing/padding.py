"""Propagates a padding mask from a model's inputs to the input rows of its layers.

The mask's axes are tracked through the program. Where tracking fails, all rows count, so that a
mask never removes a row just because two shapes happen to match.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._tracing.axes import Axes, Axis, Part, flatten, moved, own_axes, unknown_axes
from jaxcl._tracing.program import Operand, Operation, Program
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError

MaskFn = Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class TokenMask:
    """A padding mask, with the positions of its axes throughout the program.

    Attributes:
        is_real: True for the tokens that count.
        operands: The axes of every operand of every operation, in terms of the mask's.
        loops: The axis that each loop scans, in the same terms.
    """

    is_real: Array
    operands: dict[Operation, Sequence[Axes]] = dataclasses.field(default_factory=dict)
    loops: dict[Operation, Axis] = dataclasses.field(default_factory=dict)

    def spread(
        self, operand: Operand, origins: Sequence[int | None], shape: Sequence[int]
    ) -> Array | None:
        """Broadcasts the mask to (*operand.loop_shape, *shape), or returns None if it is lost.

        `origins` gives, for each axis of `shape`, the operand's axis that it comes from.
        """
        *calls, operation = operand.route
        known = self.operands[operation][operand.position]
        axes = [self.loops[call] for call in calls if call.loop]
        for origin, unknown in zip(origins, unknown_axes(shape), strict=True):
            axes.append(unknown if origin is None else known[origin])
        parts, is_real = flatten(axes), self.is_real
        for part in parts:
            if part.window and part.size == len(part.window):
                is_real = jnp.take(is_real, np.array(part.window), axis=part.axis)
        wanted = flatten(own_axes(is_real.shape))
        unflipped = [part._replace(flipped=False, window=None) for part in parts]
        if any(unflipped.count(part) != 1 for part in wanted):
            return None
        places = [unflipped.index(part) for part in wanted]
        order = sorted(range(len(places)), key=places.__getitem__)
        mask = is_real.squeeze().transpose(order)
        mask = jax.lax.broadcast_in_dim(mask, [part.size for part in parts], sorted(places))
        mask = jnp.flip(mask, [place for place in places if parts[place].flipped])
        return mask.reshape(*operand.loop_shape, *shape)


def follow_masks(
    program: Program, params: PyTree, inputs: PyTree, masks: PyTree
) -> list[TokenMask]:
    """Tracks the axes of each mask through a program, from the inputs that the mask covers.

    Args:
        program: A function of `params` and `inputs`.
        params: The parameters.
        inputs: A batch.
        masks: A prefix tree of `inputs` whose leaves are masks or None. A mask covers the array
            below it whose shape starts with its own; a mask of examples covers all such arrays.
    """
    if isinstance(masks, dict) and isinstance(inputs, dict):
        masks, given = copy.copy(inputs), masks
        masks.update(dict.fromkeys(inputs) | given)
    read = {slot for operation in program.operations for slot in operation.operands}
    covering: list[tuple[Any, PyTree]] = []
    try:
        jax.tree.map(
            lambda *pair: covering.append(pair), masks, inputs, is_leaf=lambda m: m is None
        )
    except ValueError as error:
        raise InputError(
            f"input_mask must give one array, or a tree like the inputs: {error}"
        ) from None
    shapes = [jnp.shape(array) for array in jax.tree.leaves((params, inputs))]
    followed, end = [], len(jax.tree.leaves(params))
    for mask, subtree in covering:
        start, end = end, end + len(jax.tree.leaves(subtree))
        if mask is None:
            continue
        mask = jnp.asarray(mask)
        if mask.dtype != bool:
            raise TypeError(
                f"input_mask must give booleans, True for real tokens; got {mask.dtype}."
            )
        covered = [i for i in range(start, end) if shapes[i][: mask.ndim] == mask.shape]
        if not covered:
            raise InputError(
                f"input_mask gave the shape {mask.shape}, which is not a prefix of any input's "
                f"shape: {shapes[start:end]}."
            )
        if len(read.intersection(covered)) > 1 and mask.ndim > 1:
            raise InputError(
                f"input_mask gave the shape {mask.shape}, which matches {len(covered)} of the "
                "inputs, perhaps by chance. Return a tree like them, with a mask or None for each. "
                'A dictionary needs only the masked fields, as in {"input_ids": mask}.'
            )
        arguments = [unknown_axes(shape) for shape in shapes]
        for index in covered:
            arguments[index] = own_axes(mask.shape) + arguments[index][mask.ndim :]
        followed.append(TokenMask(mask))
        _follow(program, arguments, followed[-1])
    return followed


def _agree(shape: Sequence[int], candidates: Sequence[Axes | None]) -> Axes:
    """Returns for each axis the value on which all informed candidates agree, or else unknown."""
    axes = []
    for index, unknown in enumerate(unknown_axes(shape)):
        said = {candidate[index] for candidate in candidates if candidate is not None}
        known = {axis for axis in said if any(part.axis is not None for part in axis)}
        axes.append(known.pop() if len(known) == 1 else unknown)
    return tuple(axes)


def _follow(program: Program, arguments: Sequence[Axes], mask: TokenMask) -> list[Axes | None]:
    """Records the axes of all operands in `mask`, and returns the outputs' (None if constant)."""
    slots = dict(enumerate(arguments))
    for operation in program.operations:
        operands = mask.operands[operation] = [
            slots[slot] if slot in slots else unknown_axes(_shape(operation.operand_type(position)))
            for position, slot in enumerate(operation.operands)
        ]
        candidates: list[Sequence[Axes | None]]
        if operation.loop:
            candidates = [_follow_loop(operation, operands, mask)]
        elif operation.body:
            candidates = [_follow(operation.body, operands, mask)]
        elif operation.name == "slice":
            candidates = [[_sliced(operation, operands[0], mask.is_real.shape)]]
        else:
            moves = (moved(operation, position, axes) for position, axes in enumerate(operands))
            candidates = [results for results in moves if results is not None]
        for index, slot in enumerate(operation.results):
            shape = _shape(operation.result_type(index))
            slots[slot] = _agree(shape, [results[index] for results in candidates])
    return [slots.get(slot) for slot in program.outputs]


def _sliced(operation: Operation, axes: Axes, whole: Sequence[int]) -> Axes:
    """Returns the axes after a slice, which narrows the window on a whole axis of the mask."""
    starts, ends = operation.options["start_indices"], operation.options["limit_indices"]
    steps = operation.options["strides"] or [1] * len(axes)
    results = (moved(operation, 0, axes) or [axes])[0]
    narrowed = list(results)
    for index, (parts, *cut) in enumerate(zip(axes, starts, ends, steps, strict=True)):
        match parts:
            case (Part(int(axis), size, 1, False, window),) if results[index] != parts:
                window = window or range(whole[axis])
                if len(window) == size and len(kept := window[slice(*cut)]) > 1:
                    narrowed[index] = (Part(axis, len(kept), window=kept),)
    return tuple(narrowed)


def _follow_loop(scan: Operation, operands: Sequence[Axes], mask: TokenMask) -> list[Axes | None]:
    loop = scan.loop
    assert loop is not None
    constants, starts, stacks = loop.split(operands)
    (mask.loops[scan],) = _agree([loop.length], [axes[:1] for axes in stacks])
    shapes = [_shape(scan.result_type(index)) for index in range(loop.carries)]

    def step(carries: Sequence[Axes]) -> list[Axes | None]:
        return _follow(loop.body, [*constants, *carries, *(axes[1:] for axes in stacks)], mask)

    # A carry that starts as zeros reveals its batch axis only after one step. Iterate from that
    # guess to a fixed point, marking as unknown every axis that a step changes.
    guess = [
        _agree(shape, pair) for shape, *pair in zip(shapes, starts, step(starts), strict=False)
    ]
    carries: list[Axes] | None = None
    while carries != guess:
        carries, outputs = guess, step(guess)
        guess = [
            _unchanged(shape, before, after)
            for shape, before, after in zip(shapes, carries, outputs, strict=False)
        ]
    stacked = [
        None if axes is None else (mask.loops[scan], *axes) for axes in outputs[loop.carries :]
    ]
    return [*guess, *stacked]


def _unchanged(shape: Sequence[int], before: Axes, after: Axes | None) -> Axes:
    unknown = unknown_axes(shape)
    axes = zip(before, after or unknown, unknown, strict=True)
    return tuple(old if old == new else lost for old, new, lost in axes)


def _shape(value_type: object) -> tuple[int, ...]:
    return getattr(value_type, "shape", ())  # An effect's token has no shape.
