"""Builds the initial parameters and the tasks of the papers' benchmarks from their data sets."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import numpy as np

from jaxcl._data.dataset import Dataset
from jaxcl._networks.architectures import MLP
from jaxcl._utils.checks import check_count
from jaxcl.benchmarks.permuted import build_permuted_stream
from jaxcl.benchmarks.scenario import Keys, Normalization, Stream, TaskSpec
from jaxcl.benchmarks.split import Classifier, Split, build_split_stream, split_by_class

_MNIST = Normalization((0.1307,), (0.3081,))


def permuted_stream(keys: Keys, datasets: Sequence[Dataset], **settings: Any) -> Stream:
    """Builds Permuted MNIST for the papers' MLP. `settings` go to `build_permuted_stream`."""
    return build_permuted_stream(keys, datasets[0], MLP(), _MNIST, **settings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageStream:
    """Builds tasks for a convolutional network, from one data set's classes or from several sets.

    Attributes:
        network: Makes the network from the numbers of tasks and classes, and its width.
        classes: The number of classes in a task.
        normalizations: The statistics by which each data set is normalised.
        total_classes: The number of classes in the data set, or None if each set is one task.
        shuffles_classes: Whether the classes come in the order that NumPy's legacy generator draws
            from the run's seed, as in TRGP's code, and not in the order of their labels.
        augment: Whether training batches are cropped and flipped.
        split_seed: The seed of the validation split, if it is not the run's.
    """

    network: Callable[..., nn.Module]
    classes: int
    normalizations: tuple[Normalization, ...]
    total_classes: int | None = None
    shuffles_classes: bool = False
    augment: bool = False
    split_seed: int | None = None

    def __call__(
        self, keys: Keys, datasets: Sequence[Dataset], *, tasks: int, width: int, **settings: Any
    ) -> Stream:
        """Builds the stream. `shortcut` goes to the network, and the rest to the tasks' builder."""
        check_count("width", width)
        most = self.total_classes // self.classes if self.total_classes else len(datasets)
        if tasks > most:
            raise ValueError(f"tasks must be at most {most} here, got {tasks}.")
        if self.total_classes is None:
            groups = np.tile(np.arange(self.classes), (tasks, 1))
            datasets, norms = datasets[:tasks], self.normalizations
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
        options = {"shortcut": settings.pop("shortcut")} if "shortcut" in settings else {}
        network = self.network(tasks, self.classes, width, **options)
        shape = (*datasets[0].train.images.shape[1:3], 3)
        scenario = Split(Classifier.for_tasks(network, norms, specs), specs, shape, self.augment)
        keys = keys if self.split_seed is None else keys._replace(seed=self.split_seed)
        return build_split_stream(keys, datasets, scenario, **settings)
