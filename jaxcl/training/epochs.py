"""An epoch of SGD, compiled with `scan`."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxcl.layers.layout import PyTree
from jaxcl.methods.base import Step, StepRule, Task, Variables


class Problem(struct.PyTreeNode):
    """All that an epoch needs, and no more, so that it compiles once for each shape of plan."""

    rule: StepRule = struct.field(pytree_node=False)
    task: Task
    plan: PyTree
    variables: Variables
    opt_state: optax.OptState


def start_problem(rule: StepRule, task: Task, plan: PyTree, variables: Variables) -> Problem:
    """A problem with fresh optimizer state."""
    return Problem(rule, task, plan, variables, rule.optimizer(optax.sgd(0.0)).init(variables))


@jax.jit
def _run_batches(
    problem: Problem, key: Array, batches: Array, learning_rate: float
) -> tuple[tuple[PyTree, Variables, optax.OptState], Array]:
    def take_step(
        carry: tuple[PyTree, Variables, optax.OptState], drawn: tuple[Array, Array]
    ) -> tuple[tuple[PyTree, Variables, optax.OptState], Array]:
        step = Step(drawn[0], problem.task.take(drawn[1]))
        plan, variables, opt_state, loss = problem.rule.take_step(
            optax.sgd(learning_rate), *carry, step
        )
        return (plan, variables, opt_state), loss

    start = (problem.plan, problem.variables, problem.opt_state)
    end, losses = jax.lax.scan(take_step, start, (jax.random.split(key, len(batches)), batches))
    return end, jnp.sum(losses) * batches.shape[1]


@functools.partial(jax.jit, static_argnames=("size", "batch_size"))
def _shuffle(key: Array, size: int, batch_size: int) -> list[tuple[Array, Array]]:
    """A key and indices (steps, batch) for the full batches, and for a last short one."""
    order_key, *keys = jax.random.split(key, 3)
    full, short = jnp.split(jax.random.permutation(order_key, size), [size - size % batch_size])
    parts = zip(keys, (full.reshape(-1, batch_size), short[None]), strict=True)
    return [(key, batches) for key, batches in parts if batches.size]


def run_epoch(
    key: Array, problem: Problem, *, batch_size: int, learning_rate: float
) -> tuple[Problem, float]:
    """Visits every example once, in random order. Returns the new problem and the mean loss."""
    total = 0.0
    for batch_key, batches in _shuffle(key, problem.task.size, batch_size):
        (plan, variables, opt_state), loss = _run_batches(
            problem, batch_key, batches, learning_rate
        )
        problem = problem.replace(plan=plan, variables=variables, opt_state=opt_state)
        total += float(loss)
    return problem, total / problem.task.size
