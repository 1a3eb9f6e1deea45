"""Recognises a model that normalises by the statistics of its batch, or by running ones."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._tracing.axes import COPYING, REARRANGING, Axes, flatten
from jaxcl._tracing.padding import follow_masks
from jaxcl._tracing.program import Program
from jaxcl._utils.pytrees import PyTree

# Under `vmap`, a mean over a named axis becomes a `psum` over a position.
_SUMS = ("reduce_sum", "psum")
# What lies between a sum of squares and the root of a variance.
_ON_THE_WAY = {
    *("add", "sub", "mul", "div", "max", "select_n"),
    *("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "reduce_sum"),
}


def normalizes_by_batch(program: Program, params: PyTree, inputs: PyTree) -> bool:
    """Returns whether the model takes the root of a sum over examples, as batch norm does.

    The examples are the first axis of the largest input that the model reads.
    """
    read = {slot for operation in program.operations for slot in operation.operands}
    arrays = enumerate(jax.tree.leaves(inputs), start=len(jax.tree.leaves(params)))
    shape = jnp.shape(max((x for slot, x in arrays if slot in read), key=jnp.size, default=0))
    if not shape:
        return False
    (examples,) = follow_masks(program, params, inputs, np.ones(shape[0], bool))

    def has_examples(axes: Axes, among: Collection[int]) -> bool:
        return any(part.axis is not None for part in flatten(axes[axis] for axis in among))

    def search(program: Program) -> bool:
        sums: set[int] = set()
        for operation in program.operations:
            operands = examples.operands[operation]
            if operation.body and search(operation.body):
                return True
            if operation.name in _SUMS and has_examples(operands[0], operation.options["axes"]):
                sums.update(operation.results)
            elif sums.intersection(operation.operands) and not any(
                has_examples(axes, range(len(axes))) for axes in operands
            ):
                if operation.name in ("sqrt", "rsqrt", "pow") and operation.result_type().size > 1:
                    return True
                if operation.name in _ON_THE_WAY:
                    sums.update(operation.results)
        return False

    return search(program)


def reads_running_variance(program: Program, params: PyTree) -> bool:
    """Returns whether the model takes the root of v + ε, for a stored array v and a number ε."""

    def search(program: Program, stored: set[int]) -> bool:
        stored, shifted = stored | program.constants.keys(), set[int]()
        for operation in program.operations:
            operands = operation.operands
            inner = {position for position, slot in enumerate(operands) if slot in stored}
            if operation.body and search(operation.body, inner):
                return True
            if operation.name in ("sqrt", "rsqrt", "pow") and operands[0] in shifted:
                return True
            if not stored.issuperset(operands):
                continue
            if operation.name == "add":
                sizes = sorted(operation.operand_type(position).size for position in (0, 1))
                shifted.update(operation.results if sizes[0] == 1 < sizes[1] else ())
            elif operation.name in (*COPYING, *REARRANGING):
                stored.update(operation.results)
        return False

    return search(program, set(range(len(jax.tree.leaves(params)))))
