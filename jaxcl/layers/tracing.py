"""Finds a model's linear layers by following its parameters through the traced program."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.layers.layout import Layout, Leaf, Policy, PyTree, leaves_by_path
from jaxcl.layers.products import Product, read_product
from jaxcl.layers.program import Operation, Program, trace_program

ApplyFn = Callable[[PyTree, PyTree], PyTree]

# A frozen matrix of this many numbers probably is a layer that the user expects to go on learning.
_LARGE_MATRIX = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One place where a projected leaf multiplies activations. A shared layer has several.

    Attributes:
        leaf: The weight.
        product: How the operation reads as a matrix product.
        input_position: Which operand holds the activations.
        reads_examples: Whether row i is just the model's input example i, flattened.
    """

    leaf: Leaf
    product: Product
    input_position: int
    reads_examples: bool


@dataclasses.dataclass(frozen=True, eq=False)
class TracedModel:
    """A model's program, with the policy of each parameter and the sites of its layers."""

    program: Program
    layout: Layout
    sites: Mapping[Operation, Site]

    def run(
        self, params: PyTree, inputs: PyTree, layer_fn: Callable[[Site, Array], Array | None]
    ) -> PyTree:
        """Evaluates the model, and shows `layer_fn` the input rows (n, width) at each site.

        `layer_fn` returns the site's output rows (n, outputs), or None to leave them as they are.
        """

        def apply(operation: Operation, operands: Sequence[Any]) -> Sequence[Any]:
            if site := self.sites.get(operation):
                rows = layer_fn(site, site.product.to_rows(operands[site.input_position]))
                if rows is not None:
                    return [site.product.from_rows(rows)]
            return operation(*operands)

        return self.program.run((params, inputs), apply)

    def sites_of(self, path: str) -> list[Site]:
        """The sites of one leaf, in the order in which they run."""
        return [site for site in self.sites.values() if site.leaf.path == path]


def trace_model(apply_fn: ApplyFn, params: PyTree, inputs: PyTree) -> TracedModel:
    """Traces `apply_fn(params, inputs)`, and gives every parameter a policy.

    A parameter is projected if its only uses are as the weight of dense or convolutional
    products, free if it does not reach the outputs, and frozen in every other case.

    Raises:
        ValueError: If no parameter reaches the outputs, or `apply_fn` closes over one of them.
    """
    program = trace_program(apply_fn, params, inputs)
    unused = [
        Leaf(path, jnp.shape(value), Policy.FREE, "reaches no output")
        for path, value in leaves_by_path(params).items()
    ]
    uses, sites = _follow_parameters(program, unused, jax.tree.leaves(inputs))
    if not uses:
        raise ValueError(
            "No parameter reaches the outputs of apply_fn(params, inputs), so nothing would be "
            "protected. Does it use parameters that it closes over, instead of its first argument?"
        )
    layout = Layout(()).tightened([*uses, *unused])
    values, constants = leaves_by_path(params), set(map(id, program.constants.values()))
    for leaf in layout.leaves:
        if leaf.policy == Policy.FREE and leaf.shape and id(values[leaf.path]) in constants:
            raise ValueError(
                f"apply_fn closes over the parameter {leaf.path!r} instead of reading it from its "
                "first argument, so it would not be protected."
            )
        is_large = len(leaf.shape) > 1 and math.prod(leaf.shape) >= _LARGE_MATRIX
        if is_large and leaf.policy == Policy.FROZEN:
            warnings.warn(
                f"Parameter {leaf.path!r} {leaf.shape} {leaf.reason}, so it will be frozen "
                "instead of projected.",
                stacklevel=2,
            )
    layers = layout.layers
    return TracedModel(
        program, layout, {op: site for op, site in sites.items() if site.leaf.path in layers}
    )


def _follow_parameters(
    program: Program, leaves: Sequence[Leaf], inputs: Sequence[Any]
) -> tuple[list[Leaf], dict[Operation, Site]]:
    """Lists each use of a parameter, as a leaf with the policy that this use alone would give."""
    # The slots that hold a parameter, with the parameter's axis for each axis of the slot.
    weights = {slot: (leaf, tuple(range(len(leaf.shape)))) for slot, leaf in enumerate(leaves)}
    from_inputs = set(range(len(leaves), len(leaves) + len(inputs)))
    # The slots that hold the model's only input with one example per index of their first axis.
    examples = set(from_inputs) if len(inputs) == 1 else set()
    uses: list[Leaf] = []
    sites: dict[Operation, Site] = {}

    for operation in program.operations:
        if from_inputs.intersection(operation.operands):
            from_inputs.update(operation.results)
        if _keeps_examples(operation) and operation.operands[0] in examples:
            examples.update(operation.results)
        for position, slot in enumerate(operation.operands):
            if slot not in weights:
                continue
            leaf, axes = weights[slot]
            if (result_axes := _carried_axes(operation, axes)) is not None:
                weights[operation.results[0]] = (leaf, result_axes)
                continue
            product = read_product(operation, position, axes)
            # In W₀ + A @ B, B is not an input of A: it does not depend on the data.
            if product is None or operation.operands[1 - position] not in from_inputs:
                reason = f"is used by {operation.name!r} in a way that is not a known layer"
                uses.append(Leaf(leaf.path, leaf.shape, Policy.FROZEN, reason))
                continue
            reason = f"is the weight of {operation.name!r}"
            use = Leaf(leaf.path, leaf.shape, Policy.PROJECTED, reason, product.input_axes)
            reads_examples = (
                operation.operands[1 - position] in examples
                and operation.name == "dot_general"
                and operation.operand_type(1 - position).ndim == 2
                and tuple(operation.options["dimension_numbers"][0][1 - position]) == (1,)
            )
            uses.append(use)
            sites[operation] = Site(use, product, 1 - position, reads_examples)

    returned = [weights[slot][0] for slot in program.outputs if slot in weights]
    uses += [Leaf(leaf.path, leaf.shape, Policy.FROZEN, "is an output") for leaf in returned]
    return uses, sites


def _carried_axes(operation: Operation, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes of a weight after an operation that only rearranges or casts it, else None."""
    if operation.name == "transpose":
        return tuple(axes[axis] for axis in operation.options["permutation"])
    if operation.name in ("convert_element_type", "copy"):
        dtypes = operation.operand_type(0).dtype, operation.result_type.dtype
        return axes if all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes) else None
    return None


def _keeps_examples(operation: Operation) -> bool:
    return (
        operation.name == "reshape"
        and operation.options["dimensions"] is None
        and operation.operand_type(0).shape[:1] == operation.result_type.shape[:1]
    )
