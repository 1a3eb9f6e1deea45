"""Splits an epoch into chunks of steps, between which a run can be saved, and runs them."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._tracing.products import is_channels_last
from jaxcl._tracing.program import trace_program
from jaxcl._utils.shuffling import padded_size, permutation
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


def pad_examples(task: Task, *, batch_size: int) -> Task:
    """Repeats a small task's examples up to a power of two, so that tasks share their steps' code.

    No step reads the added examples. A large task is not worth the copy, since it trains for long.
    """
    if task.is_on_host or task.size < batch_size or task.nbytes > _STREAMED_BYTES:
        return task
    return task.take(np.arange(padded_size(task.size, at_least=256)) % task.size)


@functools.partial(jax.jit, static_argnames="steps")
def _epoch_keys(key: Array, steps: int) -> tuple[Array, Array]:
    """Returns the key of the order, and the data of `steps` keys for full and for short batches."""
    keys = jax.random.split(key, 3)
    return keys[0], jax.random.key_data(jax.vmap(lambda k: jax.random.split(k, steps))(keys[1:]))


def chunks(
    key: Array, task: Task, *, batch_size: int, chunking: Chunking, skip: int = 0
) -> Iterator[Chunk]:
    """Yields the chunks of one shuffled pass over the examples, without its first `skip` steps.

    A last short batch is a chunk of its own. Chunks are cut with NumPy, which compiles nothing.
    """
    most = chunking.steps
    if task.is_on_host:
        most = min(most, max(1, _STREAMED_BYTES * task.size // (task.nbytes * batch_size)))
    order_key, key_data = _epoch_keys(key, padded_size(task.size // batch_size))
    full, short = np.split(
        permutation(order_key, task.size), [task.size // batch_size * batch_size]
    )
    parts = (full.reshape(-1, batch_size), short[None])
    for step_keys, batches in zip(np.asarray(key_data), parts, strict=True):
        total = len(batches) if batches.size else 0
        for start in range(skip, total, most):
            steps = min(most, total - start)
            length = min(most, padded_size(total, at_least=_SLOW_STEPS)) if _is_padded() else steps
            rows = (start + np.arange(length)) % total
            keys = jax.device_put(step_keys[rows])
            keys = jax.random.wrap_key_data(keys, impl=jax.random.key_impl(key))
            yield Chunk(keys, jax.device_put(batches[rows]), steps)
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
    for key, batch in itertools.islice(zip(chunk.keys, chunk.batches, strict=True), chunk.steps):
        carry, loss = _take_step(problem, rates, carry, key, batch)
        losses.append(loss)
    return carry, jnp.stack(losses + [np.float32(0)] * (len(chunk.keys) - chunk.steps))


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
