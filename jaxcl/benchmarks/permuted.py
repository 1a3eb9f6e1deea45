"""Tasks that show the same examples, each with its own fixed order of pixels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._data.dataset import Dataset, Examples
from jaxcl._data.labels import Label
from jaxcl._networks.architectures import MLP
from jaxcl._networks.layers import cross_entropy
from jaxcl._utils.pytrees import PyTree
from jaxcl.benchmarks.scenario import Colours, Reading
from jaxcl.methods.base import Task
from jaxcl.training.progress import TaskData

_VALIDATION_SHARE = 0.1
# Larger data is permuted in parts, and stays on the host.
_MOST_NUMBERS_AT_ONCE = 2**26


@functools.partial(jax.jit, static_argnames="colours")
def _permute(key: Array, images: Array, colours: Colours) -> Array:
    mean, std = (part[0] if len(part) == 1 else np.array(part, np.float32) for part in colours)
    pixels = ((images.astype(jnp.float32) / 255 - mean) / std).reshape(len(images), -1)
    return pixels[:, jax.random.permutation(key, pixels.shape[1])]


@dataclasses.dataclass(frozen=True)
class _Model:
    """An `apply_fn` that is equal for equal networks, so that compiled code is reused."""

    network: MLP

    def __call__(self, params: PyTree, inputs: Array) -> PyTree:
        return self.network.apply({"params": params}, inputs)


@dataclasses.dataclass(frozen=True)
class _PermutingModel:
    """An `apply_fn` on raw images, each with the data of the task's key."""

    model: _Model
    colours: Colours

    def __call__(self, params: PyTree, inputs: tuple[Array, Array]) -> PyTree:
        images, keys = inputs
        return self.model(params, _permute(jax.random.wrap_key_data(keys[0]), images, self.colours))


@dataclasses.dataclass(frozen=True)
class Permuted:
    """The `Scenario` in which all tasks share one head, and each has its own permutation.

    Attributes:
        network: The network.
        key_data: The numbers of the key that draws the permutations.
        colours: How inputs are normalised.
        shared: The classes and the inputs' form, which are those of every task.
    """

    network: MLP
    key_data: tuple[int, ...]
    colours: Colours
    shared: Reading

    def reading(self, index: int) -> Reading:
        """Every task's classes and form."""
        return self.shared

    def with_task(self, index: int, classes: tuple[Label, ...]) -> Self:
        """This scenario, in which there is a task for every index already."""
        return self

    def init(self, key: Array) -> PyTree:
        """The initial parameters."""
        example = jnp.zeros((1, np.prod(self.shared.form.shape)), jnp.float32)
        return jax.jit(self.network.init)(key, example)["params"]

    def _key(self, index: int) -> Array:
        key = jax.random.wrap_key_data(jnp.asarray(np.array(self.key_data, np.uint32)))
        return jax.random.fold_in(key, index)

    def held_out(self, index: int, examples: Examples) -> Task:
        """Like `task`, but it permutes each batch when it is used, and so holds no copy."""
        keys = np.broadcast_to(
            jax.random.key_data(self._key(index)), (len(examples.labels), len(self.key_data))
        )
        model, labels = _PermutingModel(_Model(self.network), self.colours), examples.labels
        return Task(model, cross_entropy, (examples.images, keys), labels)  # type: ignore[arg-type]

    def task(self, index: int, examples: Examples) -> Task:
        """The examples under the permutation of task `index`. The first task has one too."""
        permute = functools.partial(_permute, self._key(index), colours=self.colours)
        images, labels = examples.images, examples.labels.astype(np.int32)
        if images.size <= _MOST_NUMBERS_AT_ONCE:
            return Task(_Model(self.network), cross_entropy, permute(images), jnp.asarray(labels))
        parts = np.array_split(images, min(len(images), 1 + images.size // _MOST_NUMBERS_AT_ONCE))
        inputs = np.concatenate([np.asarray(permute(part)) for part in parts])
        return Task(_Model(self.network), cross_entropy, inputs, labels)  # type: ignore[arg-type]


def permuted_tasks(
    scenario: Permuted, dataset: Dataset, *, count: int, evaluate_on: str
) -> list[Callable[[], TaskData]]:
    """The tasks of Permuted MNIST, or of any data.

    Args:
        scenario: Permutes the examples.
        dataset: The examples. The first tenth of its training part is held out for validation.
        count: The number of tasks.
        evaluate_on: "test" or "validation".
    """
    held_out = round(_VALIDATION_SHARE * len(dataset.train.labels))
    if not held_out:
        raise ValueError(f"{len(dataset.train.labels)} training examples are too few to split.")
    train = Examples(*(array[held_out:] for array in dataset.train))
    validation = Examples(*(array[:held_out] for array in dataset.train))
    evaluation = {"test": dataset.test, "validation": validation}[evaluate_on]

    def make_data(index: int) -> TaskData:
        return TaskData(scenario.task(index, train), scenario.held_out(index, evaluation))

    return [functools.partial(make_data, index) for index in range(count)]
