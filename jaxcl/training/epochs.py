"""Splits an epoch into chunks of steps, between which a run can be saved, and runs them."""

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
from jaxcl.training.optimizers import Rates
from jaxcl.training.problem import Carry, Problem, take_step

# A run can be saved only between chunks, so each should take seconds.
_FAST_STEPS, _SLOW_STEPS = 8192, 32
_STREAMED_BYTES = 2**26


class Chunking(NamedTuple):
    """The most steps in a chunk, and whether they are one compiled loop or a call each."""

    steps: int = _FAST_STEPS
    is_looped: bool = True


class Chunk(NamedTuple):
    """The keys (n,) and example indices (n, batch) of some steps, padded after `steps` rows."""

    keys: Array
    batches: Array
    steps: int


_take_step = jax.jit(take_step, donate_argnames="carry")


def choose_chunking(problem: Problem, *, batch_size: int) -> Chunking:
    """Chooses a compiled loop, which reuses memory, unless it would slow down CPU convolutions."""
    if jax.default_backend() != "cpu":
        return Chunking()
    program, _ = trace_program(
        _take_step,
        problem.constants,
        Rates(0.0, 0.0, 0.0),
        problem.carry,
        jax.random.key(0),
        np.zeros(min(batch_size, problem.task.size), np.int32),
    )
    if convolutions := program.find("conv_general_dilated"):
        return Chunking(_SLOW_STEPS, all(map(is_channels_last, convolutions)))
    return Chunking()


@functools.partial(jax.jit, static_argnames=("size", "batch_size"))
def _shuffle(key: Array, size: int, batch_size: int) -> list[tuple[Array, Array]]:
    """Returns the keys and indices of an epoch's full batches, and of a last short one."""
    order_key, *keys = jax.random.split(key, 3)
    full, short = jnp.split(jax.random.permutation(order_key, size), [size - size % batch_size])
    parts = zip(keys, (full.reshape(-1, batch_size), short[None]), strict=True)
    return [(jax.random.split(key, len(part)), part) for key, part in parts if part.size]


@functools.partial(jax.jit, static_argnames="length")
def _cut(whole: tuple[Array, Array], start: int, length: int) -> tuple[Array, Array]:
    places = (start + jnp.arange(length)) % len(whole[0])
    return whole[0][places], whole[1][places]


def chunks(
    key: Array, task: Task, *, batch_size: int, chunking: Chunking, skip: int = 0
) -> Iterator[Chunk]:
    """Yields the chunks of one shuffled pass over the examples, without its first `skip` steps."""
    most = chunking.steps
    if task.is_on_host:
        most = min(most, max(1, _STREAMED_BYTES * task.size // (task.nbytes * batch_size)))
    for whole in _shuffle(key, task.size, batch_size):
        total = len(whole[0])
        for start in range(skip, total, most):
            steps = min(most, total - start)
            length = min(most, total) if _is_padded() else steps
            keys, batches = whole if steps == total else _cut(whole, start, length)
            yield Chunk(keys, batches, steps)
        skip = max(0, skip - total)


def _is_padded() -> bool:
    # Padded chunks share compiled code, but a GPU needs the host to end a loop of unknown length.
    return jax.default_backend() == "cpu"


@jax.jit
def _run_looped(problem: Problem, carry: Carry, chunk: Chunk, rates: Rates) -> tuple[Carry, Array]:
    def step(index: Array, state: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, losses = state
        carry, loss = _take_step(problem, rates, carry, chunk.keys[index], chunk.batches[index])
        return carry, losses.at[index].set(loss)

    steps = chunk.steps if _is_padded() else len(chunk.keys)
    return jax.lax.fori_loop(0, steps, step, (carry, jnp.zeros(len(chunk.keys))))


def _run_singly(problem: Problem, carry: Carry, chunk: Chunk, rates: Rates) -> tuple[Carry, Array]:
    # A copy, because a checkpoint may still be made of the carry that the chunk starts from.
    carry, losses = jax.tree.map(jnp.copy, carry), []
    for key, batch in zip(chunk.keys[: chunk.steps], chunk.batches, strict=False):
        carry, loss = _take_step(problem, rates, carry, key, batch)
        losses.append(loss)
    return carry, jnp.stack(losses)


def run_chunk(
    problem: Problem, chunk: Chunk, *, rates: Rates, chunking: Chunking
) -> tuple[Problem, Array]:
    """Takes a chunk's steps, and returns the new problem and their losses, padded with zeros.

    It does not wait for an accelerator, unless the task is on the host. Then only the chunk moves.
    """
    constants, is_streamed = problem.constants, problem.task.is_on_host
    if is_streamed:
        constants = constants.replace(task=problem.task.take(chunk.batches.ravel()))
        chunk = chunk._replace(batches=jnp.arange(chunk.batches.size).reshape(chunk.batches.shape))
    run = _run_looped if chunking.is_looped else _run_singly
    carry, losses = run(constants, problem.carry, chunk, rates)
    if is_streamed or jax.default_backend() == "cpu":
        jax.block_until_ready((carry, losses))
    return problem.with_carry(carry), losses
