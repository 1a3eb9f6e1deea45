"""Tasks that each have classes, and a head, of their own."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._data.dataset import Dataset, Examples
from jaxcl._data.labels import Label
from jaxcl._networks.layers import cross_entropy
from jaxcl._utils.checks import check_count, check_interval
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.benchmarks.scenario import Colours, Reading
from jaxcl.methods.base import Task
from jaxcl.training.progress import TaskData

_CROP_PADDING = 4
# The logit of a class that a task does not have. −∞ would make gradients NaN.
_NEVER = -1e30


class Batch(NamedTuple):
    """Images (n, height, width, channels) or features, and the index (n,) of each one's task."""

    images: Array
    task: Array


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A network on raw inputs.

    Attributes:
        network: Maps normalised inputs and their tasks' indices to logits.
        colours: How each task's inputs are normalised.
        counts: The number of classes of each task, if not all fill their head.
    """

    network: nn.Module
    colours: tuple[Colours, ...]
    counts: tuple[int, ...] = ()

    @classmethod
    def of(cls, network: Any, colours: tuple[Colours, ...], readings: Sequence[Reading]) -> Self:
        """Widens the network's heads as far as the tasks need. They never shrink."""
        counts = tuple(len(reading.classes) for reading in readings)
        # A lone head would not be looked up, and so could not be joined by another.
        network = network.clone(
            tasks=max(network.tasks, len(counts), 2), classes=max(network.classes, *counts)
        )
        return cls(network, colours, counts if min(counts) < network.classes else ())

    def _arguments(self, batch: Batch) -> tuple[Array, Array]:
        colours = jnp.array(self.colours, jnp.float32)[batch.task]
        mean, std = jnp.expand_dims(colours.swapaxes(0, 1), range(2, batch.images.ndim))
        return (batch.images.astype(jnp.float32) / 255 - mean) / std, batch.task

    def _of_own_classes(self, logits: Array, batch: Batch) -> Array:
        if not self.counts:
            return logits
        is_own = jnp.arange(logits.shape[-1]) < jnp.array(self.counts)[batch.task, None]
        return jnp.where(is_own, logits, _NEVER)

    def init(self, key: Array, batch: Batch) -> PyTree:
        """The parameters, with any running statistics."""
        return self.network.init(key, *self._arguments(batch))

    def __call__(self, variables: PyTree, batch: Batch) -> Array:
        """The logits in evaluation mode."""
        logits = jnp.asarray(self.network.apply(variables, *self._arguments(batch)))
        return self._of_own_classes(logits, batch)


@dataclasses.dataclass(frozen=True)
class _Training:
    """A classifier's `train_fn`. Unlike a bound method, it is equal for equal classifiers."""

    model: Classifier

    def __call__(
        self, variables: PyTree, batch: Batch, key: Array, frozen: bool
    ) -> tuple[Array, Mapping[str, Array]]:
        logits, statistics = self.model.network.apply(
            variables,
            *self.model._arguments(batch),
            rngs={"dropout": key},
            mutable=[] if frozen else ["batch_stats"],
        )
        return self.model._of_own_classes(logits, batch), leaves_by_path(statistics)


def crop_and_flip(key: Array, batch: Batch) -> Batch:
    """Pads each image with black, crops it to its size at random, and mirrors every second one."""

    def augment(key: Array, image: Array) -> Array:
        crop_key, flip_key = jax.random.split(key)
        padded = jnp.pad(image, [(_CROP_PADDING, _CROP_PADDING)] * 2 + [(0, 0)])
        row, column = jax.random.randint(crop_key, (2,), 0, 2 * _CROP_PADDING + 1)
        cropped = jax.lax.dynamic_slice(padded, (row, column, 0), image.shape)
        return jnp.where(jax.random.bernoulli(flip_key), cropped[:, ::-1], cropped)

    keys = jax.random.split(key, len(batch.images))
    return batch._replace(images=jax.vmap(augment)(keys, batch.images))


_init = jax.jit(Classifier.init, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class Split:
    """The `Scenario` in which each task has classes of its own.

    Attributes:
        model: The classifier.
        readings: Each task's classes and form.
        shape: The shape of the network's input. Smaller images are padded with black to it, and
            grey ones repeated.
        augment: Whether training batches are cropped and flipped.
    """

    model: Classifier
    readings: tuple[Reading, ...]
    shape: tuple[int, ...]
    augment: bool = False

    def reading(self, index: int) -> Reading:
        """A task's classes and form."""
        return self.readings[index]

    def with_task(self, index: int, classes: tuple[Label, ...]) -> Self:
        """Adds a head. Its inputs are read and normalised as the first task's are."""
        if len(classes) < 2:
            raise ValueError(f"A task needs two or more classes, and this has only {classes[0]!r}.")
        readings = (*self.readings[:index], Reading(classes, self.readings[0].form))
        colours = (*self.model.colours[:index], self.model.colours[0])
        model = Classifier.of(self.model.network, colours, readings)
        return dataclasses.replace(self, model=model, readings=readings)

    def init(self, key: Array) -> PyTree:
        """The initial parameters."""
        example = Batch(jnp.zeros((1, *self.shape), jnp.uint8), jnp.zeros(1, jnp.int32))
        return _init(self.model, key, example)

    def task(self, index: int, examples: Examples) -> Task:
        """Task `index`, on the host."""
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
        return Task(self.model, cross_entropy, batch, labels, _Training(self.model), augment)


def split_by_class(dataset: Dataset, groups: Iterable[np.ndarray]) -> list[Dataset]:
    """One data set for each group of labels. A label becomes its place in the group."""

    def part(examples: Examples, wanted: np.ndarray, *, needs_all: bool) -> Examples:
        indices, labels = np.nonzero(examples.labels[:, None] == wanted)
        missing = set(wanted.tolist()) - set(examples.labels[indices].tolist())
        if missing and (needs_all or not len(indices)):
            names = [dataset.classes[i] if dataset.classes else i for i in sorted(missing)]
            which = "example" if needs_all else "test example"
            raise ValueError(f"The data ({dataset.source}) has no {which} of the classes {names}.")
        return Examples(examples.images[indices], labels)

    # The user's own data may lack test examples of a rare class, but a benchmark may not.
    return [
        dataset._replace(
            train=part(dataset.train, wanted, needs_all=True),
            test=part(dataset.test, wanted, needs_all=not dataset.classes),
        )
        for wanted in groups
    ]


def held_out_count(validation_share: float, count: int) -> int:
    """How many of `count` training examples are for validation: of any share, at least one."""
    return max(int(validation_share * count), 1) if validation_share else 0


def image_tasks(
    rng: np.random.Generator,
    datasets: Sequence[Dataset],
    scenario: Split,
    *,
    validation_share: float,
    evaluate_on: str,
    max_images: int,
) -> list[Callable[[], TaskData]]:
    """One task for each data set.

    Args:
        rng: Draws the validation images.
        datasets: Each task's images and labels.
        scenario: Makes tasks of them.
        validation_share: The share of the training images that is held out.
        evaluate_on: "test" or "validation".
        max_images: If positive, the most training images of a task, and the most test images.
    """
    check_interval("validation_share", validation_share, "[0, 1)")
    check_count("max_images", max_images, minimum=0)
    if evaluate_on == "validation" and not validation_share:
        raise ValueError("evaluate_on=validation needs a positive validation_share.")

    def make_data(index: int, train: np.ndarray, test: np.ndarray) -> TaskData:
        def task(examples: Examples, indices: np.ndarray) -> Task:
            return scenario.task(index, Examples(*(array[indices] for array in examples)))

        dataset = datasets[index]
        held_out = held_out_count(validation_share, len(train))
        validation = task(dataset.train, train[:held_out]) if held_out else None
        evaluation = (evaluate_on == "validation" and validation) or task(dataset.test, test)
        return TaskData(task(dataset.train, train[held_out:]), evaluation, validation)

    def drawn(examples: Examples) -> np.ndarray:
        return rng.permutation(len(examples.labels))[: max_images or None]

    return [
        functools.partial(make_data, index, drawn(dataset.train), drawn(dataset.test))
        for index, dataset in enumerate(datasets)
    ]
