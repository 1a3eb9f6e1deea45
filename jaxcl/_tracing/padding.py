"""Carries a mask of real tokens from a model's inputs to the rows of its layers.

The mask's axes are followed through the program. Where they are lost, all rows count, so that a
mask never removes a row by a chance likeness of shapes.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._tracing.axes import Axes, Axis, flatten, moved, own_axes, unknown_axes
from jaxcl._tracing.program import Operand, Operation, Program
from jaxcl._utils.pytrees import PyTree

MaskFn = Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class TokenMask:
    """One mask, and where its axes are in the program.

    Attributes:
        is_real: True for the tokens that count.
        operands: The axes of every operand of every operation, in terms of the mask's.
        loops: The same for the axis along which each loop runs.
    """

    is_real: Array
    operands: Mapping[Operation, Sequence[Axes]]
    loops: Mapping[Operation, Axis]

    def spread(
        self, operand: Operand, origins: Sequence[int | None], shape: Sequence[int]
    ) -> Array | None:
        """The mask over the loops around `operand` and over `shape`, or None if it is lost there.

        `origins` gives, for each axis of `shape`, the operand's axis that it runs along.
        """
        *calls, operation = operand.route
        known = self.operands[operation][operand.position]
        axes = [self.loops[call] for call in calls if call.loop]
        for origin, unknown in zip(origins, unknown_axes(shape), strict=True):
            axes.append(unknown if origin is None else known[origin])
        parts, wanted = flatten(axes), flatten(own_axes(self.is_real.shape))
        upright = [part._replace(flipped=False) for part in parts]
        if any(upright.count(part) != 1 for part in wanted):
            return None
        places = [upright.index(part) for part in wanted]
        order = sorted(range(len(places)), key=places.__getitem__)
        mask = self.is_real.squeeze().transpose(order)
        mask = jax.lax.broadcast_in_dim(mask, [part.size for part in parts], sorted(places))
        mask = jnp.flip(mask, [place for place in places if parts[place].flipped])
        return mask.reshape(*operand.loop_shape, *shape)


def follow_masks(
    program: Program, params: PyTree, inputs: PyTree, masks: PyTree
) -> list[TokenMask]:
    """Follows each mask from the inputs that it covers.

    Args:
        program: A function of `params` and `inputs`.
        params: The parameters.
        inputs: A batch.
        masks: A prefix tree of `inputs` whose leaves are masks or None. A mask covers the array
            below it whose shape starts with its own; a mask of examples covers all such arrays.
    """
    covering: list[tuple[Any, PyTree]] = []
    try:
        jax.tree.map(
            lambda *pair: covering.append(pair), masks, inputs, is_leaf=lambda m: m is None
        )
    except ValueError as error:
        raise ValueError(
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
            raise ValueError(
                f"input_mask gave the shape {mask.shape}, which starts none of {shapes[start:end]}."
            )
        if len(covered) > 1 and mask.ndim > 1:
            raise ValueError(
                f"input_mask gave the shape {mask.shape}, which starts {len(covered)} of the "
                "inputs, perhaps by chance. Return a tree like them, with a mask or None for each."
            )
        arguments = [unknown_axes(shape) for shape in shapes]
        for index in covered:
            arguments[index] = own_axes(mask.shape) + arguments[index][mask.ndim :]
        operands: dict[Operation, Sequence[Axes]] = {}
        loops: dict[Operation, Axis] = {}
        _follow(program, arguments, operands, loops)
        followed.append(TokenMask(mask, operands, loops))
    return followed


def _agree(shape: Sequence[int], candidates: Sequence[Axes | None]) -> Axes:
    """For each axis, what the candidates that know anything of it all say."""
    axes = []
    for index, unknown in enumerate(unknown_axes(shape)):
        said = {candidate[index] for candidate in candidates if candidate is not None}
        known = {axis for axis in said if any(part.axis is not None for part in axis)}
        axes.append(known.pop() if len(known) == 1 else unknown)
    return tuple(axes)


def _follow(
    program: Program,
    arguments: Sequence[Axes],
    operand_axes: dict[Operation, Sequence[Axes]],
    loop_axes: dict[Operation, Axis],
) -> list[Axes | None]:
    """Fills the two dictionaries, and returns the axes of the outputs. A constant has None."""
    slots = dict(enumerate(arguments))
    for operation in program.operations:
        operands = operand_axes[operation] = [
            slots[slot] if slot in slots else unknown_axes(_shape(operation.operand_type(position)))
            for position, slot in enumerate(operation.operands)
        ]
        candidates: list[Sequence[Axes | None]]
        if operation.loop:
            candidates = [_follow_loop(operation, operands, operand_axes, loop_axes)]
        elif operation.body:
            candidates = [_follow(operation.body, operands, operand_axes, loop_axes)]
        else:
            moves = (moved(operation, position, axes) for position, axes in enumerate(operands))
            candidates = [results for results in moves if results is not None]
        for index, slot in enumerate(operation.results):
            shape = _shape(operation.result_type(index))
            slots[slot] = _agree(shape, [results[index] for results in candidates])
    return [slots.get(slot) for slot in program.outputs]


def _follow_loop(
    scan: Operation,
    operands: Sequence[Axes],
    operand_axes: dict[Operation, Sequence[Axes]],
    loop_axes: dict[Operation, Axis],
) -> list[Axes | None]:
    body, loop = scan.body, scan.loop
    assert body is not None
    assert loop is not None
    first_stack = loop.constants + loop.carries
    starts, stacks = operands[loop.constants : first_stack], operands[first_stack:]
    (loop_axes[scan],) = _agree([loop.length], [axes[:1] for axes in stacks])
    shapes = [_shape(scan.result_type(index)) for index in range(loop.carries)]

    def step(carries: Sequence[Axes]) -> list[Axes | None]:
        arguments = [*operands[: loop.constants], *carries, *(axes[1:] for axes in stacks)]
        return _follow(body, arguments, operand_axes, loop_axes)

    # A state that starts as zeros shows its batch axis only after one step. From that guess, every
    # axis that a step does not return as it came is forgotten, until none is left.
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
        None if axes is None else (loop_axes[scan], *axes) for axes in outputs[loop.carries :]
    ]
    return [*guess, *stacked]


def _unchanged(shape: Sequence[int], before: Axes, after: Axes | None) -> Axes:
    unknown = unknown_axes(shape)
    axes = zip(before, after or unknown, unknown, strict=True)
    return tuple(old if old == new else lost for old, new, lost in axes)


def _shape(value_type: object) -> tuple[int, ...]:
    return getattr(value_type, "shape", ())  # An effect's token has none.
