"""The optimisation problem of one stage of a task, and one step on it."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import optax
from flax import struct
from jax import Array

from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.methods.base import Step, StepRule, Task, Variables
from jaxcl.training.optimizers import OptimizerSettings, Rates

Carry = tuple[PyTree, Any, optax.OptState]

_PLAIN_SGD, _ANY_RATES = OptimizerSettings(), Rates(1.0, 1.0, 1.0)


class Problem(struct.PyTreeNode):
    """What the steps of a stage read and change. They compile once for each shape of it."""

    rule: StepRule = struct.field(pytree_node=False)
    optimizer: OptimizerSettings = struct.field(pytree_node=False)
    task: Task
    plan: PyTree
    variables: Any
    opt_state: optax.OptState

    @classmethod
    def start(
        cls,
        rule: StepRule,
        task: Task,
        plan: PyTree,
        variables: Any,
        optimizer: OptimizerSettings = _PLAIN_SGD,
        rates: Rates = _ANY_RATES,
        **fields: Any,
    ) -> Self:
        """Returns a problem with a fresh optimizer state."""
        opt_state = rule.optimizer(optimizer.at(rates)).init(variables)
        return cls(rule, optimizer, task, plan, variables, opt_state, **fields)

    @property
    def carry(self) -> Carry:
        """The parts that the steps change."""
        return self.plan, self.variables, self.opt_state

    @property
    def constants(self) -> "Problem":
        """The other parts that the steps read."""
        return Problem(self.rule, self.optimizer, self.task, None, None, None)

    def with_carry(self, carry: Carry) -> Self:
        """Returns the problem after some steps."""
        plan, variables, opt_state = carry
        return self.replace(plan=plan, variables=variables, opt_state=opt_state)

    def read(self) -> tuple[PyTree, Variables]:
        """Returns the method's plan and variables as they are now."""
        return self.plan, self.variables

    def saved_arrays(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold to resume these steps, by its stored name."""
        return leaves_by_path({"carry": self.carry})

    def restore(self, arrays: Mapping[str, Any]) -> Self:
        """Returns the problem with the values of an earlier `saved_arrays()`."""
        leaves = [arrays[name] for name in self.saved_arrays()]
        return self.with_carry(jax.tree.unflatten(jax.tree.structure(self.carry), leaves))


def take_step(
    problem: Problem, rates: Rates, carry: Carry, key: Array, indices: Array
) -> tuple[Carry, Array]:
    """Takes one step on the examples at `indices`, and returns the new carry and their loss."""
    step = Step(key, sharded(problem.task.take(indices)))
    plan, variables, opt_state, loss = problem.rule.take_step(
        problem.optimizer.at(rates), *carry, step
    )
    return replicated(((plan, variables, opt_state), loss))
