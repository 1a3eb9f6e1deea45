"""Finds all uses of each parameter in a traced model.

Old outputs are unchanged if every operation on data keeps its result. So each parameter is tracked
through linear operations on weights alone, such as casts and transposes, until it is multiplied
with data or indexed. Any other use freezes it.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxcl._tracing.axes import COPYING, REARRANGING, moved, own_axes, unknown_axes
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.products import read_indices, read_product
from jaxcl._tracing.program import Operand, Operation, Program
from jaxcl._tracing.roles import Role
from jaxcl._tracing.sites import Lookup, Site, View, make_lookup, make_site

_ROLES = {
    **dict.fromkeys(("add", "add_any", "sub"), Role.BIAS),
    **dict.fromkeys(("concatenate", "stack", "select_n"), Role.JOINED),
    **dict.fromkeys(("mul", "div"), Role.SCALE),
}
_SUMS = {"add", "add_any", "sub", "neg"}


class _Value(NamedTuple):
    """What the analysis knows about one variable of the program.

    Attributes:
        views: The parameters that it is linear in.
        is_data: Whether it depends on the model's inputs. Then it has no views.
        is_examples: Whether it is the model's only input, with one example per leading index.
    """

    views: tuple[View, ...] = ()
    is_data: bool = False
    is_examples: bool = False


class Uses(NamedTuple):
    """All uses of the parameters.

    Attributes:
        leaves: For each use, the leaf with the policy that this use alone would give.
        sites: The uses as the weight of a dense layer or a convolution.
        lookups: The uses as an embedding table.
        pairs: For each product without data, one factor's leaf and the other factor's leaves.
    """

    leaves: list[Leaf]
    sites: list[Site]
    lookups: list[Lookup]
    pairs: list[tuple[Leaf, list[Leaf]]]


def follow_parameters(program: Program, leaves: Sequence[Leaf], input_count: int) -> Uses:
    """Lists the uses of `leaves`, which are the program's first arguments."""

    def follow(layers: Collection[str]) -> Uses:
        walk = _Walk(Uses([], [], [], []), layers)
        parameters = [_Value((View(leaf, own_axes(leaf.shape)),)) for leaf in leaves]
        inputs = [_Value(is_data=True, is_examples=input_count == 1)] * input_count
        for output in walk.through(program, parameters + inputs):
            walk.freeze(output, Role.OUTPUT)
        return walk.uses

    # A product without data either builds a weight (A @ B in merged LoRA) or applies a layer to a
    # constant (an RNN's initial state). Assume the first, and retry for the layers that it freezes.
    uses = follow(())
    frozen = {use.path for use in uses.leaves if use.policy == Policy.FROZEN}
    layers = frozen.intersection(site.leaf.path for site in uses.sites)
    # A layer may also see only constants, or a smaller parameter such as a learnt query.
    for leaf, others in uses.pairs:
        size = math.prod(leaf.shape)
        if all(other.path in frozen - layers and math.prod(other.shape) < size for other in others):
            layers |= frozen & {leaf.path}
    return _name_merged_factors(follow(layers) if layers else uses)


def _name_merged_factors(uses: Uses) -> Uses:
    """Gives B in x (W + A B) its role. It is frozen by design, and is not a missed layer."""
    frozen = {use.path for use in uses.leaves if use.policy == Policy.FROZEN}
    projected = {use.path for use in uses.leaves} - frozen
    merged = [
        leaf.frozen(Role.MERGED_FACTOR)
        for leaf, others in uses.pairs
        if leaf.path in frozen and others and all(other.path in projected for other in others)
    ]
    named = {leaf.path: leaf for leaf in merged}
    return uses._replace(leaves=[named.get(use.path, use) for use in uses.leaves])


@dataclasses.dataclass(frozen=True)
class _Walk:
    """One pass over a program nested in `calls`, which appends what it finds to `uses`."""

    uses: Uses
    layers: Collection[str]
    calls: tuple[Operation, ...] = ()

    def freeze(self, value: _Value, role: Role) -> None:
        self.uses.leaves.extend(view.leaf.frozen(role) for view in value.views)

    def through(self, program: Program, arguments: Sequence[_Value]) -> list[_Value]:
        values = dict(enumerate(arguments))
        for operation in program.operations:
            operands = [values.get(slot, _Value()) for slot in operation.operands]
            has_weights = any(operand.views for operand in operands)
            read = self._call if has_weights and operation.body else self._primitive
            values.update(zip(operation.results, read(operation, operands), strict=True))
        return [values.get(slot, _Value()) for slot in program.outputs]

    def _call(self, call: Operation, operands: Sequence[_Value]) -> list[_Value]:
        inside = dataclasses.replace(self, calls=(*self.calls, call))
        body, loop = call.body, call.loop
        assert body is not None
        # A custom derivative may change the weight's gradient, so this use is not plain.
        operands = [
            value._replace(views=tuple(view._replace(is_plain=False) for view in value.views))
            for value in operands
        ]
        if loop is None:
            return inside.through(body, operands)

        (unknown,) = unknown_axes([loop.length])
        state = _Value(is_data=any(operand.is_data for operand in operands))
        # A carry that the body returns unchanged is a constant.
        changes = [body.outputs[i] != loop.constants + i for i in range(loop.carries)]
        arguments = []
        for position, value in enumerate(operands):
            carry = position - loop.constants
            if carry >= loop.carries:
                views = [
                    v._replace(axes=v.axes[1:], loops=(*v.loops, v.axes[0])) for v in value.views
                ]
            elif carry >= 0 and changes[carry]:
                self.freeze(value, Role.JOINED)
                value, views = state, []
            else:
                views = [view._replace(loops=(*view.loops, unknown)) for view in value.views]
            arguments.append(_Value(tuple(views), value.is_data))

        results = []
        for index, value in enumerate(inside.through(body, arguments)):
            if index >= loop.carries:
                # Each step may scale the weight differently, so the stacked axis is unknown.
                views = [
                    v._replace(axes=(unknown, *v.axes), loops=v.loops[:-1]) for v in value.views
                ]
                results.append(_Value(tuple(views), value.is_data))
            elif changes[index]:
                self.freeze(value, Role.JOINED)
                results.append(state)
            else:
                results.append(operands[loop.constants + index])
        return results

    def _primitive(self, operation: Operation, operands: Sequence[_Value]) -> list[_Value]:
        is_data = any(operand.is_data for operand in operands)
        results: list[list[View]] = [[] for _ in operation.results]
        for position, operand in enumerate(operands):
            for view in operand.views:
                if self._record_use(operation, operands, position, view):
                    continue
                if not is_data and (views := _prepare(operation, position, view)):
                    for result, prepared in zip(results, views, strict=True):
                        result.append(prepared)
                    continue
                role = _ROLES.get(operation.name) if is_data else None
                unknown = view.leaf.frozen(Role.UNKNOWN_USE, operation.name)
                self.uses.leaves.append(view.leaf.frozen(role) if role else unknown)
        is_examples = _keeps_examples(operation) and operands[0].is_examples
        # Without dropping repeats, w + w applied n times would leave 2ⁿ views.
        return [_Value(tuple(dict.fromkeys(views)), is_data, is_examples) for views in results]

    def _record_use(
        self, operation: Operation, operands: Sequence[_Value], position: int, view: View
    ) -> bool:
        """Records the operation if it is a lookup or a layer's product. Returns whether it is."""
        route = (*self.calls, operation)
        for index in read_indices(operation) if position == 0 else ():
            if lookup := make_lookup(view, index, route):
                self.uses.lookups.append(lookup)
                self.uses.leaves.append(lookup.leaf)
                return True
        if not (product := read_product(operation, position)):
            return False
        other = operands[1 - position]
        if not other.is_data:
            self.uses.pairs.append((view.leaf, [factor.leaf for factor in other.views]))
        # Two weights that are both updated would change their product by ΔA ΔB.
        is_other_fixed = not any(factor.leaf.path in self.layers for factor in other.views)
        if not (other.is_data or (is_other_fixed and view.leaf.path in self.layers)):
            return False
        if not (site := make_site(view, product, Operand(route, 1 - position))):
            return False
        reads_examples = other.is_examples and product.geometry == ((0,), (1,))
        self.uses.sites.append(dataclasses.replace(site, reads_examples=reads_examples))
        self.uses.leaves.append(site.leaf)
        return True


def _prepare(operation: Operation, position: int, view: View) -> list[View] | None:
    """Returns the view in each result of an operation on weights, or None if it is not linear."""
    name = operation.name
    is_scaling = name == "mul" or (name, position) == ("div", 0)
    if not (is_scaling or name in {*REARRANGING, *COPYING, *_SUMS, "dot_general"}):
        return None
    dtypes = operation.operand_type(position).dtype, operation.result_type().dtype
    results = moved(operation, position, view.axes)
    if results is None or not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return None

    # Along an axis where the other factor varies, the weight is not scaled uniformly.
    varying: Collection[int] = ()
    if is_scaling:
        shape = operation.operand_type(1 - position).shape
        varying = [axis for axis, size in enumerate(shape) if size != 1]
    elif name == "dot_general":
        varying = range(len(operation.options["dimension_numbers"][1][0]))
    is_plain = view.is_plain and name in ("transpose", "convert_element_type", "copy")
    views = []
    for index, axes in enumerate(results):
        unknown = unknown_axes(operation.result_type(index).shape)
        axes = tuple(unknown[i] if i in varying else axis for i, axis in enumerate(axes))
        picks = view.picks + _picks(operation, index, view)
        views.append(view._replace(axes=axes, picks=picks, is_plain=is_plain))
    return views


def _picks(operation: Operation, result: int, view: View) -> tuple[tuple[int, int], ...]:
    """Returns (parameter axis, index) for each axis that is indexed statically, as in `w[i]`."""
    options = operation.options
    if operation.name == "unstack":
        entries = {options["axis"]: result}
    elif operation.name == "slice":
        sizes = enumerate(operation.result_type().shape)
        entries = {axis: options["start_indices"][axis] for axis, size in sizes if size == 1}
    else:
        return ()
    origins = {axis: view.whole_axis(view.axes[axis]) for axis in entries}
    return tuple((own, int(entries[axis])) for axis, own in origins.items() if own is not None)


def _keeps_examples(operation: Operation) -> bool:
    return (
        operation.name == "reshape"
        and operation.options["dimensions"] is None
        and operation.operand_type(0).shape[:1] == operation.result_type().shape[:1]
    )
