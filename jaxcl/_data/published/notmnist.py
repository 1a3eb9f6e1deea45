"""Reads the split of notMNIST that the 5-Datasets benchmark uses, which is two pickles."""

import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from jaxcl._data.dataset import Examples, Spec, checked_examples, reading
from jaxcl._data.published.pickles import load_dictionary
from jaxcl.errors import InputError

FILES = ("notmnist_train.pkl", "notmnist_test.pkl")
# The split's author enlarged the images from 28 × 28, and the benchmark uses them at that size.
_SHAPE = (32, 32)


def _parse(content: bytes, spec: Spec) -> Examples:
    match load_dictionary(content):
        case {"features": np.ndarray() as images, "labels": np.ndarray() as labels}:
            channels_last = np.moveaxis(images, 1, -1) if images.ndim == 4 else images
            return checked_examples(channels_last, labels, spec._replace(shape=_SHAPE))
    raise InputError("it does not hold the uint8 arrays 'features' and 'labels'")


def read(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads the pickles of the training and of the test examples."""
    splits = []
    for path in paths:
        with reading(path):
            splits.append(_parse(path.read_bytes(), spec))
    train, test = splits
    return train, test


def read_archive(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads both pickles from a zip archive in memory, so none of its names is used as a path."""
    (path,) = paths
    with reading(path), zipfile.ZipFile(path) as archive:
        members = {PurePosixPath(name).name: name for name in archive.namelist()}
        if missing := [name for name in FILES if name not in members]:
            raise InputError(f"it lacks {', '.join(missing)}")
        train, test = (_parse(archive.read(members[name]), spec) for name in FILES)
    return train, test
