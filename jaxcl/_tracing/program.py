"""Converts a jaxpr to a flat list of operations, and evaluates it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend import core

from jaxcl._tracing.rewrites import expand_hijax, expand_ragged_dot
from jaxcl._utils.eager import is_traced

T = TypeVar("T")

RAGGED_DOT = "ragged_dot_general"
# Calls that are inlined, with the parameter that holds their body.
_TRANSPARENT_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "RematTraced"), "jaxpr"),
    **dict.fromkeys(("closed_call", "eval_jaxpr"), "call_jaxpr"),
}
# Calls whose body is analysed but not inlined, which would lose a loop, a derivative or a kernel.
_NESTED_CALLS: Mapping[str, Callable[[Any], Any]] = {
    "scan": lambda call: call.params["jaxpr"],
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), lambda call: call.params["call_jaxpr"]),
    **dict.fromkeys(("CustomJVPTraced", "CustomVJPTraced", "VmapOf"), expand_hijax),
    RAGGED_DOT: expand_ragged_dot,
}
# Layers often cast or reshape one input separately. Merging the repeats shows that they share it.
_DEDUPLICATED = {"convert_element_type", "reshape", "transpose", "broadcast_in_dim", "squeeze"}


class Loop(NamedTuple):
    """A `scan`. Its operands are `constants` constants, `carries` carries, and scanned stacks."""

    body: "Program"
    length: int
    reverse: bool
    constants: int
    carries: int

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Returns the constants, the carries and the stacks."""
        start, end = self.constants, self.constants + self.carries
        return list(operands[:start]), list(operands[start:end]), list(operands[end:])

    def run(
        self,
        body_fn: Callable[[list[Any], Any], tuple[list[Any], Any]],
        operands: Sequence[Any],
        extra: Any = None,
    ) -> tuple[list[Any], Any]:
        """Runs the loop with `body_fn(arguments, slice of extra) -> (outputs, aux)` as its body.

        Returns the loop's results, and `aux` stacked over the steps.
        """
        constants, carries, stacks = self.split(operands)

        def step(carries: list[Any], slices: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            outputs, aux = body_fn([*constants, *carries, *slices[0]], slices[1])
            return outputs[: self.carries], (outputs[self.carries :], aux)

        carries, (stacks, aux) = jax.lax.scan(
            step, carries, (stacks, extra), length=self.length, reverse=self.reverse
        )
        return [*carries, *stacks], aux


@dataclasses.dataclass(frozen=True, eq=False)
class Remat:
    """One call of a function under `jax.checkpoint`, with the options that it was given."""

    policy: Callable[..., Any] | None
    prevent_cse: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """One equation of a jaxpr. Its operands and results are variables, numbered as slots.

    `remats` holds the inlined calls of `jax.checkpoint` that enclose it, outermost first.
    """

    equation: Any
    operands: tuple[int, ...]
    results: tuple[int, ...]
    remats: tuple[Remat, ...] = ()

    @property
    def name(self) -> str:
        """The primitive's name."""
        return _name(self.equation)

    @property
    def options(self) -> Mapping[str, Any]:
        """The primitive's parameters."""
        return self.equation.params

    def operand_type(self, position: int) -> Any:
        """Returns the abstract value (shape and dtype) of an operand."""
        return self.equation.invars[position].aval

    def result_type(self, position: int = 0) -> Any:
        """Returns the abstract value (shape and dtype) of a result."""
        return self.equation.outvars[position].aval

    @functools.cached_property
    def body(self) -> "Program | None":
        """What a `scan`, a `ragged_dot` or a function with a custom derivative computes."""
        traced = _NESTED_CALLS[self.name](self.equation) if self.name in _NESTED_CALLS else None
        return None if traced is None else _read_jaxpr(traced)

    @property
    def loop(self) -> Loop | None:
        """A `scan`'s structure, inferred from ranks because its params vary with JAX's version."""
        if self.name != "scan" or self.body is None:
            return None
        inner = _open_jaxpr(self.options["jaxpr"])

        def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            pairs = zip(outer, inner, strict=True)
            return sum(len(a.aval.shape) == len(b.aval.shape) for a, b in pairs)

        carries = unstacked(self.equation.outvars, inner.outvars)
        constants = unstacked(self.equation.invars, inner.invars) - carries
        return Loop(self.body, self.options["length"], self.options["reverse"], constants, carries)

    def __call__(self, *operands: Any) -> Sequence[Any]:
        """Applies the primitive."""
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(self.options))
        return results if primitive.multiple_results else [results]


Apply = Callable[[Operation, Sequence[Any]], Sequence[Any]]


def _evaluate(
    operations: Sequence[Operation],
    slots: Mapping[int, Any],
    wanted: Collection[int],
    apply: Apply,
    depth: int | None,
) -> dict[int, Any]:
    """Returns the `wanted` slots. It keeps the checkpoints from `depth` on, or none for None."""
    slots, done = dict(slots), 0
    for remats, members in itertools.groupby(
        operations, lambda operation: () if depth is None else operation.remats[depth : depth + 1]
    ):
        group = list(members)
        done += len(group)
        if depth is None or not remats:
            for operation in group:
                results = apply(operation, [slots[slot] for slot in operation.operands])
                slots.update(zip(operation.results, results, strict=True))
            continue
        needed = set(wanted).union(*(operation.operands for operation in operations[done:]))
        made = needed & {slot for operation in group for slot in operation.results}
        block = functools.partial(_evaluate, group, slots, made, apply, depth + 1)
        slots |= jax.checkpoint(block, policy=remats[0].policy, prevent_cse=remats[0].prevent_cse)()
    return {slot: slots[slot] for slot in wanted}


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The operations that a function's outputs depend on. Its arguments are the first slots."""

    operations: tuple[Operation, ...]
    constants: Mapping[int, Any]
    outputs: tuple[int, ...]

    @property
    def scalars(self) -> dict[int, np.ndarray]:
        """The constants that are single numbers with known values, by their slots."""
        return {
            slot: np.asarray(value)
            for slot, value in self.constants.items()
            if not is_traced(value)
            and np.shape(value) == ()
            and isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype)  # A key's is not.
        }

    def find(self, primitive: str) -> list[Operation]:
        """Returns the operations of the named primitive, including those in loops and calls."""
        found = [operation for operation in self.operations if operation.name == primitive]
        bodies = filter(None, (operation.body for operation in self.operations))
        return found + [operation for body in bodies for operation in body.find(primitive)]

    def activation_bytes(self, constants: int) -> int:
        """Estimates the size of all results that depend on more than the first arguments."""
        fixed, total = {*range(constants), *self.constants}, 0
        for operation in self.operations:
            if fixed.issuperset(operation.operands):
                fixed.update(operation.results)
                continue
            types = map(operation.result_type, range(len(operation.results)))
            total += sum(4 * getattr(result, "size", 0) for result in types)
            if loop := operation.loop:
                total += loop.length * loop.body.activation_bytes(0)
        return total

    def run(self, arguments: Sequence[Any], apply: Apply, *, remat: bool = True) -> list[Any]:
        """Evaluates the function, with `apply(operation, operands)` computing each operation.

        With `remat`, each `jax.checkpoint` of the function is kept, so `apply` must be pure.
        """
        slots = {**self.constants, **dict(enumerate(arguments))}
        slots = _evaluate(self.operations, slots, self.outputs, apply, 0 if remat else None)
        return [slots[slot] for slot in self.outputs]

    def record(
        self, arguments: Sequence[Any], wanted: Sequence["Operand"]
    ) -> tuple[list[Any], list[Any]]:
        """Evaluates the function, and returns its outputs and the `wanted` operands.

        An operand inside loops has one more leading axis for each.
        """
        recorded: dict[int, Any] = {}

        def apply(operation: Operation, operands: Sequence[Any]) -> Sequence[Any]:
            here = {i: one for i, one in enumerate(wanted) if one.route[0] is operation}
            inside = {i: one.inside() for i, one in here.items() if len(one.route) > 1}
            if not inside:
                recorded.update({i: operands[one.position] for i, one in here.items()})
                return operation(*operands)
            results, values = _record_inside(operation, operands, list(inside.values()))
            recorded.update(zip(inside, values, strict=True))
            return results

        outputs = self.run(arguments, apply, remat=False)
        return outputs, [recorded[index] for index in range(len(wanted))]


class Operand(NamedTuple):
    """Locates an operand of `route[-1]`, an operation nested in the calls `route[:-1]`."""

    route: tuple[Operation, ...]
    position: int

    def inside(self) -> "Operand":
        """Returns the same operand, located relative to the body of the outermost call."""
        return Operand(self.route[1:], self.position)

    @property
    def loop_shape(self) -> tuple[int, ...]:
        """The lengths of the enclosing loops, outermost first."""
        return tuple(call.loop.length for call in self.route[:-1] if call.loop)


def _record_inside(
    call: Operation, operands: Sequence[Any], wanted: Sequence[Operand]
) -> tuple[list[Any], list[Any]]:
    if loop := call.loop:
        return loop.run(lambda arguments, _: loop.body.record(arguments, wanted), operands)
    assert call.body is not None
    results, values = call.body.record(operands, wanted)
    # The primitive is cheaper than its expansion, and keeps the sharding that the model asked for.
    return list(call(*operands)) if call.name == RAGGED_DOT else results, values


def trace_program(function: Callable[..., Any], *arguments: Any) -> tuple[Program, Any]:
    """Traces `function` on the shapes of `arguments`. Also returns its outputs' tree structure."""
    # A new wrapper bypasses JAX's cache, which would miss a change in what `function` closes over.
    traced, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*arguments)
    return _read_jaxpr(traced), jax.tree.structure(shapes)


def _name(equation: Any) -> str:
    # All hijax primitives are called through one, which holds them as a parameter.
    hijax = equation.params.get("_prim")
    return equation.primitive.name if hijax is None else type(hijax).__name__


def _open_jaxpr(body: Any) -> Any:
    return body.jaxpr if isinstance(body, core.ClosedJaxpr) else body


def _read_jaxpr(traced: Any) -> Program:
    operations: list[Operation] = []
    constants: dict[int, Any] = {}
    first_results: dict[Any, tuple[int, ...]] = {}
    argument_count = len(_open_jaxpr(traced).invars)
    unused_slots = itertools.count(argument_count)

    def constant(value: Any) -> int:
        constants[slot := next(unused_slots)] = value
        return slot

    def add(equation: Any, operands: tuple[int, ...], remats: tuple[Remat, ...]) -> tuple[int, ...]:
        results = tuple(next(unused_slots) for _ in equation.outvars)
        operations.append(Operation(equation, operands, results, remats))
        if equation.primitive.name in _DEDUPLICATED:
            work = (equation.primitive, operands, repr(equation.params))
            return first_results.setdefault(work, results)
        return results

    def inline(body: Any, operands: Sequence[int], remats: tuple[Remat, ...]) -> tuple[int, ...]:
        jaxpr = _open_jaxpr(body)
        slots = dict(zip(jaxpr.invars, operands, strict=True))
        slots.update(zip(jaxpr.constvars, map(constant, getattr(body, "consts", ())), strict=True))

        def read(atoms: Sequence[Any]) -> tuple[int, ...]:
            return tuple(
                constant(atom.val) if isinstance(atom, core.Literal) else slots[atom]
                for atom in atoms
            )

        for equation in jaxpr.eqns:
            if body_name := _TRANSPARENT_CALLS.get(_name(equation)):
                options, inner = equation.params.get("_prim", equation).params, remats
                if "policy" in options:
                    inner += (Remat(options["policy"], options.get("prevent_cse") is not False),)
                results = inline(options[body_name], read(equation.invars), inner)
            elif _name(equation) == "optimization_barrier":  # Its operands do not mix.
                pairs = zip(equation.invars, equation.outvars, strict=True)
                parts = (equation.replace(invars=[old], outvars=[new]) for old, new in pairs)
                results = tuple(add(part, read(part.invars), remats)[0] for part in parts)
            else:
                results = add(equation, read(equation.invars), remats)
            slots.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    outputs = inline(traced, range(argument_count), ())
    return Program(_drop_unused(operations, outputs), constants, outputs)


def _drop_unused(operations: Sequence[Operation], outputs: Sequence[int]) -> tuple[Operation, ...]:
    needed, kept = set(outputs), []
    for operation in reversed(operations):
        # A write to a mutable array can affect the outputs although none of its results is used.
        # The loop of `jax_scan3` writes to its carries without declaring an effect.
        writes = operation.equation.effects or operation.name == "Scan3"
        if writes or needed.intersection(operation.results):
            needed.update(operation.operands)
            kept.append(operation)
    return tuple(reversed(kept))
