"""An epoch, compiled with `scan` where that pays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxcl.layers.layout import PyTree
from jaxcl.layers.program import trace_program
from jaxcl.methods.base import Step, StepRule, Task, Variables
from jaxcl.training.schedule import PLAIN_SGD, Descent, Rates


class Problem(struct.PyTreeNode):
    """All that an epoch needs, and no more, so that it compiles once for each shape of plan."""

    rule: StepRule = struct.field(pytree_node=False)
    descent: Descent = struct.field(pytree_node=False)
    task: Task
    plan: PyTree
    variables: Variables
    opt_state: optax.OptState


def start_problem(
    rule: StepRule, task: Task, plan: PyTree, variables: Variables, descent: Descent = PLAIN_SGD
) -> Problem:
    """A problem with fresh optimizer state."""
    opt_state = rule.optimizer(descent.at(Rates(0.0, 0.0, 0.0))).init(variables)
    return Problem(rule, descent, task, plan, variables, opt_state)


_Carry = tuple[PyTree, Variables, optax.OptState]


def _take_step(
    problem: Problem, rates: Rates, carry: _Carry, drawn: tuple[Array, Array]
) -> tuple[_Carry, Array]:
    step = Step(drawn[0], problem.task.take(drawn[1]))
    plan, variables, opt_state, loss = problem.rule.take_step(
        problem.descent.at(rates), *carry, step
    )
    return (plan, variables, opt_state), loss


@jax.jit
def _run_batches(
    problem: Problem, key: Array, batches: Array, rates: Rates
) -> tuple[_Carry, Array]:
    start, keys = (
        (problem.plan, problem.variables, problem.opt_state),
        jax.random.split(key, len(batches)),
    )
    end, losses = jax.lax.scan(
        functools.partial(_take_step, problem, rates), start, (keys, batches)
    )
    return end, jnp.sum(losses) * batches.shape[1]


_take_one_step = jax.jit(_take_step, donate_argnames="carry")


def _run_singly(problem: Problem, key: Array, batches: Array, rates: Rates) -> tuple[_Carry, Array]:
    """`_run_batches` with one compiled call for each step."""
    carry, losses = jax.tree.map(jnp.copy, (problem.plan, problem.variables, problem.opt_state)), []
    fixed = problem.replace(plan=None, variables=None, opt_state=None)
    for drawn in zip(jax.random.split(key, len(batches)), np.asarray(batches), strict=True):
        carry, loss = _take_one_step(fixed, rates, carry, drawn)
        losses.append(loss)
    return carry, jnp.sum(jnp.stack(losses)) * batches.shape[1]


@functools.partial(jax.jit, static_argnames=("size", "batch_size"))
def _shuffle(key: Array, size: int, batch_size: int) -> list[tuple[Array, Array]]:
    """A key and indices (steps, batch) for the full batches, and for a last short one."""
    order_key, *keys = jax.random.split(key, 3)
    full, short = jnp.split(jax.random.permutation(order_key, size), [size - size % batch_size])
    parts = zip(keys, (full.reshape(-1, batch_size), short[None]), strict=True)
    return [(key, batches) for key, batches in parts if batches.size]


def suits_scan(params: PyTree, task: Task) -> bool:
    """False for convolutions on a CPU, which XLA runs ten times slower inside a loop."""
    program, _ = trace_program(task.apply_fn, params, task.inputs)
    return not (jax.default_backend() == "cpu" and program.uses("conv_general_dilated"))


def run_epoch(
    key: Array, problem: Problem, *, batch_size: int, rates: Rates, scan: bool = True
) -> tuple[Problem, float]:
    """Visits every example once, in random order. Returns the new problem and the mean loss."""
    total, run = 0.0, _run_batches if scan else _run_singly
    for batch_key, batches in _shuffle(key, problem.task.size, batch_size):
        (plan, variables, opt_state), loss = run(problem, batch_key, batches, rates)
        problem = problem.replace(plan=plan, variables=variables, opt_state=opt_state)
        total += float(loss)
    return problem, total / problem.task.size
