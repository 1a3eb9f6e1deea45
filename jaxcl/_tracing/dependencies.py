"""Finds what the input of each of a model's layers is computed from."""

from collections.abc import Iterator, Sequence

from jaxcl._tracing.model import TracedModel
from jaxcl._tracing.program import Operation, Program

# Stands for the model's inputs among the paths of its parameters.
DATA = "/"


def input_sources(model: TracedModel, paths: Sequence[str]) -> list[tuple[str, set[str]]]:
    """Returns each use of a layer or table by its path, with the parameters that its input needs.

    Args:
        model: The model.
        paths: All of its parameters, in order. `DATA` is among the results where it is needed too.
    """
    found = dict(_walk(model.program, [{path} for path in paths]))
    return [
        (use.leaf.path, found[use.operand.route[-1]][use.operand.position]) for use in model.uses
    ]


def _walk(
    program: Program, arguments: Sequence[set[str]]
) -> Iterator[tuple[Operation, list[set[str]]]]:
    """Yields every operation with the sources of its operands. Each result depends on them all."""
    sources = {slot: set[str]() for slot in program.constants} | dict(enumerate(arguments))
    for operation in program.operations:
        operands = [sources.get(slot, {DATA}) for slot in operation.operands]
        joint = set[str]().union(*operands)
        sources.update(dict.fromkeys(operation.results, joint))
        yield operation, operands
        if loop := operation.loop:
            constants, carries, stacks = loop.split(operands)
            operands = constants + [joint] * len(carries) + stacks
        if operation.body:
            yield from _walk(operation.body, operands)
