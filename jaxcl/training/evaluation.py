"""Measures a model's loss and accuracy on held-out examples."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.pytrees import PyTree
from jaxcl._utils.shuffling import permutation
from jaxcl.methods.base import Task


def check_classification(params: PyTree, task: Task, *, name: str) -> None:
    """Raises unless the task has examples, logits, and a label among them for each."""
    batch = jax.eval_shape(Task.take, task, np.arange(task.size))
    logits = jax.eval_shape(task.apply_fn, params, batch.inputs)
    if not task.size or (logits.ndim, task.labels.shape) != (2, logits.shape[:1]):
        raise ValueError(
            f"{name} needs logits (n, classes) and integer labels (n,) with n > 0, got "
            f"{logits.shape} and {task.labels.shape}."
        )
    # JAX does not check indices, so such a label would be learnt as another, or as NaN.
    if (outside := np.setdiff1d(task.labels, np.arange(logits.shape[1]))).size:
        raise ValueError(
            f"{name} has the label {outside[0]}, but its classes are 0 to {logits.shape[1] - 1}."
        )


@jax.jit
def _logits(params: PyTree, batch: Task) -> Array:
    return replicated(batch.apply_fn(params, sharded(batch.inputs)))


@jax.jit
def _score(params: PyTree, batch: Task) -> tuple[Array, Array]:
    logits = _logits(params, batch)
    correct = jnp.sum(jnp.argmax(logits, axis=-1) == batch.labels)
    return batch.size * batch.loss_fn(logits, batch.labels), correct


def evaluate(key: Array, params: PyTree, task: Task, *, batch_size: int) -> tuple[float, float]:
    """Returns the mean loss and the accuracy in percent, over shuffled batches."""
    order = permutation(key, task.size)
    batches = np.split(order, range(batch_size, task.size, batch_size))
    scores = [_score(params, task.take(indices)) for indices in batches]
    losses, counts = zip(*jax.device_get(jax.block_until_ready(scores)), strict=True)
    return float(sum(losses)) / task.size, 100 * int(sum(counts)) / task.size


def compute_logits(key: Array, params: PyTree, task: Task, *, batch_size: int) -> np.ndarray:
    """Returns the logits in the task's order. Batches are shuffled and full, for batch norm."""
    order = permutation(key, task.size)
    size = min(batch_size, task.size)
    batches = np.resize(order, (-(-task.size // size), size))
    logits = [_logits(params, task.take(indices)) for indices in batches]
    return np.concatenate(jax.block_until_ready(logits))[np.argsort(order)]
