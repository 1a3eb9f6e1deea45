"""Picks a network and a normalisation for the user's own data, and deals it out into tasks."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxcl._data.dataset import Dataset, Examples
from jaxcl._data.forms import chunks
from jaxcl._networks.architectures import MLP, ConvNet, MLPWithHeads
from jaxcl._utils.checks import check_choice, check_count
from jaxcl.benchmarks.permuted import Permuted, permuted_tasks
from jaxcl.benchmarks.scenario import Colours, Keys, Reading, Stream
from jaxcl.benchmarks.split import Classifier, Split, image_tasks, split_by_class

_SMALLEST_CONVOLVED_SIDE = 8


def _colours(dataset: Dataset) -> tuple[Colours, str]:
    """The training data's statistics, and a sentence on them."""
    inputs, form = dataset.train.images, dataset.input_form
    width = 1 if form.is_pixels and inputs.ndim == 2 else inputs.shape[-1]
    count = inputs.size // width

    def rows(chunk: np.ndarray) -> np.ndarray:
        return chunk.reshape(-1, width).astype(np.float64)

    mean = sum(rows(chunk).sum(axis=0) for chunk in chunks(inputs)) / count
    std = np.sqrt(sum(((rows(chunk) - mean) ** 2).sum(axis=0) for chunk in chunks(inputs)) / count)
    std = np.where(std > 1e-6 * np.abs(mean), std, np.maximum(1, np.abs(mean)))
    over = "all values" if width == 1 else "each feature" if inputs.ndim == 2 else "each channel"
    colours = Colours(*map(tuple, np.array([mean / 255, std / 255], np.float32).tolist()))
    return colours, f"Normalisation: by the training mean and deviation of {over}."


def _describe(dataset: Dataset) -> str:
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


def own_split_stream(
    keys: Keys,
    datasets: Sequence[Dataset],
    *,
    tasks: int,
    evaluate_on: str,
    validation_share: float,
    max_images: int,
    network: str,
    width: int,
) -> Stream:
    """Deals the classes out in order. If they do not divide, the first tasks get one more."""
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
        is_picture = len(form.shape) > 1 and min(form.shape[:2]) >= _SMALLEST_CONVOLVED_SIDE
        network = "convnet" if is_picture else "mlp"
    elif network == "convnet" and len(form.shape) == 1:
        raise ValueError("network=convnet needs images, and these are feature vectors.")
    kind, summary = {
        "convnet": (ConvNet, f"three convolutions from {width} channels, a dense layer"),
        "mlp": (MLPWithHeads, f"two dense layers of {16 * width} units"),
    }[network]
    colours, normalisation = _colours(dataset)
    readings = tuple(Reading(tuple(dataset.classes[i] for i in group), form) for group in groups)
    model = Classifier.of(kind(0, 0, width), (colours,) * tasks, readings)
    scenario = Split(model, readings, form.shape)
    makers = image_tasks(
        np.random.default_rng(keys.seed),
        split_by_class(dataset, groups),
        scenario,
        validation_share=validation_share,
        evaluate_on=evaluate_on,
        max_images=max_images,
    )
    dealt = " | ".join(
        ", ".join(
            map(
                str,
                one.classes if len(one.classes) < 5 else (one.classes[0], "...", one.classes[-1]),
            )
        )
        for one in readings
    )
    choices = (
        _describe(dataset),
        f"Tasks: {dealt}.",
        f"Network: {network}, with {summary}, and a head for each task.",
        normalisation,
    )
    return Stream(scenario.init(keys.init), makers, scenario, choices)


def own_permuted_stream(
    keys: Keys, datasets: Sequence[Dataset], *, tasks: int, evaluate_on: str, width: int
) -> Stream:
    """Permuted MNIST's protocol, with the validation examples drawn at random."""
    (dataset,) = datasets
    check_count("width", width)
    colours, normalisation = _colours(dataset)
    scenario = Permuted(
        MLP((width, width), len(dataset.classes)),
        tuple(jax.random.key_data(keys.data).tolist()),
        colours,
        Reading(dataset.classes, dataset.input_form),
    )
    # Data is often sorted by class.
    order = np.random.default_rng(keys.seed).permutation(len(dataset.train.labels))
    shuffled = dataset._replace(train=Examples(*(array[order] for array in dataset.train)))
    choices = (
        _describe(dataset),
        f"Tasks: {tasks} orders of the {math.prod(dataset.input_form.shape)} inputs.",
        f"Network: mlp, with two dense layers of {width} units, and one shared head.",
        normalisation,
    )
    makers = permuted_tasks(scenario, shuffled, count=tasks, evaluate_on=evaluate_on)
    return Stream(scenario.init(keys.init), makers, scenario, choices)
