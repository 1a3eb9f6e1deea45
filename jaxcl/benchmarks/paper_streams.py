"""Builds a benchmark's initial parameters and tasks from its data."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxcl._data.dataset import Dataset
from jaxcl._networks.architectures import MLP
from jaxcl._utils.checks import check_count
from jaxcl.benchmarks.permuted import Permuted, permuted_tasks
from jaxcl.benchmarks.scenario import Colours, Keys, Reading, Stream
from jaxcl.benchmarks.split import Classifier, Split, image_tasks, split_by_class

_DIGITS = Colours((0.1307,), (0.3081,))


def permuted_stream(
    keys: Keys, datasets: Sequence[Dataset], *, tasks: int, evaluate_on: str
) -> Stream:
    """The MLP on permuted digits."""
    (dataset,) = datasets
    key_data = tuple(jax.random.key_data(keys.data).tolist())
    scenario = Permuted(MLP(), key_data, _DIGITS, Reading(tuple(range(10)), dataset.input_form))
    makers = permuted_tasks(scenario, dataset, count=tasks, evaluate_on=evaluate_on)
    return Stream(scenario.init(keys.init), makers, scenario)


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
        check_count("width", width)
        most = self.total_classes // self.classes if self.total_classes else len(datasets)
        if tasks > most:
            raise ValueError(f"tasks must be at most {most} here, got {tasks}.")
        if self.total_classes is None:
            groups = np.tile(np.arange(self.classes), (tasks, 1))
            datasets, colours = datasets[:tasks], self.colours
        else:
            order = np.arange(self.total_classes)
            if self.shuffles_classes:
                order = np.random.RandomState(keys.seed).permutation(order)
            groups = order.reshape(-1, self.classes)[:tasks]
            datasets, colours = split_by_class(datasets[0], groups), self.colours * tasks
        readings = tuple(
            Reading(tuple(group.tolist()), dataset.input_form)
            for group, dataset in zip(groups, datasets, strict=True)
        )
        network = self.network(tasks, self.classes, width, **network_options)
        shape = (*datasets[0].train.images.shape[1:3], 3)
        scenario = Split(Classifier.of(network, colours, readings), readings, shape, self.augment)
        makers = image_tasks(
            np.random.default_rng(keys.seed if self.split_seed is None else self.split_seed),
            datasets,
            scenario,
            validation_share=validation_share,
            evaluate_on=evaluate_on,
            max_images=max_images,
        )
        return Stream(scenario.init(keys.init), makers, scenario)
