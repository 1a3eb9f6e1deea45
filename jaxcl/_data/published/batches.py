"""Reads the data sets that come as batches, which are files with both images and labels.

These are CIFAR-10, CIFAR-100, SVHN and the split of notMNIST that the 5-Datasets benchmark uses.
"""

import gzip
import io
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from jaxcl._data.dataset import Examples, Spec, checked_examples
from jaxcl._data.published.pickles import load_dictionary
from jaxcl._utils.files import reading
from jaxcl.errors import InputError

SVHN_FILES = ("train_32x32.mat", "test_32x32.mat")
NOTMNIST_FILES = ("notmnist_train.pkl", "notmnist_test.pkl")
_CIFAR_PIXELS = 3 * 32 * 32


def _cifar_examples(pixels: np.ndarray, labels: np.ndarray, spec: Spec) -> Examples:
    return checked_examples(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, spec)


def _parse_cifar_binary(content: bytes, spec: Spec) -> Examples:
    """Parses records of labels and pixels. CIFAR-100 has a coarse label before the fine one."""
    labels = 2 if spec.classes == 100 else 1
    if len(content) % (size := labels + _CIFAR_PIXELS):
        raise InputError(f"its {len(content)} bytes are not whole records of {size}")
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    return _cifar_examples(records[:, labels:], records[:, labels - 1], spec)


def _parse_cifar_pickle(content: bytes, spec: Spec) -> Examples:
    """Parses a pickled batch without running any code that it names."""
    batch, label_key = load_dictionary(content), "fine_labels" if spec.classes == 100 else "labels"
    if label_key in batch and isinstance(batch.get("data"), np.ndarray):
        return _cifar_examples(batch["data"], np.array(batch[label_key]), spec)
    raise InputError(f"it is not a batch of {spec.title}")


def _parse_svhn(content: bytes, spec: Spec) -> Examples:
    """Parses a MATLAB file, which labels the digit 0 as 10."""
    import scipy.io

    arrays = scipy.io.loadmat(io.BytesIO(content))
    if not {"X", "y"} <= arrays.keys():
        raise InputError("it lacks X or y")
    digits = np.where(arrays["y"] == 10, 0, arrays["y"])
    return checked_examples(np.moveaxis(arrays["X"], -1, 0), digits, spec)


def _parse_notmnist(content: bytes, spec: Spec) -> Examples:
    """Parses a pickle, whose author enlarged the images to the 32 × 32 that the benchmark uses."""
    match load_dictionary(content):
        case {"features": np.ndarray() as images, "labels": np.ndarray() as labels}:
            channels_last = np.moveaxis(images, 1, -1) if images.ndim == 4 else images
            return checked_examples(channels_last, labels, spec._replace(shape=(32, 32)))
    raise InputError("it does not hold the uint8 arrays 'features' and 'labels'")


_PARSER_BY_SUFFIX = {
    ".bin": _parse_cifar_binary,
    "": _parse_cifar_pickle,
    ".mat": _parse_svhn,
    ".pkl": _parse_notmnist,
}


def read(
    paths: Iterable[Path], spec: Spec, read_bytes: Callable[[Path], bytes] = Path.read_bytes
) -> tuple[Examples, Examples]:
    """Reads the training batches, followed by the test batch."""
    batches = []
    for path in paths:
        with reading(path):
            batches.append(_PARSER_BY_SUFFIX[path.suffix](read_bytes(path), spec))
    *train, test = batches
    return Examples(*map(np.concatenate, zip(*train, strict=True))), test


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each file in a `.zip` or `.tar.gz` archive."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            yield from ((name, archive.read(name)) for name in archive.namelist())
    else:
        # tarfile's own decompression stops before it reaches gzip's checksum.
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress(path.read_bytes()))) as tar:
            for member in tar:
                if member.isfile() and (file := tar.extractfile(member)):
                    yield member.name, file.read()


def read_archive(
    paths: Sequence[Path], spec: Spec, *, files: Sequence[str]
) -> tuple[Examples, Examples]:
    """Reads the batches `files` from an archive in memory, so no name in it is used as a path."""
    (path,) = paths
    with reading(path):
        contents = {PurePosixPath(name).name: content for name, content in _members(path)}
        if missing := [name for name in files if name not in contents]:
            raise InputError(f"it lacks {', '.join(missing)}")
    return read([path / name for name in files], spec, lambda member: contents[member.name])
