"""The scenario in which each task has its own classes and its own output head."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._data.dataset import Examples
from jaxcl._data.labels import Label
from jaxcl._networks.architectures import PER_EXAMPLE_NETWORKS
from jaxcl._networks.layers import apply_in_training, cross_entropy
from jaxcl._scenarios.scenario import Normalization, TaskSpec
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods.base import Task

_CROP_PADDING = 4
# The logit of a class that a task does not have. −∞ would make gradients NaN.
MASKED_LOGIT = -1e30


class Batch(NamedTuple):
    """Images (n, height, width, channels) or features, and the index (n,) of each one's task."""

    images: Array
    task: Array


@dataclasses.dataclass(frozen=True)
class Classifier:
    """An `apply_fn` that normalises raw inputs and applies a network with a head for each task.

    Attributes:
        network: Maps normalised inputs and their tasks' indices to logits.
        normalizations: The statistics by which each task's inputs are normalised.
        counts: The number of classes of each task, or () if every task uses all its logits.
    """

    network: nn.Module
    normalizations: tuple[Normalization, ...]
    counts: tuple[int, ...] = ()
    needs_task_id: ClassVar[bool] = True

    @classmethod
    def for_tasks(
        cls, network: Any, norms: tuple[Normalization, ...], specs: Sequence[TaskSpec]
    ) -> Self:
        """Returns a classifier with enough heads and logits for the tasks. Heads never shrink."""
        counts = tuple(len(spec.classes) for spec in specs)
        # A single head is not traced as a lookup table, so no second one could be added later.
        network = network.clone(
            tasks=max(network.tasks, len(counts), 2), classes=max(network.classes, *counts)
        )
        return cls(network, norms, counts if min(counts) < network.classes else ())

    @property
    def is_per_example(self) -> bool:
        """Whether an example's logits are known not to depend on the rest of its batch."""
        return isinstance(self.network, PER_EXAMPLE_NETWORKS)

    def _arguments(self, batch: Batch) -> tuple[Array, Array]:
        statistics = jnp.array(self.normalizations, jnp.float32)[batch.task]
        mean, std = jnp.expand_dims(statistics.swapaxes(0, 1), range(2, batch.images.ndim))
        return (batch.images.astype(jnp.float32) / 255 - mean) / std, batch.task

    def _mask_unused_classes(self, logits: Array, batch: Batch) -> Array:
        if not self.counts:
            return logits
        is_own = jnp.arange(logits.shape[-1]) < jnp.array(self.counts)[batch.task, None]
        return jnp.where(is_own, logits, MASKED_LOGIT)

    def init(self, key: Array, batch: Batch) -> PyTree:
        """Returns the initial variables: the parameters, and any running statistics."""
        return self.network.init(key, *self._arguments(batch))

    def __call__(self, variables: PyTree, batch: Batch) -> Array:
        """Returns the logits in evaluation mode."""
        logits = jnp.asarray(self.network.apply(variables, *self._arguments(batch)))
        return self._mask_unused_classes(logits, batch)

    def train(
        self, variables: PyTree, batch: Batch, key: Array, frozen: bool
    ) -> tuple[Array, Mapping[str, Array]]:
        """Returns the logits in training mode, and the new running statistics."""
        logits, statistics = apply_in_training(
            self.network, variables, *self._arguments(batch), key=key, frozen=frozen
        )
        return self._mask_unused_classes(logits, batch), statistics


def crop_and_flip_images(key: Array, images: Array) -> Array:
    """Pads each image with black, takes a random crop, and mirrors it with probability 1/2."""

    def augment(key: Array, image: Array) -> Array:
        crop_key, flip_key = jax.random.split(key)
        padded = jnp.pad(image, [(_CROP_PADDING, _CROP_PADDING)] * 2 + [(0, 0)])
        row, column = jax.random.randint(crop_key, (2,), 0, 2 * _CROP_PADDING + 1)
        cropped = jax.lax.dynamic_slice(padded, (row, column, 0), image.shape)
        return jnp.where(jax.random.bernoulli(flip_key), cropped[:, ::-1], cropped)

    return jax.vmap(augment)(jax.random.split(key, len(images)), images)


def crop_and_flip(key: Array, batch: Batch) -> Batch:
    """Applies `crop_and_flip_images` to a batch's images."""
    return batch._replace(images=crop_and_flip_images(key, batch.images))


_init = jax.jit(Classifier.init, static_argnums=0)
# Equal classifiers get the same bound method, so that compiled code is reused.
train_fn_of = functools.cache(lambda model: model.train)


@dataclasses.dataclass(frozen=True)
class Split:
    """The `Scenario` in which each task has classes of its own.

    Attributes:
        model: The classifier.
        specs: Each task's classes and input form.
        shape: The shape of the network's input. Smaller images are padded with black to it, and
            grey ones repeated.
        augment: Whether training batches are cropped and flipped.
    """

    model: Classifier
    specs: tuple[TaskSpec, ...]
    shape: tuple[int, ...]
    augment: bool = False

    def spec(self, index: int) -> TaskSpec:
        """Returns the classes and the input form of task `index`."""
        return self.specs[index]

    def own_logits(self, index: int) -> slice:
        """Returns the logits of the task's head that its classes use."""
        return slice(0, len(self.specs[index].classes))

    def with_task(self, index: int, classes: tuple[Label, ...]) -> Self:
        """Adds a task and its head. Its inputs are converted and normalised like the first's."""
        if len(classes) < 2:
            raise InputError(f"A task needs two or more classes, and this has only {classes[0]!r}.")
        specs = (*self.specs[:index], TaskSpec(classes, self.specs[0].form))
        normalizations = (*self.model.normalizations[:index], self.model.normalizations[0])
        model = Classifier.for_tasks(self.model.network, normalizations, specs)
        return dataclasses.replace(self, model=model, specs=specs)

    def init(self, key: Array) -> PyTree:
        """Returns the network's initial variables."""
        example = Batch(jnp.zeros((1, *self.shape), jnp.uint8), jnp.zeros(1, jnp.int32))
        return _init(self.model, key, example)

    def task(self, index: int, examples: Examples) -> Task:
        """Builds task `index` from NumPy arrays, which stay on the host."""
        images: Any = examples.images
        if images.shape[1:] != self.shape:
            images = images.reshape(*images.shape[:3], -1)
            margin = (self.shape[0] - images.shape[1]) // 2
            padded = np.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
            images = np.broadcast_to(padded, (len(padded), *self.shape))
        indices: Any = np.full(len(images), index, np.int32)
        labels: Any = examples.labels.astype(np.int32)
        batch = Batch(images, indices)
        augment = crop_and_flip if self.augment else None
        return Task(self.model, cross_entropy, batch, labels, train_fn_of(self.model), augment)

    evaluation_task = task
