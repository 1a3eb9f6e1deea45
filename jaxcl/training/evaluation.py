"""A model's loss and accuracy on held-out examples."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.layers.layout import PyTree
from jaxcl.methods.base import Task


def check_classification(params: PyTree, task: Task) -> None:
    """Raises unless the task has examples, logits and a label for each."""
    batch = jax.eval_shape(task.take, jnp.arange(task.size))
    logits = jax.eval_shape(task.apply_fn, params, batch.inputs)
    if not task.size or (logits.ndim, task.labels.shape) != (2, logits.shape[:1]):
        raise ValueError(
            "A task needs logits (n, classes) and integer labels (n,) with n > 0, got "
            f"{logits.shape} and {task.labels.shape}."
        )


@jax.jit
def _score(params: PyTree, task: Task, indices: Array) -> tuple[Array, Array]:
    batch = task.take(indices)
    logits = task.apply_fn(params, batch.inputs)
    correct = jnp.sum(jnp.argmax(logits, axis=-1) == batch.labels)
    return len(indices) * task.loss_fn(logits, batch.labels), correct


def evaluate(key: Array, params: PyTree, task: Task, *, batch_size: int) -> tuple[float, float]:
    """The mean loss and the accuracy in percent, over shuffled batches."""
    order = np.asarray(jax.random.permutation(key, task.size))
    batches = np.split(order, range(batch_size, task.size, batch_size))
    scores = [_score(params, task, indices) for indices in batches]
    losses, counts = zip(*jax.device_get(scores), strict=True)
    return float(sum(losses)) / task.size, 100 * int(sum(counts)) / task.size
