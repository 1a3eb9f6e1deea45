"""Works out which parameters can affect a model's outputs, if some others are held at zero.

The analysis reads only the program, and so holds for all inputs. An operation that it does not
know passes on the influence of all of its operands, and never gives zero.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxcl._tracing.axes import COPYING, REARRANGING
from jaxcl._tracing.products import PRODUCTS
from jaxcl._tracing.program import Loop, Operation, Program

Paths = frozenset[str]

# The result is zero if all operands are.
_KEEP_ZERO = {
    *REARRANGING, *COPYING, "add", "add_any", "sub", "neg", "max", "min", "abs", "square",
    "tanh", "sin", "erf", "reduce_sum",
}  # fmt: skip
# The result is zero if these operands are. The others are indices, a condition or a divisor.
_KEEP_ZERO_OF = {
    **dict.fromkeys(("div", "gather", "dynamic_slice"), slice(1)),
    **dict.fromkeys(("scatter", "scatter-add"), slice(0, 3, 2)),
    "select_n": slice(1, None),
}
_SUMS = {"add": (0, 1), "add_any": (0, 1), "sub": (0, 1), "scatter-add": (0, 2)}


class _Value(NamedTuple):
    """What the analysis knows about one variable of the program.

    Attributes:
        is_data: Whether it is computed from the model's inputs.
        zero_by: If it is zero, the parameters that make it so.
        sources: The parameters that it depends on.
        is_old: Whether it is an activation that has not just passed through a new layer.
        altered_by: The new parameters that have changed it, if it is such an activation.
        is_unstable: Whether it depends on the norm of a zero activation. Dividing by that would
            turn the activation's round-off into a signal.
    """

    is_data: bool = False
    zero_by: Paths | None = None
    sources: Paths = Paths()
    is_old: bool = False
    altered_by: Paths = Paths()
    is_unstable: bool = False


class Influence(NamedTuple):
    """How the parameters act on a model's outputs.

    Attributes:
        live: The parameters that the outputs depend on.
        switched_off: The zero parameters that switch off a branch which is added to another, as the
            output factor of a fresh adapter does.
        disruptive: The new parameters that change what the old ones compute. Those of a new head,
            which only reads the old activations, are not among them.
        before_heads: The other new parameters that change an old activation, which only a new head
            then reads, as those of its norm layer do.
    """

    live: set[str]
    switched_off: set[str]
    disruptive: set[str]
    before_heads: set[str]


def follow_influence(
    program: Program, paths: Sequence[str], *, zeros: Collection[str], new: Collection[str] = ()
) -> Influence:
    """Follows the parameters `paths`, which are a program's first arguments, to its outputs.

    Args:
        program: The model. Its other arguments are the inputs.
        paths: All parameters.
        zeros: Those that are held at zero.
        new: Those that were added to the model after the old tasks.
    """
    walk = _Walk(Influence(set(), set(), set(), set()), Paths(new))
    arguments = [
        _Value(zero_by=Paths([path])) if path in zeros else _Value(sources=Paths([path]))
        for path in paths
    ]
    for output in walk.through(program, arguments):
        walk.found.live.update(output.sources)
        walk.found.disruptive.update(output.altered_by)
    return walk.found


def _union(values: Sequence[_Value]) -> _Value:
    """Describes a value that may be any of `values`, or any combination that keeps zeros."""
    zeros = [value.zero_by for value in values if value.zero_by is not None]
    return _Value(
        is_data=any(value.is_data for value in values),
        zero_by=Paths().union(*zeros) if values and len(zeros) == len(values) else None,
        sources=Paths().union(*(value.sources for value in values)),
        is_old=any(value.is_old for value in values),
        altered_by=Paths().union(*(value.altered_by for value in values)),
        is_unstable=any(value.is_unstable for value in values),
    )


def _zero_by(operation: Operation, operands: Sequence[_Value]) -> Paths | None:
    name = operation.name
    if name in ("mul", *PRODUCTS):
        return _union([operand for operand in operands if operand.zero_by is not None]).zero_by
    if name in _KEEP_ZERO or (name == "integer_pow" and operation.options["y"] > 0):
        return _union(operands).zero_by
    return _union(operands[_KEEP_ZERO_OF[name]]).zero_by if name in _KEEP_ZERO_OF else None


@dataclasses.dataclass(frozen=True)
class _Walk:
    """One pass over a program, which adds what it finds to `found`."""

    found: Influence
    new: Paths

    def through(self, program: Program, arguments: Sequence[_Value]) -> list[_Value]:
        values = dict(enumerate(arguments))
        values |= dict.fromkeys(program.constants, _Value())
        values |= {slot: _Value(zero_by=Paths()) for slot, x in program.scalars.items() if x == 0}
        inputs = _Value(is_data=True, is_old=True)
        for operation in program.operations:
            operands = [values.get(slot, inputs) for slot in operation.operands]
            if loop := operation.loop:
                results = self._loop(loop, operands)
            elif operation.body:
                results = self.through(operation.body, operands)
            else:
                results = [self._primitive(operation, operands)] * len(operation.results)
            values.update(zip(operation.results, results, strict=True))
        return [values.get(slot, inputs) for slot in program.outputs]

    def _loop(self, loop: Loop, operands: list[_Value]) -> list[_Value]:
        constants, carries, stacks = loop.split(operands)
        while True:
            results = self.through(loop.body, constants + carries + stacks)
            widened = [_union(pair) for pair in zip(carries, results, strict=False)]
            if widened == carries:
                return carries + results[loop.carries :]
            carries = widened

    def _primitive(self, operation: Operation, operands: Sequence[_Value]) -> _Value:
        joint, name = _union(operands), operation.name
        if (zero_by := _zero_by(operation, operands)) is not None:
            if not (joint.is_unstable and name in ("mul", "div")):
                return _Value(joint.is_data, zero_by)
            joint = joint._replace(sources=joint.sources | zero_by)
        if name in ("sqrt", "rsqrt") and joint.is_data and not (joint.is_old or joint.sources):
            joint = joint._replace(is_unstable=True)
        if name in _SUMS and len({operands[i].is_data for i in _SUMS[name]}) == 1:
            self.found.switched_off.update(*(operands[i].zero_by or () for i in _SUMS[name]))
        joint = joint._replace(zero_by=None)

        weights = _union([operand for operand in operands if not operand.is_data]).sources
        if weights - self.new:
            self.found.disruptive.update(joint.sources & self.new)
        elif weights and name in (*PRODUCTS, "gather", "dynamic_slice"):
            self.found.before_heads.update(joint.altered_by)
            return joint._replace(is_old=False, altered_by=Paths())
        if not joint.is_old or _appends_features(operation):
            return joint
        added = _union([operand for operand in operands if not operand.is_old])
        if name in _SUMS and added.is_data:  # A new branch beside an old layer is never a head.
            self.found.disruptive.update(added.sources & self.new)
        return joint._replace(altered_by=joint.altered_by | (added.sources & self.new))


def _appends_features(operation: Operation) -> bool:
    """Returns whether an operation concatenates along the last axis, as that of the classes."""
    is_joining = operation.name == "concatenate"
    return is_joining and operation.options["dimension"] == operation.result_type().ndim - 1
