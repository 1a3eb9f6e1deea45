"""The scenario in which all tasks have the same examples, with their pixels in another order."""

import dataclasses
import functools
import math
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._data.dataset import Examples
from jaxcl._data.labels import Label
from jaxcl._networks.architectures import MLP
from jaxcl._networks.layers import apply_in_training, cross_entropy
from jaxcl._scenarios.scenario import Normalization, TaskSpec
from jaxcl._tracing.model import ApplyFn
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Task, TrainFn

# Larger data is permuted in parts, and stays on the host.
_MAX_VALUES_ON_DEVICE = 2**26


@functools.partial(jax.jit, static_argnames="normalization")
def _permute(key: Array, images: Array, normalization: Normalization) -> Array:
    mean, std = (v[0] if len(v) == 1 else np.array(v, np.float32) for v in normalization)
    pixels = ((images.astype(jnp.float32) / 255 - mean) / std).reshape(len(images), -1)
    return pixels[:, jax.random.permutation(key, pixels.shape[1])]


@functools.cache
def _apply_fn(network: nn.Module) -> ApplyFn:
    """Returns the same `apply_fn` for equal networks, so that compiled code is reused."""
    if isinstance(network, MLP):  # Stored runs have its parameters without their collection.
        return lambda params, inputs: network.apply({"params": params}, inputs)
    return lambda variables, inputs: network.apply(variables, inputs)


@functools.cache
def _train_fn(network: nn.Module) -> TrainFn | None:
    if isinstance(network, MLP):
        return None
    return lambda variables, inputs, key, frozen: apply_in_training(
        network, variables, inputs, key=key, frozen=frozen
    )


@functools.cache
def _permuting_apply_fn(network: nn.Module, normalization: Normalization) -> ApplyFn:
    """Returns an `apply_fn` that takes raw images and their task's key, and permutes them."""

    def apply_fn(params: PyTree, inputs: tuple[Array, Array]) -> PyTree:
        images, keys = inputs
        key = jax.random.wrap_key_data(keys[0])
        return _apply_fn(network)(params, _permute(key, images, normalization))

    return apply_fn


@dataclasses.dataclass(frozen=True)
class Permuted:
    """The `Scenario` in which all tasks share one head, and each has its own permutation.

    Attributes:
        network: The network.
        key_data: The raw data of the random key from which the permutations are drawn.
        normalization: The statistics by which inputs are normalised.
        shared_spec: The classes and the input form of every task.
    """

    network: nn.Module
    key_data: tuple[int, ...]
    normalization: Normalization
    shared_spec: TaskSpec

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the network's input."""
        return (math.prod(self.shared_spec.form.shape),)

    def spec(self, index: int) -> TaskSpec:
        """Returns the classes and the input form, which all tasks share."""
        return self.shared_spec

    def own_logits(self, index: int) -> slice:
        """Returns all logits for the first task, and none for a later one."""
        return slice(0, 0 if index else len(self.shared_spec.classes))

    def with_task(self, index: int, classes: tuple[Label, ...]) -> Self:
        """Returns this scenario unchanged, since it defines a permutation for every index."""
        return self

    def init(self, key: Array) -> PyTree:
        """Returns the network's initial parameters."""
        example = np.zeros((1, *self.shape), np.float32)
        variables = quick_jit(self.network.init)(key, example)
        return variables["params"] if isinstance(self.network, MLP) else variables

    def _key(self, index: int) -> Array:
        key = jax.random.wrap_key_data(jax.device_put(np.array(self.key_data, np.uint32)))
        return jax.random.fold_in(key, index)

    def evaluation_task(self, index: int, examples: Examples) -> Task:
        """Builds a task that permutes each batch when it is used, and so copies no images."""
        key_data, labels = jax.random.key_data(self._key(index)), examples.labels
        keys = np.broadcast_to(key_data, (len(labels), len(key_data)))
        model = _permuting_apply_fn(self.network, self.normalization)
        return Task(model, cross_entropy, (examples.images, keys), labels)  # type: ignore[arg-type]

    def task(self, index: int, examples: Examples) -> Task:
        """Builds task `index` by permuting the examples. The first task is permuted too."""
        permute = functools.partial(_permute, self._key(index), normalization=self.normalization)
        images, labels = examples.images, examples.labels.astype(np.int32)
        make = functools.partial(Task, _apply_fn(self.network), cross_entropy)
        train_fn = _train_fn(self.network)
        if images.size <= _MAX_VALUES_ON_DEVICE:
            return make(permute(images), jax.device_put(labels), train_fn)
        parts = np.array_split(images, min(len(images), 1 + images.size // _MAX_VALUES_ON_DEVICE))
        inputs = np.concatenate([np.asarray(permute(part)) for part in parts])
        return make(inputs, labels, train_fn)  # type: ignore[arg-type]
