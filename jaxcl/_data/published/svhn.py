"""Reads SVHN's cropped digits from their MATLAB files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcl._data.dataset import Examples, Spec, checked_examples, reading
from jaxcl.errors import InputError

FILES = ("train_32x32.mat", "test_32x32.mat")


def read(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads the training and test examples from the two `FILES`, which label the digit 0 as 10."""
    import scipy.io

    def read_split(path: Path) -> Examples:
        with reading(path):
            arrays = scipy.io.loadmat(path)
            if not {"X", "y"} <= arrays.keys():
                raise InputError("it lacks X or y")
            digits = np.where(arrays["y"] == 10, 0, arrays["y"])
            return checked_examples(np.moveaxis(arrays["X"], -1, 0), digits, spec)

    train, test = map(read_split, paths)
    return train, test
