"""An epoch, as spans of steps that are compiled with `scan` where that pays."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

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

# A run can be saved only between spans, so each should take seconds.
_SCANNED_STEPS, _SINGLE_STEPS = 8192, 32
_STREAMED_BYTES = 2**26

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

    def with_carry(self, carry: Carry) -> Self:
        """The problem after some steps."""
        plan, variables, opt_state = carry
        return self.replace(plan=plan, variables=variables, opt_state=opt_state)


def start_problem(
    rule: StepRule, task: Task, plan: PyTree, variables: Variables, descent: Descent = PLAIN_SGD
) -> Problem:
    """A problem with fresh optimizer state."""
    opt_state = rule.optimizer(descent.at(Rates(0.0, 0.0, 0.0))).init(variables)
    return Problem(rule, descent, task, plan, variables, opt_state)


def _take_step(
    problem: Problem, rates: Rates, carry: Carry, drawn: tuple[Array, Array]
) -> tuple[Carry, Array]:
    step = Step(drawn[0], problem.task.take(drawn[1]))
    plan, variables, opt_state, loss = problem.rule.take_step(
        problem.descent.at(rates), *carry, step
    )
    return (plan, variables, opt_state), loss


class Span(NamedTuple):
    """Steps that are taken without a look at the loss: keys (steps,) and indices (steps, batch)."""

    keys: Array
    batches: Array


@jax.jit
def _run_scanned(problem: Problem, span: Span, rates: Rates) -> tuple[Carry, Array]:
    return jax.lax.scan(functools.partial(_take_step, problem, rates), problem.carry, span)


_take_one_step = jax.jit(_take_step, donate_argnames="carry")


def _run_singly(problem: Problem, span: Span, rates: Rates) -> tuple[Carry, list[Array]]:
    """`_run_scanned` with one compiled call for each step."""
    carry, losses = jax.tree.map(jnp.copy, problem.carry), []
    fixed = problem.replace(plan=None, variables=None, opt_state=None, frames=None)
    for drawn in zip(span.keys, np.asarray(span.batches), strict=True):
        carry, loss = _take_one_step(fixed, rates, carry, drawn)
        losses.append(loss)
    return carry, losses


@functools.partial(jax.jit, static_argnames=("size", "batch_size"))
def _shuffle(key: Array, size: int, batch_size: int) -> list[Span]:
    """The full batches of an epoch, and a last short one."""
    order_key, *keys = jax.random.split(key, 3)
    full, short = jnp.split(jax.random.permutation(order_key, size), [size - size % batch_size])
    parts = zip(keys, (full.reshape(-1, batch_size), short[None]), strict=True)
    return [Span(jax.random.split(key, len(part)), part) for key, part in parts if part.size]


@functools.partial(jax.jit, static_argnames="length")
def _cut(span: Span, start: int, length: int) -> Span:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, length), span)


def suits_scan(params: PyTree, task: Task) -> bool:
    """False for convolutions on a CPU, which XLA runs ten times slower inside a loop."""
    program, _ = trace_program(task.apply_fn, params, task.inputs)
    return not (jax.default_backend() == "cpu" and program.uses("conv_general_dilated"))


def spans(key: Array, task: Task, *, batch_size: int, scan: bool, skip: int = 0) -> Iterator[Span]:
    """An epoch but for its first `skip` steps. It visits every example once, in random order."""
    most = _SCANNED_STEPS if scan else _SINGLE_STEPS
    if task.is_on_host:
        most = min(most, max(1, _STREAMED_BYTES * task.size // (task.nbytes * batch_size)))
    for whole in _shuffle(key, task.size, batch_size):
        steps = len(whole.batches)
        for start in range(skip, steps, most):
            length = min(most, steps - start)
            yield whole if length == steps else _cut(whole, start, length)
        skip = max(0, skip - steps)


def run_span(
    problem: Problem, span: Span, *, rates: Rates, scan: bool
) -> tuple[Problem, np.ndarray]:
    """Returns the new problem and each step's loss. Of a task on the host, only the span moves."""
    loaded = problem
    if problem.task.is_on_host:
        loaded = problem.replace(task=problem.task.take(span.batches.ravel()))
        span = span._replace(batches=jnp.arange(span.batches.size).reshape(span.batches.shape))
    carry, losses = (_run_scanned if scan else _run_singly)(loaded, span, rates)
    return problem.with_carry(carry), np.asarray(jax.device_get(losses), np.float64)
