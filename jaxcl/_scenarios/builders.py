"""Builds the initial parameters and the tasks of each scenario, for a paper's data or a user's.

A builder takes the run's keys, the data sets, a `Design`, and the protocol's settings that are not
a `Schedule`'s.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from jaxcl._data.dataset import Dataset, Examples
from jaxcl._data.labels import Label
from jaxcl._data.user.domains import align_domains
from jaxcl._networks.architectures import MLP
from jaxcl._networks.custom import CustomNetwork, NetworkFactory, make_body
from jaxcl._scenarios.choices import (
    choose_network,
    describe_choices,
    describe_groups,
    fit_normalization,
)
from jaxcl._scenarios.holdout import split_rows, stream_with_holdout
from jaxcl._scenarios.permuted import Permuted
from jaxcl._scenarios.scenario import Keys, Normalization, Stream, TaskSpec, initial_params
from jaxcl._scenarios.shared_head import SharedClassifier, SharedHead
from jaxcl._scenarios.split import Classifier, Split
from jaxcl._utils.checks import check_count
from jaxcl.errors import InputError
from jaxcl.training.task_data import TaskData

_PERMUTED_VALIDATION_SHARE = 0.1


class Design(NamedTuple):
    """What is fixed in advance. All that is left out is chosen from the user's own data.

    Attributes:
        network: Makes a paper's network, from the numbers of tasks and classes and its settings.
        normalizations: The statistics by which a paper normalises each of its data sets.
        classes: The number of classes in a paper's data set.
        tasks: The number of tasks that they are divided into, of which a run may learn the first.
        shuffles_classes: Whether the seed always orders the classes, as in TRGP's code.
        augment: Whether training batches are cropped and flipped.
        split_seed: The seed of the validation split, if it is not the run's.
        factory: The user's own network, which replaces any other.
    """

    network: Callable[..., nn.Module] | None = None
    normalizations: tuple[Normalization, ...] = ()
    classes: int = 0
    tasks: int = 0
    shuffles_classes: bool = False
    augment: bool = False
    split_seed: int | None = None
    factory: NetworkFactory = None

    def normalization(self, datasets: Sequence[Dataset]) -> Normalization:
        """Returns one normalisation for all the data."""
        return self.normalizations[0] if self.normalizations else fit_normalization(datasets)

    def take_network(self, settings: dict[str, Any], shape: tuple[int, ...], classes: int) -> Any:
        """Removes the network's settings, and returns it with one head of so many outputs."""
        check_count("spare_classes", spare := settings.pop("spare_classes", 0), minimum=0)
        if self.factory:
            return CustomNetwork(0, classes + spare, make_body(self.factory, shape))
        kind = self.network or choose_network(settings.pop("network"), shape)
        check_count("width", settings["width"])
        options = {name: settings.pop(name) for name in ("width", "shortcut") if name in settings}
        return kind(0, classes + spare, **options)

    def group_classes(self, dataset: Dataset, tasks: int, seed: int | None) -> list[np.ndarray]:
        """Divides classes among tasks, in order or as a seed shuffles them. Early ones get more."""
        count = self.classes or len(dataset.classes)
        if tasks > (most := self.tasks or count):
            raise InputError(f"{count} classes make at most --tasks={most} here, not {tasks}.")
        order = np.arange(count) if seed is None else np.random.RandomState(seed).permutation(count)
        return np.array_split(order, self.tasks or tasks)[:tasks]


def _labels(dataset: Dataset, indices: Iterable[int]) -> tuple[Label, ...]:
    return tuple(dataset.classes[i] if dataset.classes else int(i) for i in indices)


def split_by_class(dataset: Dataset, groups: Iterable[np.ndarray]) -> list[Dataset]:
    """Returns a data set for each group of labels, relabelled by their index in the group."""

    def part(examples: Examples, wanted: np.ndarray, *, needs_all: bool) -> Examples:
        indices, labels = np.nonzero(examples.labels[:, None] == wanted)
        missing = set(wanted.tolist()) - set(examples.labels[indices].tolist())
        if missing and (needs_all or not len(indices)):
            names = list(_labels(dataset, sorted(missing)))
            which = "example" if needs_all else "test example"
            raise InputError(f"The data ({dataset.source}) has no {which} of the classes {names}.")
        return Examples(examples.images[indices], labels)

    # The user's own data may lack test examples of a rare class, but a benchmark may not.
    return [
        dataset._replace(
            train=part(dataset.train, wanted, needs_all=True),
            test=part(dataset.test, wanted, needs_all=not dataset.classes),
        )
        for wanted in groups
    ]


def _described(stream: Stream, design: Design, *choices: Any) -> Stream:
    is_chosen = not design.normalizations
    return dataclasses.replace(stream, choices=describe_choices(*choices)) if is_chosen else stream


def split_stream(
    keys: Keys, datasets: Sequence[Dataset], design: Design, *, tasks: int, **settings: Any
) -> Stream:
    """Gives each task its own head. Without `design.tasks`, each of a paper's data sets is one."""
    first, shape, norms = datasets[0], datasets[0].input_form.shape, design.normalizations
    if not design.classes and tasks > (most := len(first.classes) // 2):
        raise InputError(
            f"A task needs two classes, so {len(first.classes)} make at most --tasks={most}, "
            f"not {tasks}."
        )
    if design.classes and not design.tasks:
        parts, groups = datasets, [np.arange(design.classes)] * len(datasets)
        shape = (*max(dataset.train.images.shape[1:3] for dataset in datasets), 3)
    else:
        groups = design.group_classes(first, tasks, keys.seed if design.shuffles_classes else None)
        parts, norms = split_by_class(first, groups), (design.normalization(datasets),) * tasks
    labels = [_labels(first, group) for group in groups]
    specs = tuple(map(TaskSpec, labels, (part.input_form for part in parts)))
    network = design.take_network(settings, shape, 0)
    scenario = Split(Classifier.for_tasks(network, norms, specs), specs, shape, design.augment)
    keys = keys if design.split_seed is None else keys._replace(seed=design.split_seed)
    stream = stream_with_holdout(keys, parts, scenario, **settings)
    heads = "a head for each task"
    return _described(stream, design, datasets, describe_groups(labels), network, heads)


def class_stream(
    keys: Keys,
    datasets: Sequence[Dataset],
    design: Design,
    *,
    tasks: int,
    shuffle_classes: bool,
    **settings: Any,
) -> Stream:
    """Assigns the classes to tasks that share one head."""
    (dataset,) = datasets
    groups = design.group_classes(dataset, tasks, keys.seed if shuffle_classes else None)
    labels = [_labels(dataset, group) for group in groups]
    counts = tuple(itertools.accumulate(map(len, groups)))
    form = dataset.input_form
    if len(form.shape) == 2:  # A convolution needs the channel axis of grey images too.
        form = form._replace(shape=(*form.shape, 1))
    network = design.take_network(settings, form.shape, design.classes or len(dataset.classes))
    model = SharedClassifier(network, design.normalization(datasets))

    def in_head_order(examples: Examples, first: int) -> Examples:
        return examples._replace(labels=first + examples.labels)

    parts = [
        part._replace(train=in_head_order(part.train, first), test=in_head_order(part.test, first))
        for part, first in zip(split_by_class(dataset, groups), (0, *counts), strict=False)
    ]
    scenario = SharedHead(model, sum(labels, ()), counts, form, design.augment)
    stream = stream_with_holdout(keys, parts, scenario, **settings)
    return _described(stream, design, datasets, describe_groups(labels), network)


def domain_stream(
    keys: Keys, datasets: Sequence[Dataset], design: Design, **settings: Any
) -> Stream:
    """Builds one task from each data set. They share their classes, head and normalisation."""
    if len(datasets) < 2:
        raise InputError("The scenario domains needs two or more data sets: a --dataset for each.")
    datasets = align_domains(datasets)
    classes, form = datasets[0].classes, datasets[0].input_form
    network = design.take_network(settings, form.shape, len(classes))
    # Statistics for each domain would have to be told an input's domain.
    model = SharedClassifier(network, design.normalization(datasets))
    scenario = SharedHead(model, classes, (len(classes),) * len(datasets), form)
    stream = stream_with_holdout(keys, datasets, scenario, **settings)
    return _described(stream, design, datasets, f"{len(datasets)} domains, in that order", network)


def permuted_stream(
    keys: Keys,
    datasets: Sequence[Dataset],
    design: Design,
    *,
    tasks: int,
    evaluate_on: str,
    width: int = 100,
) -> Stream:
    """Builds permuted tasks, and holds out a tenth of the training data for validation."""
    (dataset,) = datasets
    classes = dataset.classes or tuple(range(design.classes))
    count, size = len(dataset.train.labels), math.prod(dataset.input_form.shape)
    check_count("width", width)
    network: nn.Module = MLP((width, width), len(classes))
    if design.factory:
        network = design.take_network({}, (size,), len(classes))
    if not (held_out := round(_PERMUTED_VALIDATION_SHARE * count)):
        raise InputError(f"{count} training examples are too few to split.")
    rows: Any = np.s_[:held_out], np.s_[held_out:]
    if not design.classes:  # Users' data is often sorted by class, unlike MNIST's first tenth.
        order = np.random.default_rng(keys.seed).permutation(count)
        rows = split_rows(order, dataset.train.labels, held_out=held_out, name="The data")
    validation, train = map(dataset.train.take, rows)
    evaluation = {"test": dataset.test, "validation": validation}[evaluate_on]
    key_data, spec = jax.random.key_data(keys.data), TaskSpec(classes, dataset.input_form)
    scenario = Permuted(network, tuple(key_data.tolist()), design.normalization(datasets), spec)

    def make_data(index: int) -> TaskData:
        return TaskData(scenario.task(index, train), scenario.evaluation_task(index, evaluation))

    makers = [functools.partial(make_data, index) for index in range(tasks)]
    stream = Stream(initial_params(scenario, keys.init), makers, scenario)
    return _described(stream, design, datasets, f"{tasks} orders of the {size} inputs", network)
