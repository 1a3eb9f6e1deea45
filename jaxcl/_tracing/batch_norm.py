"""Recognises a model that normalises by the statistics of its batch, or by running ones."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._tracing.axes import Axes, flatten
from jaxcl._tracing.padding import follow_masks
from jaxcl._tracing.products import PRODUCTS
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
    """Returns whether the model takes the root of a stored array, such as v + ε, entry by entry."""

    def search(program: Program, arrays: set[int], scalars: set[int]) -> bool:
        for slot, value in program.constants.items():
            (arrays if np.ndim(value) else scalars).add(slot)
        for operation in program.operations:
            name, operands = operation.name, operation.operands
            inner = ({i for i, x in enumerate(operands) if x in kind} for kind in (arrays, scalars))
            if operation.body and search(operation.body, *inner):
                return True
            is_power = name == "pow" and abs(program.scalars.get(operands[1], 0)) == 0.5
            if (name in ("sqrt", "rsqrt") or is_power) and operands[0] in arrays:
                return True
            is_sum = name in (*_SUMS, *PRODUCTS) or operation.loop  # As in the norm of a weight.
            if not is_sum and all(x in arrays or x in scalars for x in operands):
                (arrays if arrays.intersection(operands) else scalars).update(operation.results)
        return False

    ranks = dict(enumerate(map(np.ndim, jax.tree.leaves(params))))
    return search(program, {i for i in ranks if ranks[i]}, {i for i in ranks if not ranks[i]})
