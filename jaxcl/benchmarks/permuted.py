"""Tasks that show the same digits, each with its own fixed order of pixels."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.benchmarks.sources import Dataset, Examples
from jaxcl.layers.tracing import ApplyFn
from jaxcl.methods.base import Task
from jaxcl.training.loop import TaskData

_MEAN, _STD = 0.1307, 0.3081
_VALIDATION_SHARE = 0.1


def cross_entropy(logits: Array, labels: Array) -> Array:
    """The mean softmax cross-entropy of logits (batch, classes) and integer labels (batch,)."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def _permute(key: Array, images: Array) -> Array:
    pixels = images.reshape(len(images), -1)
    permuted = pixels[:, jax.random.permutation(key, pixels.shape[1])]
    return (permuted.astype(jnp.float32) / 255 - _MEAN) / _STD


def permuted_tasks(
    key: Array, dataset: Dataset, apply_fn: ApplyFn, *, count: int, evaluate_on: str
) -> list[Callable[[], TaskData]]:
    """The tasks of Permuted MNIST. The first is permuted too.

    Args:
        key: Draws the permutations.
        dataset: The digits. The first tenth of its training part is held out for validation.
        apply_fn: The model, which is the same for every task.
        count: The number of tasks.
        evaluate_on: "test" or "validation".
    """
    held_out = round(_VALIDATION_SHARE * len(dataset.train.labels))
    if not held_out:
        raise ValueError(f"{len(dataset.train.labels)} training images are too few to split.")
    train = Examples(*(array[held_out:] for array in dataset.train))
    validation = Examples(*(array[:held_out] for array in dataset.train))
    evaluation = {"test": dataset.test, "validation": validation}[evaluate_on]

    def make_data(index: int) -> TaskData:
        def task(examples: Examples) -> Task:
            inputs = _permute(jax.random.fold_in(key, index), examples.images)
            return Task(apply_fn, cross_entropy, inputs, jnp.asarray(examples.labels, jnp.int32))

        return TaskData(task(train), task(evaluation))

    return [functools.partial(make_data, index) for index in range(count)]
