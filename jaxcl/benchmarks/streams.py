"""Builds a benchmark's initial parameters and tasks from its data."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._checks import check_count, check_interval
from jaxcl.benchmarks.images import Classifier, Colours, image_tasks, split_by_class
from jaxcl.benchmarks.networks import MLP
from jaxcl.benchmarks.permuted import permuted_tasks
from jaxcl.benchmarks.sources import Dataset
from jaxcl.layers.layout import PyTree
from jaxcl.training.loop import TaskData


class Stream(NamedTuple):
    """What a run starts from."""

    params: PyTree
    tasks: Sequence[Callable[[], TaskData]]


class Keys(NamedTuple):
    """A run's seed, and the keys for its tasks and its initial parameters."""

    seed: int
    data: Array
    init: Array


def _apply_mlp(params: PyTree, inputs: Array) -> PyTree:
    return MLP().apply({"params": params}, inputs)


def permuted_stream(
    keys: Keys, datasets: Sequence[Dataset], *, tasks: int, evaluate_on: str
) -> Stream:
    """The MLP on permuted digits."""
    (dataset,) = datasets
    example = jnp.zeros((1, dataset.train.images[0].size), jnp.float32)
    return Stream(
        jax.jit(MLP().init)(keys.init, example)["params"],
        permuted_tasks(keys.data, dataset, _apply_mlp, count=tasks, evaluate_on=evaluate_on),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageStream:
    """A convolutional network on the classes of one data set, or on several data sets in turn.

    Attributes:
        network: Makes the network from `tasks`, `classes` and the protocol's other settings.
        classes: The number of classes in a task.
        colours: How each data set is normalised.
        total_classes: The number of classes of the one data set, or None if each is a task.
        shuffles_classes: Whether the classes come in the order that NumPy's legacy generator draws
            from the run's seed, as in TRGP's code, and not in the order of their labels.
        augment: Whether training batches are cropped and flipped.
        split_seed: The seed of the validation split, if it is not the run's.
    """

    network: Callable[..., nn.Module]
    classes: int
    colours: tuple[Colours, ...]
    total_classes: int | None = None
    shuffles_classes: bool = False
    augment: bool = False
    split_seed: int | None = None

    def __call__(
        self,
        keys: Keys,
        datasets: Sequence[Dataset],
        *,
        tasks: int,
        evaluate_on: str,
        validation_share: float,
        max_images: int,
        width: int,
        **network_options: Any,
    ) -> Stream:
        """The stream for a protocol's settings."""
        check_interval("validation_share", validation_share, "[0, 1)")
        check_count("max_images", max_images, minimum=0)
        check_count("width", width)
        if self.total_classes is None:
            if tasks > len(datasets):
                raise ValueError(f"tasks must be at most {len(datasets)} here, got {tasks}.")
            datasets, colours = datasets[:tasks], self.colours
        else:
            order = np.arange(self.total_classes)
            if self.shuffles_classes:
                order = np.random.RandomState(keys.seed).permutation(order)
            datasets = split_by_class(datasets[0], order, classes=self.classes, count=tasks)
            colours = self.colours * tasks
        model = Classifier(self.network(tasks, self.classes, width, **network_options), colours)
        makers = image_tasks(
            np.random.default_rng(keys.seed if self.split_seed is None else self.split_seed),
            datasets,
            model,
            validation_share=validation_share,
            evaluate_on=evaluate_on,
            max_images=max_images,
            augment=self.augment,
        )
        example = makers[0]().train.take(jnp.arange(1)).inputs
        return Stream(_init(model, keys.init, example), makers)


@functools.partial(jax.jit, static_argnums=0)
def _init(model: Classifier, key: Array, example: PyTree) -> PyTree:
    return model.init(key, example)
