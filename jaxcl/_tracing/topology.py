"""Finds how a model's layers are connected: which read the same input, and which give outputs."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import jax.numpy as jnp

from jaxcl._tracing.axes import COPYING
from jaxcl._tracing.model import TracedModel
from jaxcl._tracing.products import PRODUCTS
from jaxcl._tracing.program import RAGGED_DOT, Operand, Operation, Program
from jaxcl._tracing.sites import Site


def output_layers(model: TracedModel, *, through_sums: bool = True) -> set[str]:
    """Returns the layers whose result reaches an output without passing through another layer.

    Without `through_sums`, it must not pass through any product or sum over an axis either, as the
    embeddings of a dual encoder do.
    """
    uses: dict[Operation, set[str]] = {}
    for use in model.uses:
        uses.setdefault(use.operand.route[0], set()).add(use.leaf.path)
    tables, latest = model.layout.tables.keys(), dict[int, set[str]]()
    for operation in model.program.operations:
        operands = [latest.get(slot, set()) for slot in operation.operands]
        own = uses.get(operation, set())
        # A head may also be looked up in a stack of heads.
        has_head = any(paths and paths <= tables for paths in operands)
        is_layer = operation.name in (*PRODUCTS, RAGGED_DOT) and (own or has_head)
        is_end = is_layer or (not through_sums and operation.name in (*PRODUCTS, "reduce_sum"))
        latest.update(dict.fromkeys(operation.results, own if is_end else own.union(*operands)))
    reached = set[str]().union(*(latest.get(slot, ()) for slot in model.program.outputs))
    return reached & model.sites.keys()


# The products whose results make up a value, and the products that come before those.
_Layers = tuple[frozenset[Operation], frozenset[Operation]]


def hidden_outputs(program: Program) -> list[int]:
    """Returns the positions of the outputs from whose last layers another output is computed."""
    outputs = _layers_behind(program, [])
    return [
        index
        for index, (own, _) in enumerate(outputs)
        if any(last and own <= earlier for last, earlier in outputs[:index] + outputs[index + 1 :])
    ]


def _layers_behind(program: Program, arguments: Sequence[_Layers]) -> list[_Layers]:
    nothing: _Layers = frozenset(), frozenset()
    known = dict(enumerate(arguments))
    for operation in program.operations:
        operands = [known.get(slot, nothing) for slot in operation.operands]
        last, earlier = (
            frozenset().union(*parts) for parts in zip(nothing, *operands, strict=True)
        )
        joint = (
            (frozenset([operation]), last | earlier)
            if operation.name in PRODUCTS
            else (last, earlier)
        )
        results = (
            _layers_behind(operation.body, operands) if operation.body else itertools.repeat(joint)
        )
        known.update(zip(operation.results, results, strict=False))
    return [known.get(slot, nothing) for slot in program.outputs]


def read_inputs(model: TracedModel) -> dict[str, set[Hashable]]:
    """Returns for each layer and table a key for each input that it reads.

    Equal keys mean equal rows up to a scale and to rounding, or equal indices. Unlike
    `TracedModel.signature`, this also sees through casts, reshapes and repeated computations.
    """
    finders: dict[Program, Callable[[int, bool], int]] = {}

    def origin(operand: Operand, *, through_reshapes: bool = False) -> Hashable:
        *calls, operation = operand.route
        if calls and calls[-1].name == RAGGED_DOT:  # Its inputs and group sizes give the rows.
            ragged = calls[-1].options["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
            return ragged, *(origin(Operand(tuple(calls), position)) for position in (0, 2))
        program = (calls and calls[-1].body) or model.program
        if program not in finders:
            finders[program] = _origin_finder(program)
        return *calls, finders[program](operation.operands[operand.position], through_reshapes)

    def rows(site: Site) -> Hashable:
        if site.reads_trailing_axes:
            grouping = site.grouped, site.groups, site.leaf.stack, site.leaf.width
            return origin(site.operand, through_reshapes=True), grouping
        return origin(site.operand), *site.signature[1:]

    keys = {path: set(map(rows, sites)) for path, sites in model.sites.items()}
    for lookup in model.lookups:
        indices = origin(lookup.operand), lookup.column, lookup.leaf.table_rows
        keys.setdefault(lookup.leaf.path, set()).add(indices)
    return keys


def _origin_finder(program: Program) -> Callable[[int, bool], int]:
    """Returns a function from a slot to the first slot that holds a multiple of its value."""
    first: dict[Hashable, int] = {}
    same = {
        slot: first.setdefault((value.dtype, value.item()), slot)
        for slot, value in program.scalars.items()
    }
    makers = {}
    for operation in program.operations:
        operands = tuple(same.get(slot, slot) for slot in operation.operands)
        # Calls can differ in code that their text does not show.
        is_simple = not (
            operation.equation.effects or operation.body or "callback" in operation.name
        )
        work = (operation.name, operands, repr(operation.options)) if is_simple else operation
        for index, slot in enumerate(operation.results):
            same[slot], makers[slot] = first.setdefault((work, index), slot), operation

    def find(slot: int, through_reshapes: bool) -> int:
        while (maker := makers.get(slot)) and (
            source := _source(maker, through_reshapes)
        ) is not None:
            slot = source
        return same.get(slot, slot)

    return find


def _source(operation: Operation, through_reshapes: bool) -> int | None:
    """Returns the operand of which the result is a multiple, if there is one."""
    name, operands = operation.name, operation.operands
    if len(operation.results) > 1 or not jnp.issubdtype(
        operation.result_type().dtype, jnp.floating
    ):
        return None
    is_reshape = name == "reshape" and operation.options["dimensions"] is None
    if name in COPYING or (is_reshape and through_reshapes):
        return operands[0]
    for position in {"mul": (0, 1), "div": (0,)}.get(name, ()):
        if math.prod(operation.operand_type(1 - position).shape) == 1:
            return operands[position]
    return None
