"""Builds the initial parameters and the tasks of the papers' benchmarks from their data sets."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import numpy as np

from jaxcl._data.dataset import Dataset
from jaxcl._networks.architectures import MLP
from jaxcl._networks.custom import CustomNetwork, NetworkFactory, make_body
from jaxcl._scenarios.permuted import build_permuted_stream
from jaxcl._scenarios.scenario import Keys, Normalization, Stream, TaskSpec
from jaxcl._scenarios.shared_head import (
    SharedClassifier,
    build_class_stream,
    group_classes,
    head_size,
)
from jaxcl._scenarios.split import Classifier, Split, build_split_stream, split_by_class
from jaxcl._utils.checks import check_count
from jaxcl.benchmarks.definition import chosen_datasets
from jaxcl.errors import InputError

MNIST_NORMALIZATION = Normalization((0.1307,), (0.3081,))


def permuted_stream(
    keys: Keys, datasets: Sequence[Dataset], *, factory: NetworkFactory = None, **settings: Any
) -> Stream:
    """Builds Permuted MNIST for the papers' MLP. `settings` go to `build_permuted_stream`."""
    shape = (math.prod(datasets[0].input_form.shape),)
    network = CustomNetwork(0, MLP.classes, make_body(factory, shape)) if factory else MLP()
    return build_permuted_stream(keys, datasets[0], network, MNIST_NORMALIZATION, **settings)


def _take_network(
    settings: dict[str, Any],
    kind: Callable[..., nn.Module],
    factory: NetworkFactory,
    shape: tuple[int, ...],
) -> Callable[[int, int], nn.Module]:
    """Removes the network's settings, and returns a function of the task and class counts."""
    if factory:
        return functools.partial(CustomNetwork, body=make_body(factory, shape))
    check_count("width", settings["width"])
    options = {name: settings.pop(name) for name in ("width", "shortcut") if name in settings}
    return functools.partial(kind, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassStream:
    """Builds class-incremental tasks from the ten classes of a data set, two for each task.

    Attributes:
        network: Makes the network from the numbers of tasks and classes, and its width.
        normalization: The statistics by which the images are normalised.
        augment: Whether training batches are cropped and flipped.
    """

    network: Callable[..., nn.Module]
    normalization: Normalization
    augment: bool = False

    def __call__(
        self,
        keys: Keys,
        datasets: Sequence[Dataset],
        *,
        tasks: int,
        shuffle_classes: bool,
        spare_classes: int,
        factory: NetworkFactory = None,
        **settings: Any,
    ) -> Stream:
        """Builds the first `tasks` of the five. `settings` are the network's and the tasks'."""
        (dataset,) = datasets
        groups = group_classes(10, tasks=5, seed=keys.seed if shuffle_classes else None)
        if tasks > len(groups):
            raise InputError(f"tasks must be at most {len(groups)} here, got {tasks}.")
        make = _take_network(settings, self.network, factory, (*dataset.input_form.shape, 1)[:3])
        model = SharedClassifier(make(0, head_size(10, spare_classes)), self.normalization)
        return build_class_stream(
            keys, dataset, groups[:tasks], model, augment=self.augment, **settings
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageStream:
    """Builds tasks for a convolutional network, from one data set's classes or from several sets.

    Attributes:
        network: Makes the network from the numbers of tasks and classes, and its width.
        classes: The number of classes in a task.
        normalizations: The statistics by which each data set is normalised.
        total_classes: The number of classes in the data set, or None if each set is one task.
        names: The names of the data sets, if each is one task.
        shuffles_classes: Whether the classes come in the order that NumPy's legacy generator draws
            from the run's seed, as in TRGP's code, and not in the order of their labels.
        augment: Whether training batches are cropped and flipped.
        split_seed: The seed of the validation split, if it is not the run's.
    """

    network: Callable[..., nn.Module]
    classes: int
    normalizations: tuple[Normalization, ...]
    total_classes: int | None = None
    names: tuple[str, ...] = ()
    shuffles_classes: bool = False
    augment: bool = False
    split_seed: int | None = None

    def __call__(
        self,
        keys: Keys,
        datasets: Sequence[Dataset],
        *,
        tasks: int,
        without: str = "",
        factory: NetworkFactory = None,
        **settings: Any,
    ) -> Stream:
        """Builds the stream. `datasets` lacks those that `without` names, and so do the tasks."""
        most = self.total_classes // self.classes if self.total_classes else len(self.names)
        if tasks > most:
            raise InputError(f"tasks must be at most {most} here, got {tasks}.")
        if self.total_classes is None:
            names = chosen_datasets(self.names, tasks=tasks, without=without)
            pairs = zip(self.names, self.normalizations, strict=True)
            norms = tuple(norm for name, norm in pairs if name in names)
            tasks, datasets = len(names), datasets[: len(names)]
            groups = np.tile(np.arange(self.classes), (tasks, 1))
        else:
            order = np.arange(self.total_classes)
            if self.shuffles_classes:
                order = np.random.RandomState(keys.seed).permutation(order)
            groups = order.reshape(-1, self.classes)[:tasks]
            datasets, norms = split_by_class(datasets[0], groups), self.normalizations * tasks
        specs = tuple(
            TaskSpec(tuple(group.tolist()), dataset.input_form)
            for group, dataset in zip(groups, datasets, strict=True)
        )
        shape = (*max(dataset.train.images.shape[1:3] for dataset in datasets), 3)
        network = _take_network(settings, self.network, factory, shape)(tasks, self.classes)
        scenario = Split(Classifier.for_tasks(network, norms, specs), specs, shape, self.augment)
        keys = keys if self.split_seed is None else keys._replace(seed=self.split_seed)
        return build_split_stream(keys, datasets, scenario, **settings)
