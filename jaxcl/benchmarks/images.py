"""Tasks of natural images, each with a head of its own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.benchmarks.permuted import cross_entropy
from jaxcl.benchmarks.sources import Dataset, Examples
from jaxcl.layers.layout import PyTree, leaves_by_path
from jaxcl.methods.base import Task
from jaxcl.training.loop import TaskData

_CROP_PADDING = 4


class Colours(NamedTuple):
    """The mean and standard deviation of each channel, for pixels in [0, 1]."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class Batch(NamedTuple):
    """A task's inputs: uint8 images (n, height, width, 3), and its index (n,) beside each."""

    images: Array
    task: Array


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A network on uint8 images, which it normalises by the `colours` of their task."""

    network: nn.Module
    colours: tuple[Colours, ...]

    def _arguments(self, batch: Batch) -> tuple[Array, Array]:
        mean, std = jnp.array(self.colours, jnp.float32)[batch.task[0]]
        return (batch.images.astype(jnp.float32) / 255 - mean) / std, batch.task[0]

    def init(self, key: Array, batch: Batch) -> PyTree:
        """The parameters, with any running statistics."""
        return self.network.init(key, *self._arguments(batch))

    def __call__(self, variables: PyTree, batch: Batch) -> Array:
        """The logits in evaluation mode."""
        return jnp.asarray(self.network.apply(variables, *self._arguments(batch)))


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
        return logits, leaves_by_path(statistics)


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


def split_by_class(
    dataset: Dataset, order: np.ndarray, *, classes: int, count: int
) -> list[Dataset]:
    """Cuts the classes, taken in `order`, into `count` tasks. A label is its place in the task."""
    if count * classes > len(order):
        raise ValueError(f"tasks must be at most {len(order) // classes} here, got {count}.")

    def part(examples: Examples, wanted: np.ndarray) -> Examples:
        indices, labels = np.nonzero(examples.labels[:, None] == wanted)
        if missing := set(wanted) - set(examples.labels[indices]):
            raise ValueError(f"The data ({dataset.source}) has no image of class {min(missing)}.")
        return Examples(examples.images[indices], labels)

    return [
        dataset._replace(train=part(dataset.train, wanted), test=part(dataset.test, wanted))
        for wanted in order[: count * classes].reshape(count, classes)
    ]


def _in_colour(images: np.ndarray, size: int) -> np.ndarray:
    """Pads images with black to `size`, and repeats a grey channel."""
    images = images.reshape(*images.shape[:3], -1)
    margin = (size - images.shape[1]) // 2
    padded = np.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    return np.broadcast_to(padded, (*padded.shape[:3], 3))


def image_tasks(
    rng: np.random.Generator,
    datasets: Sequence[Dataset],
    model: Classifier,
    *,
    validation_share: float,
    evaluate_on: str,
    max_images: int,
    augment: bool,
) -> list[Callable[[], TaskData]]:
    """One task for each data set, with images as large as the first's.

    Args:
        rng: Draws the validation images.
        datasets: Each task's images and labels.
        model: Its classifier.
        validation_share: The share of the training images that is held out.
        evaluate_on: "test" or "validation".
        max_images: If positive, the most training images of a task, and the most test images.
        augment: Whether training batches are cropped and flipped.
    """
    size = datasets[0].train.images.shape[1]

    def make_data(index: int, train: np.ndarray, test: np.ndarray) -> TaskData:
        def task(examples: Examples, indices: np.ndarray) -> Task:
            images = _in_colour(examples.images[indices], size)
            batch = Batch(jnp.asarray(images), jnp.full(len(indices), index, jnp.int32))
            labels = jnp.asarray(examples.labels[indices], jnp.int32)
            return Task(
                model,
                cross_entropy,
                batch,
                labels,
                _Training(model),
                crop_and_flip if augment else None,
            )

        dataset, held_out = (
            datasets[index],
            max(int(validation_share * len(train)), validation_share > 0),
        )
        validation = task(dataset.train, train[:held_out]) if held_out else None
        evaluation = validation if evaluate_on == "validation" else task(dataset.test, test)
        if evaluation is None:
            raise ValueError("evaluate_on=validation needs a positive validation_share.")
        return TaskData(task(dataset.train, train[held_out:]), evaluation, validation)

    def drawn(examples: Examples) -> np.ndarray:
        return rng.permutation(len(examples.labels))[: max_images or None]

    return [
        functools.partial(make_data, index, drawn(dataset.train), drawn(dataset.test))
        for index, dataset in enumerate(datasets)
    ]
