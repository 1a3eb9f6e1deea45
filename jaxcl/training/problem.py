"""One stage of a task, as its steps see it."""

from collections.abc import Callable
from typing import Self

import optax
from flax import struct
from jax import Array

from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Step, StepRule, Task, Variables
from jaxcl.training.schedule import PLAIN_SGD, Descent, Rates

Carry = tuple[PyTree, Variables, optax.OptState]


class Problem(struct.PyTreeNode):
    """All that an epoch needs, and no more, so that it compiles once for each shape of plan.

    Only the fast path has `frames`, which lead back from its coordinates.
    """

    rule: StepRule = struct.field(pytree_node=False)
    descent: Descent = struct.field(pytree_node=False)
    task: Task
    plan: PyTree
    variables: Variables
    opt_state: optax.OptState
    frames: PyTree = None

    @property
    def carry(self) -> Carry:
        """What the steps change."""
        return self.plan, self.variables, self.opt_state

    @property
    def constants(self) -> Self:
        """What else they read."""
        return self.replace(plan=None, variables=None, opt_state=None, frames=None)

    def with_carry(self, carry: Carry) -> Self:
        """The problem after some steps."""
        plan, variables, opt_state = carry
        return self.replace(plan=plan, variables=variables, opt_state=opt_state)


# The way back from a problem to the method's own plan and variables.
Read = Callable[[Problem], tuple[PyTree, Variables]]


def start_problem(
    rule: StepRule, task: Task, plan: PyTree, variables: Variables, descent: Descent = PLAIN_SGD
) -> Problem:
    """A problem with fresh optimizer state."""
    opt_state = rule.optimizer(descent.at(Rates(0.0, 0.0, 0.0))).init(variables)
    return Problem(rule, descent, task, plan, variables, opt_state)


def take_step(
    problem: Problem, rates: Rates, carry: Carry, key: Array, indices: Array
) -> tuple[Carry, Array]:
    """One step on the examples at `indices`. Returns the new carry and the batch's loss."""
    step = Step(key, sharded(problem.task.take(indices)))
    plan, variables, opt_state, loss = problem.rule.take_step(
        problem.descent.at(rates), *carry, step
    )
    return replicated(((plan, variables, opt_state), loss))
