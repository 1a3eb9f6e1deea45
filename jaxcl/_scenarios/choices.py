"""Chooses a network and a normalisation for the user's own data, and says what it chose."""

from collections.abc import Iterable, Sequence

import flax.linen as nn
import numpy as np

from jaxcl._data.dataset import Dataset
from jaxcl._data.forms import chunks
from jaxcl._data.labels import Label
from jaxcl._networks.architectures import MLP, ConvNet, MLPWithHeads
from jaxcl._scenarios.scenario import Normalization
from jaxcl._utils.checks import check_choice
from jaxcl.errors import InputError

NETWORK_NAMES = ("auto", "convnet", "mlp")
_SMALLEST_CONVOLVED_SIDE = 8


def _normalized_width(dataset: Dataset) -> int:
    inputs = dataset.train.images
    return 1 if dataset.input_form.is_pixels and inputs.ndim == 2 else inputs.shape[-1]


def fit_normalization(datasets: Sequence[Dataset]) -> Normalization:
    """Returns the mean and standard deviation of the training data."""
    width = _normalized_width(datasets[0])
    parts = [chunk for dataset in datasets for chunk in chunks(dataset.train.images)]
    count = sum(chunk.size for chunk in parts) // width

    def rows(chunk: np.ndarray) -> np.ndarray:
        return chunk.reshape(-1, width).astype(np.float64)

    mean = sum(rows(chunk).sum(axis=0) for chunk in parts) / count
    std = np.sqrt(sum(((rows(chunk) - mean) ** 2).sum(axis=0) for chunk in parts) / count)
    std = np.where(std > 1e-6 * np.abs(mean), std, np.maximum(1, np.abs(mean)))
    return Normalization(*map(tuple, np.array([mean / 255, std / 255], np.float32).tolist()))


def choose_network(name: str, shape: tuple[int, ...]) -> type[ConvNet | MLPWithHeads]:
    """Returns the network of that name, or for "auto" the one that suits an example's shape."""
    check_choice("network", name, NETWORK_NAMES)
    if name == "convnet" and len(shape) == 1:
        raise InputError("network=convnet needs images, and these are feature vectors.")
    is_image = len(shape) > 1 and min(shape[:2]) >= _SMALLEST_CONVOLVED_SIDE
    return ConvNet if name == "convnet" or (name == "auto" and is_image) else MLPWithHeads


def describe_choices(
    datasets: Sequence[Dataset], tasks: str, network: nn.Module, heads: str = "one shared head"
) -> tuple[str, ...]:
    """Returns sentences on the data, the tasks, the network and the normalisation."""
    match network:
        case ConvNet(width=width):
            body = f"convnet, with three convolutions from {width} channels, a dense layer"
        case MLPWithHeads(width=width):
            body = f"mlp, with two dense layers of {16 * width} units"
        case MLP(hidden=(width, _)):
            body = f"mlp, with two dense layers of {width} units"
        case _:
            body = "your own, with its outputs as the features"
    each = "each feature" if datasets[0].train.images.ndim == 2 else "each channel"
    over = "all values" if _normalized_width(datasets[0]) == 1 else each
    return (
        *map(_describe_data, datasets),
        f"Tasks: {tasks}.",
        f"Network: {body}, and {heads}.",
        f"Normalisation: by the training mean and deviation of {over}.",
    )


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


def describe_groups(groups: Iterable[Sequence[Label]]) -> str:
    """Lists the classes of each task."""
    names = (list(map(str, group)) for group in groups)
    return " | ".join(", ".join(n) if len(n) < 5 else f"{n[0]}, ..., {n[-1]}" for n in names)
