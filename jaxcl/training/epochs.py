"""An epoch, as spans of steps that are each one compiled loop where that pays."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._tracing.products import is_channels_last
from jaxcl._tracing.program import trace_program
from jaxcl.methods.base import Task
from jaxcl.training.problem import Carry, Problem, take_step
from jaxcl.training.schedule import Rates

# A run can be saved only between spans, so each should take seconds.
_FAST_STEPS, _SLOW_STEPS = 8192, 32
_STREAMED_BYTES = 2**26


class Pace(NamedTuple):
    """The most steps in a span, and whether they are one compiled loop or a call each."""

    steps: int = _FAST_STEPS
    is_looped: bool = True


class Span(NamedTuple):
    """Keys (n,) and indices (n, batch), which are padding after the first `steps`."""

    keys: Array
    batches: Array
    steps: int


_take_step = jax.jit(take_step, donate_argnames="carry")


def choose_pace(problem: Problem, *, batch_size: int) -> Pace:
    """A loop keeps its memory from step to step, but on a CPU it slows most convolutions down."""
    if jax.default_backend() != "cpu":
        return Pace()
    program, _ = trace_program(
        _take_step,
        problem.constants,
        Rates(0.0, 0.0, 0.0),
        problem.carry,
        jax.random.key(0),
        np.zeros(min(batch_size, problem.task.size), np.int32),
    )
    if convolutions := program.find("conv_general_dilated"):
        return Pace(_SLOW_STEPS, all(map(is_channels_last, convolutions)))
    return Pace()


@functools.partial(jax.jit, static_argnames=("size", "batch_size"))
def _shuffle(key: Array, size: int, batch_size: int) -> list[tuple[Array, Array]]:
    """The keys and indices of an epoch's full batches, and of a last short one."""
    order_key, *keys = jax.random.split(key, 3)
    full, short = jnp.split(jax.random.permutation(order_key, size), [size - size % batch_size])
    parts = zip(keys, (full.reshape(-1, batch_size), short[None]), strict=True)
    return [(jax.random.split(key, len(part)), part) for key, part in parts if part.size]


@functools.partial(jax.jit, static_argnames="length")
def _cut(whole: tuple[Array, Array], start: int, length: int) -> tuple[Array, Array]:
    places = (start + jnp.arange(length)) % len(whole[0])
    return whole[0][places], whole[1][places]


def spans(key: Array, task: Task, *, batch_size: int, pace: Pace, skip: int = 0) -> Iterator[Span]:
    """An epoch but for its first `skip` steps. It visits every example once, in random order."""
    most = pace.steps
    if task.is_on_host:
        most = min(most, max(1, _STREAMED_BYTES * task.size // (task.nbytes * batch_size)))
    for whole in _shuffle(key, task.size, batch_size):
        total = len(whole[0])
        for start in range(skip, total, most):
            steps = min(most, total - start)
            length = min(most, total) if _is_padded() else steps
            keys, batches = whole if steps == total else _cut(whole, start, length)
            yield Span(keys, batches, steps)
        skip = max(0, skip - total)


def _is_padded() -> bool:
    """Padded spans share their code, but a GPU needs the host to end a loop of unknown length."""
    return jax.default_backend() == "cpu"


@jax.jit
def _run_looped(problem: Problem, span: Span, rates: Rates) -> tuple[Carry, Array]:
    def step(index: Array, state: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, losses = state
        carry, loss = _take_step(
            problem.constants, rates, carry, span.keys[index], span.batches[index]
        )
        return carry, losses.at[index].set(loss)

    steps = span.steps if _is_padded() else len(span.keys)
    return jax.lax.fori_loop(0, steps, step, (problem.carry, jnp.zeros(len(span.keys))))


def _run_singly(problem: Problem, span: Span, rates: Rates) -> tuple[Carry, Array]:
    # A copy, because a checkpoint may still be made of the carry that the span starts from.
    carry, losses = jax.tree.map(jnp.copy, problem.carry), []
    for key, batch in zip(span.keys[: span.steps], span.batches, strict=False):
        carry, loss = _take_step(problem.constants, rates, carry, key, batch)
        losses.append(loss)
    return carry, jnp.stack(losses)


def run_span(problem: Problem, span: Span, *, rates: Rates, pace: Pace) -> tuple[Problem, Array]:
    """Returns the new problem and each step's loss, which may be padded with zeros.

    It does not wait for an accelerator, unless the task is on the host. Then only the span moves.
    """
    loaded, is_streamed = problem, problem.task.is_on_host
    if is_streamed:
        loaded = problem.replace(task=problem.task.take(span.batches.ravel()))
        span = span._replace(batches=jnp.arange(span.batches.size).reshape(span.batches.shape))
    carry, losses = (_run_looped if pace.is_looped else _run_singly)(loaded, span, rates)
    if is_streamed or jax.default_backend() == "cpu":
        jax.block_until_ready((carry, losses))
    return problem.with_carry(carry), losses
