"""Chooses a network and a normalisation for the user's own data, and divides it into tasks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import flax.linen as nn
import numpy as np

from jaxcl._data.dataset import Dataset
from jaxcl._data.forms import Form, chunks
from jaxcl._data.user.domains import align_domains
from jaxcl._networks.architectures import MLP, ConvNet, MLPWithHeads
from jaxcl._networks.custom import CustomNetwork, NetworkFactory, make_body
from jaxcl._scenarios.holdout import split_rows
from jaxcl._scenarios.permuted import build_permuted_stream, held_out_size
from jaxcl._scenarios.scenario import Keys, Normalization, Stream, TaskSpec
from jaxcl._scenarios.shared_head import (
    SharedClassifier,
    SharedHead,
    build_class_stream,
    group_classes,
    head_size,
)
from jaxcl._scenarios.split import Classifier, Split, build_split_stream, split_by_class
from jaxcl._utils.checks import check_choice, check_count
from jaxcl.errors import InputError

NETWORK_NAMES = ("auto", "convnet", "mlp")
_OWN_NETWORK = "your own, with its outputs as the features"
_SMALLEST_CONVOLVED_SIDE = 8


def _fit_normalization(*datasets: Dataset) -> tuple[Normalization, str]:
    """Returns the training data's mean and standard deviation, and a sentence that says so."""
    inputs, form = datasets[0].train.images, datasets[0].input_form
    width = 1 if form.is_pixels and inputs.ndim == 2 else inputs.shape[-1]
    parts = [chunk for dataset in datasets for chunk in chunks(dataset.train.images)]
    count = sum(chunk.size for chunk in parts) // width

    def rows(chunk: np.ndarray) -> np.ndarray:
        return chunk.reshape(-1, width).astype(np.float64)

    mean = sum(rows(chunk).sum(axis=0) for chunk in parts) / count
    std = np.sqrt(sum(((rows(chunk) - mean) ** 2).sum(axis=0) for chunk in parts) / count)
    std = np.where(std > 1e-6 * np.abs(mean), std, np.maximum(1, np.abs(mean)))
    over = "all values" if width == 1 else "each feature" if inputs.ndim == 2 else "each channel"
    norm = Normalization(*map(tuple, np.array([mean / 255, std / 255], np.float32).tolist()))
    return norm, f"Normalisation: by the training mean and deviation of {over}."


def _describe_data(dataset: Dataset) -> str:
    shape = dataset.input_form.shape
    what = (
        f"{shape[0]} features"
        if len(shape) == 1
        else "{} × {} × {} images (see --image_size)".format(*shape)
    )
    return (
        f"Data: {len(dataset.train.labels):,} training and {len(dataset.test.labels):,} test "
        f"examples of {len(dataset.classes)} classes, read as {what}, from {dataset.source}."
    )


def _describe_groups(dataset: Dataset, groups: Iterable[np.ndarray]) -> str:
    names = ([str(dataset.classes[i]) for i in group] for group in groups)
    listed = (", ".join(each) if len(each) < 5 else f"{each[0]}, ..., {each[-1]}" for each in names)
    return f"Tasks: {' | '.join(listed)}."


def _take_network(
    settings: dict[str, Any], form: Form, factory: NetworkFactory
) -> tuple[Callable[[int, int], nn.Module], str]:
    """Removes the network's settings. Returns a function of tasks and classes, and a summary."""
    if factory:
        return functools.partial(CustomNetwork, body=make_body(factory, form.shape)), _OWN_NETWORK
    network, width = settings.pop("network"), settings.pop("width")
    check_choice("network", network, NETWORK_NAMES)
    check_count("width", width)
    if network == "auto":
        is_image = len(form.shape) > 1 and min(form.shape[:2]) >= _SMALLEST_CONVOLVED_SIDE
        network = "convnet" if is_image else "mlp"
    elif network == "convnet" and len(form.shape) == 1:
        raise InputError("network=convnet needs images, and these are feature vectors.")
    kind, summary = {
        "convnet": (ConvNet, f"three convolutions from {width} channels, a dense layer"),
        "mlp": (MLPWithHeads, f"two dense layers of {16 * width} units"),
    }[network]
    return functools.partial(kind, width=width), f"{network}, with {summary}"


def user_split_stream(
    keys: Keys,
    datasets: Sequence[Dataset],
    *,
    tasks: int,
    factory: NetworkFactory = None,
    **rest: Any,
) -> Stream:
    """Assigns the classes to tasks in order. If they do not divide, early tasks get one more."""
    (dataset,) = datasets
    form = dataset.input_form
    make, summary = _take_network(rest, form, factory)
    if tasks > (most := len(dataset.classes) // 2):
        raise InputError(
            f"A task needs two classes, so {len(dataset.classes)} make at most --tasks={most}, "
            f"not {tasks}."
        )
    groups = group_classes(len(dataset.classes), tasks=tasks, seed=None)
    norm, norm_summary = _fit_normalization(dataset)
    specs = tuple(TaskSpec(tuple(dataset.classes[i] for i in group), form) for group in groups)
    scenario = Split(Classifier.for_tasks(make(0, 0), (norm,) * tasks, specs), specs, form.shape)
    stream = build_split_stream(keys, split_by_class(dataset, groups), scenario, **rest)
    choices = (
        _describe_data(dataset),
        _describe_groups(dataset, groups),
        f"Network: {summary}, and a head for each task.",
        norm_summary,
    )
    return dataclasses.replace(stream, choices=choices)


def user_class_stream(
    keys: Keys,
    datasets: Sequence[Dataset],
    *,
    tasks: int,
    shuffle_classes: bool,
    spare_classes: int,
    factory: NetworkFactory = None,
    **rest: Any,
) -> Stream:
    """Assigns the classes to tasks that share one head."""
    (dataset,) = datasets
    count = len(dataset.classes)
    make, summary = _take_network(rest, dataset.input_form, factory)
    groups = group_classes(count, tasks=tasks, seed=keys.seed if shuffle_classes else None)
    norm, norm_summary = _fit_normalization(dataset)
    model = SharedClassifier(make(0, head_size(count, spare_classes)), norm)
    choices = (
        _describe_data(dataset),
        _describe_groups(dataset, groups),
        f"Network: {summary}, and one shared head.",
        norm_summary,
    )
    stream = build_class_stream(keys, dataset, groups, model, **rest)
    return dataclasses.replace(stream, choices=choices)


def user_domain_stream(
    keys: Keys,
    datasets: Sequence[Dataset],
    *,
    spare_classes: int,
    factory: NetworkFactory = None,
    **rest: Any,
) -> Stream:
    """Builds one task from each data set. They share their classes, head and normalisation."""
    if len(datasets) < 2:
        raise InputError("The scenario domains needs two or more data sets: a --dataset for each.")
    datasets = align_domains(datasets)
    classes, form = datasets[0].classes, datasets[0].input_form
    make, summary = _take_network(rest, form, factory)
    # Statistics for each domain would have to be told an input's domain.
    norm, norm_summary = _fit_normalization(*datasets)
    model = SharedClassifier(make(0, head_size(len(classes), spare_classes)), norm)
    scenario = SharedHead(model, classes, (len(classes),) * len(datasets), form)
    choices = (
        *map(_describe_data, datasets),
        f"Tasks: {len(datasets)} domains, in that order.",
        f"Network: {summary}, and one shared head.",
        norm_summary,
    )
    stream = build_split_stream(keys, datasets, scenario, **rest)
    return dataclasses.replace(stream, choices=choices)


def user_permuted_stream(
    keys: Keys,
    datasets: Sequence[Dataset],
    *,
    tasks: int,
    factory: NetworkFactory = None,
    **rest: Any,
) -> Stream:
    """Builds tasks as in Permuted MNIST, but draws the validation examples at random."""
    (dataset,) = datasets
    size, classes = math.prod(dataset.input_form.shape), len(dataset.classes)
    network: nn.Module
    if factory:
        network, summary = CustomNetwork(0, classes, make_body(factory, (size,))), _OWN_NETWORK
    else:
        check_count("width", width := rest.pop("width"))
        network = MLP((width, width), classes)
        summary = f"mlp, with two dense layers of {width} units"
    norm, norm_summary = _fit_normalization(dataset)
    # Users' data is often sorted by class, so its first tenth would not be representative.
    order = np.random.default_rng(keys.seed).permutation(len(dataset.train.labels))
    rows = split_rows(order, dataset.train.labels, held_out=held_out_size(dataset), name="The data")
    shuffled = dataset._replace(train=dataset.train.take(np.concatenate(rows)))
    stream = build_permuted_stream(keys, shuffled, network, norm, tasks=tasks, **rest)
    choices = (
        _describe_data(dataset),
        f"Tasks: {tasks} orders of the {size} inputs.",
        f"Network: {summary}, and one shared head.",
        norm_summary,
    )
    return dataclasses.replace(stream, choices=choices)
