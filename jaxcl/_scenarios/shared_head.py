"""The scenario of class- and domain-incremental tasks, which share one head and have no id."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._data.dataset import Examples
from jaxcl._data.forms import Form
from jaxcl._data.labels import Label
from jaxcl._networks.architectures import PER_EXAMPLE_NETWORKS
from jaxcl._networks.layers import apply_in_training, cross_entropy
from jaxcl._scenarios.scenario import Normalization, TaskSpec
from jaxcl._scenarios.split import MASKED_LOGIT, crop_and_flip_images, train_fn_of
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods.base import Task


@dataclasses.dataclass(frozen=True)
class SharedClassifier:
    """An `apply_fn` that normalises raw inputs, and applies a network with one head.

    Attributes:
        network: Maps normalised inputs to logits.
        normalization: The statistics by which all tasks' inputs are normalised.
        seen: The number of classes to choose among, or None for all of the head's outputs.
    """

    network: nn.Module
    normalization: Normalization
    seen: int | None = None
    needs_task_id: ClassVar[bool] = False

    @property
    def is_per_example(self) -> bool:
        """Whether an example's logits are known not to depend on the rest of its batch."""
        return isinstance(self.network, PER_EXAMPLE_NETWORKS)

    def _normalized(self, inputs: Array) -> Array:
        mean, std = np.array(self.normalization, np.float32)
        return (inputs.astype(jnp.float32) / 255 - mean) / std

    def init(self, key: Array, inputs: Array) -> PyTree:
        """Returns the initial variables: the parameters, and any running statistics."""
        return self.network.init(key, self._normalized(inputs))

    def __call__(self, variables: PyTree, inputs: Array) -> Array:
        """Returns the logits in evaluation mode."""
        logits = jnp.asarray(self.network.apply(variables, self._normalized(inputs)))
        if self.seen is None:
            return logits
        return jnp.where(np.arange(logits.shape[-1]) < self.seen, logits, MASKED_LOGIT)

    def train(
        self, variables: PyTree, inputs: Array, key: Array, frozen: bool
    ) -> tuple[Array, Mapping[str, Array]]:
        """Returns the logits in training mode, and the new running statistics."""
        normalized = self._normalized(inputs)
        return apply_in_training(self.network, variables, normalized, key=key, frozen=frozen)


_init = jax.jit(SharedClassifier.init, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class SharedHead:
    """The `Scenario` in which no input says which task it is from.

    The loss covers the whole head, and a prediction is among the classes seen so far.

    Attributes:
        model: The classifier.
        classes: The label of each logit, in the order in which the classes arrive.
        counts: The number of classes that have been seen after each task.
        form: The shape and scale of all inputs.
        augment: Whether training batches are cropped and flipped.
    """

    model: SharedClassifier
    classes: tuple[Label, ...]
    counts: tuple[int, ...]
    form: Form
    augment: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the network's input."""
        return self.form.shape

    def spec(self, index: int) -> TaskSpec:
        """Returns the classes seen up to task `index`, and the input form."""
        return TaskSpec(self.classes[: self.counts[index]], self.form)

    def own_logits(self, index: int) -> slice:
        """Returns the logits of the classes that task `index` brought."""
        return slice(self.counts[index - 1] if index else 0, self.counts[index])

    def with_task(self, index: int, classes: tuple[Label, ...]) -> Self:
        """Adds a task, whose new classes take the head's spare outputs."""
        known = self.spec(index - 1).classes
        new = tuple(label for label in classes if label not in known)
        if new and isinstance(new[0], str) != isinstance(known[0], str):
            raise InputError(f"The new task has the label {new[0]!r}, unlike {known[0]!r} so far.")
        if len(new) > (spare := self.model.network.classes - len(known)):
            raise InputError(
                f"The new task brings {len(new)} classes, such as {new[0]!r}, but the head has "
                f"{spare} spare outputs. A run reserves them with --config.protocol.spare_classes."
            )
        counts = (*self.counts[:index], len(known) + len(new))
        return dataclasses.replace(self, classes=known + new, counts=counts)

    def init(self, key: Array) -> PyTree:
        """Returns the network's initial variables."""
        return _init(self.model, key, jnp.zeros((1, *self.shape), jnp.uint8))

    def task(self, index: int, examples: Examples) -> Task:
        """Builds a task from NumPy arrays, which stay on the host. All tasks have one model."""
        inputs: Any = examples.images.reshape(len(examples.images), *self.shape)
        labels: Any = examples.labels.astype(np.int32)
        augment = crop_and_flip_images if self.augment else None
        return Task(self.model, cross_entropy, inputs, labels, train_fn_of(self.model), augment)

    def evaluation_task(self, index: int, examples: Examples) -> Task:
        """Builds a task whose model chooses among the classes seen up to task `index`."""
        model = dataclasses.replace(self.model, seen=self.counts[index])
        return self.task(index, examples).replace(apply_fn=model, train_fn=None)
