"""Reads `.npz` files: a benchmark's data set, or the demo's digits that come with the package."""

import importlib.resources
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcl._data.dataset import Dataset, Examples, Spec, checked_examples
from jaxcl._utils.archives import Archive
from jaxcl._utils.files import reading
from jaxcl.errors import InputError

_KEYS = ("x_train", "y_train", "x_test", "y_test")
_DEMO_TEST_SIZE = 1000


def read(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads an `.npz` file with the arrays `x_train`, `y_train`, `x_test` and `y_test`."""
    (path,) = paths
    with reading(path), path.open("rb") as file:
        archive = Archive(file)
        if missing := [key for key in _KEYS if key not in archive]:
            raise InputError(f"it lacks {', '.join(missing)}")
        return (
            checked_examples(archive["x_train"], archive["y_train"], spec),
            checked_examples(archive["x_test"], archive["y_test"], spec),
        )


def read_demo_digits() -> Dataset:
    """Reads the packaged MNIST digits: 400 of each class for training, and 100 for testing."""
    resource = importlib.resources.files("jaxcl._data.published") / "mnist_5k.npz"
    with resource.open("rb") as file, np.load(file) as archive:
        digits = Examples(archive["images"], archive["labels"])
    # The file cycles through the classes, so every slice of it is balanced.
    train, test = digits.take(np.s_[:-_DEMO_TEST_SIZE]), digits.take(np.s_[-_DEMO_TEST_SIZE:])
    return Dataset(train, test, "5,000 MNIST digits packaged with jaxcl")
