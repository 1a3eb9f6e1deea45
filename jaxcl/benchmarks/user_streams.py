"""Chooses a network and a normalisation for the user's own data, and divides it into tasks."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcl._data.dataset import Dataset
from jaxcl._data.forms import chunks
from jaxcl._networks.architectures import MLP, ConvNet, MLPWithHeads
from jaxcl._utils.checks import check_choice, check_count
from jaxcl.benchmarks.permuted import build_permuted_stream
from jaxcl.benchmarks.scenario import Keys, Normalization, Stream, TaskSpec
from jaxcl.benchmarks.split import Classifier, Split, build_split_stream, split_by_class

_SMALLEST_CONVOLVED_SIDE = 8


def _fit_normalization(dataset: Dataset) -> tuple[Normalization, str]:
    """Returns the training data's mean and standard deviation, and a sentence that says so."""
    inputs, form = dataset.train.images, dataset.input_form
    width = 1 if form.is_pixels and inputs.ndim == 2 else inputs.shape[-1]
    count = inputs.size // width

    def rows(chunk: np.ndarray) -> np.ndarray:
        return chunk.reshape(-1, width).astype(np.float64)

    mean = sum(rows(chunk).sum(axis=0) for chunk in chunks(inputs)) / count
    std = np.sqrt(sum(((rows(chunk) - mean) ** 2).sum(axis=0) for chunk in chunks(inputs)) / count)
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


def user_split_stream(
    keys: Keys, datasets: Sequence[Dataset], *, tasks: int, network: str, width: int, **rest: Any
) -> Stream:
    """Assigns the classes to tasks in order. If they do not divide, early tasks get one more."""
    (dataset,) = datasets
    check_choice("network", network, ("auto", "convnet", "mlp"))
    check_count("width", width)
    if tasks > (most := len(dataset.classes) // 2):
        raise ValueError(
            f"A task needs two classes, so {len(dataset.classes)} make at most --tasks={most}, "
            f"not {tasks}."
        )
    form, groups = dataset.input_form, np.array_split(np.arange(len(dataset.classes)), tasks)
    if network == "auto":
        is_image = len(form.shape) > 1 and min(form.shape[:2]) >= _SMALLEST_CONVOLVED_SIDE
        network = "convnet" if is_image else "mlp"
    elif network == "convnet" and len(form.shape) == 1:
        raise ValueError("network=convnet needs images, and these are feature vectors.")
    kind, summary = {
        "convnet": (ConvNet, f"three convolutions from {width} channels, a dense layer"),
        "mlp": (MLPWithHeads, f"two dense layers of {16 * width} units"),
    }[network]
    norm, norm_summary = _fit_normalization(dataset)
    specs = tuple(TaskSpec(tuple(dataset.classes[i] for i in group), form) for group in groups)
    model = Classifier.for_tasks(kind(0, 0, width), (norm,) * tasks, specs)
    scenario = Split(model, specs, form.shape)
    stream = build_split_stream(keys, split_by_class(dataset, groups), scenario, **rest)
    names = ([str(label) for label in spec.classes] for spec in specs)
    listed = (", ".join(each) if len(each) < 5 else f"{each[0]}, ..., {each[-1]}" for each in names)
    choices = (
        _describe_data(dataset),
        f"Tasks: {' | '.join(listed)}.",
        f"Network: {network}, with {summary}, and a head for each task.",
        norm_summary,
    )
    return dataclasses.replace(stream, choices=choices)


def user_permuted_stream(
    keys: Keys, datasets: Sequence[Dataset], *, tasks: int, width: int, **rest: Any
) -> Stream:
    """Builds tasks as in Permuted MNIST, but draws the validation examples at random."""
    (dataset,) = datasets
    check_count("width", width)
    norm, norm_summary = _fit_normalization(dataset)
    # Users' data is often sorted by class, so its first tenth would not be representative.
    order = np.random.default_rng(keys.seed).permutation(len(dataset.train.labels))
    shuffled = dataset._replace(train=dataset.train.take(order))
    network = MLP((width, width), len(dataset.classes))
    stream = build_permuted_stream(keys, shuffled, network, norm, tasks=tasks, **rest)
    choices = (
        _describe_data(dataset),
        f"Tasks: {tasks} orders of the {math.prod(dataset.input_form.shape)} inputs.",
        f"Network: mlp, with two dense layers of {width} units, and one shared head.",
        norm_summary,
    )
    return dataclasses.replace(stream, choices=choices)
