"""Measures a model's loss, and its accuracy or another metric, on held-out examples."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.pytrees import PyTree
from jaxcl._utils.shuffling import padded_size, permutation
from jaxcl.errors import InputError
from jaxcl.methods.base import Task

# (outputs, labels) -> a number, or one for each example.
Metric = Callable[[Any, np.ndarray], Any]


@jax.jit
def _outputs(params: PyTree, batch: Task) -> PyTree:
    return replicated(batch.apply_fn(params, sharded(batch.inputs)))


@jax.jit(static_argnames="counts_correct")
def _score(
    params: PyTree, batch: Task, size: int | None, counts_correct: bool
) -> tuple[Array, Array]:
    """Returns the summed loss and the correct count, of all examples or of the first `size`."""
    outputs = _outputs(params, batch)
    is_correct = jnp.argmax(outputs, axis=-1) == batch.labels if counts_correct else False
    if size is None:
        return batch.size * batch.loss_fn(outputs, batch.labels), jnp.sum(is_correct)
    is_counted = jnp.arange(batch.size) < size
    losses = jax.vmap(batch.loss_fn)(outputs[:, None], batch.labels[:, None])
    return jnp.sum(losses, where=is_counted), jnp.sum(is_correct & is_counted)


def evaluate(
    key: Array, params: PyTree, task: Task, *, batch_size: int, counts_correct: bool = True
) -> tuple[float, float]:
    """Returns the mean loss, and the accuracy in percent or else 0, over shuffled batches."""

    def score(rows: np.ndarray) -> tuple[Array, Array]:
        # Padded batches share compiled code, but would change a model's batch statistics.
        if not task.is_per_example:
            return _score(params, task.take(rows), None, counts_correct)
        padded = np.resize(rows, min(batch_size, padded_size(task.size, at_least=256)))
        return _score(params, task.take(padded), len(rows), counts_correct)

    batches = np.split(permutation(key, task.size), range(batch_size, task.size, batch_size))
    scores = jax.block_until_ready(list(map(score, batches)))
    losses, counts = zip(*jax.device_get(scores), strict=True)
    return float(sum(losses)) / task.size, 100 * int(sum(counts)) / task.size


def compute_outputs(key: Array, params: PyTree, task: Task, *, batch_size: int) -> Any:
    """Returns the outputs in the task's order. Batches are shuffled and full, for batch norm."""
    order = permutation(key, task.size)
    size = min(batch_size, task.size)
    batches = np.resize(order, (-(-task.size // size), size))
    outputs = jax.block_until_ready([_outputs(params, task.take(rows)) for rows in batches])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[np.argsort(order)], *outputs)


def apply_metric(
    key: Array, params: PyTree, task: Task, *, metric: Metric, batch_size: int
) -> float:
    """Applies the metric to all outputs at once, so that it need not be a mean over examples."""
    outputs = compute_outputs(key, params, task, batch_size=batch_size)
    values = np.asarray(metric(outputs, np.asarray(task.labels)), np.float64)
    if values.shape not in ((), (task.size,), task.labels.shape):
        raise InputError(
            f"The metric must return a number, or one for each example, but gave the shape "
            f"{values.shape}. The outputs are {jax.tree.map(np.shape, outputs)} and the labels "
            f"{task.labels.shape}."
        )
    return float(values.mean())
