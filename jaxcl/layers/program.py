"""A traced function as a flat list of operations.

With `products.py` and `tracing.py`, this is all of jaxcl that depends on the details of jaxprs.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

# Calls whose body can stand in for them. Custom derivatives, loops and branches stay opaque.
_TRANSPARENT_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """One primitive. Its operands and results are numbered slots."""

    equation: Any
    operands: tuple[int, ...]
    results: tuple[int, ...]

    @property
    def name(self) -> str:
        """The primitive's name."""
        return self.equation.primitive.name

    @property
    def options(self) -> Mapping[str, Any]:
        """The primitive's parameters."""
        return self.equation.params

    def operand_type(self, position: int) -> Any:
        """The shape and dtype of an operand."""
        return self.equation.invars[position].aval

    @property
    def result_type(self) -> Any:
        """The shape and dtype of the first result."""
        return self.equation.outvars[0].aval

    def __call__(self, *operands: Any) -> Sequence[Any]:
        """Applies the primitive."""
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(self.options))
        return results if primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The operations that reach a function's outputs. Its argument leaves fill the first slots."""

    operations: tuple[Operation, ...]
    constants: Mapping[int, Any]
    outputs: tuple[int, ...]
    output_structure: Any

    def run(
        self,
        arguments: Any,
        apply: Callable[[Operation, Sequence[Any]], Sequence[Any]],
    ) -> Any:
        """Evaluates the function, with `apply(operation, operands)` computing each operation."""
        slots = {**self.constants, **dict(enumerate(jax.tree.leaves(arguments)))}
        for operation in self.operations:
            results = apply(operation, [slots[slot] for slot in operation.operands])
            slots.update(zip(operation.results, results, strict=True))
        return jax.tree.unflatten(self.output_structure, [slots[slot] for slot in self.outputs])


def trace_program(function: Callable[..., Any], *arguments: Any) -> Program:
    """Traces `function` on the shapes of `arguments`."""
    # A new wrapper defeats JAX's cache, which would miss a change in what `function` closes over.
    traced, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*arguments)
    operations: list[Operation] = []
    constants: dict[int, Any] = {}
    argument_count = len(jax.tree.leaves(arguments))
    unused_slots = iter(range(argument_count, 2**62))

    def constant(value: Any) -> int:
        constants[slot := next(unused_slots)] = value
        return slot

    def inline(body: Any, operands: Sequence[int]) -> tuple[int, ...]:
        jaxpr = body.jaxpr if isinstance(body, core.ClosedJaxpr) else body
        slots = dict(zip(jaxpr.invars, operands, strict=True))
        slots.update(zip(jaxpr.constvars, map(constant, getattr(body, "consts", ())), strict=True))

        def read(atoms: Sequence[Any]) -> tuple[int, ...]:
            return tuple(
                constant(atom.val) if isinstance(atom, core.Literal) else slots[atom]
                for atom in atoms
            )

        for equation in jaxpr.eqns:
            if body_name := _TRANSPARENT_CALLS.get(equation.primitive.name):
                results = inline(equation.params[body_name], read(equation.invars))
            else:
                results = tuple(next(unused_slots) for _ in equation.outvars)
                operations.append(Operation(equation, read(equation.invars), results))
            slots.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    outputs = inline(traced, range(argument_count))
    return Program(_reaching(operations, outputs), constants, outputs, jax.tree.structure(shapes))


def _reaching(operations: Sequence[Operation], outputs: Sequence[int]) -> tuple[Operation, ...]:
    needed, kept = set(outputs), []
    for operation in reversed(operations):
        # A write to a mutable array can reach the outputs without a result that does.
        if operation.equation.effects or needed.intersection(operation.results):
            needed.update(operation.operands)
            kept.append(operation)
    return tuple(reversed(kept))
