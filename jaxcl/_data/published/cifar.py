"""Reads the binary and Python versions of CIFAR-10 and CIFAR-100, unpacked or not."""

import gzip
import io
import pickle
import tarfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from jaxcl._data.dataset import Examples, Spec, checked_examples, concatenate, reading

_PIXELS = 3 * 32 * 32
_ARRAY_NAMES = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}


class _Inert:
    """Keeps the state that a pickle would have handed to NumPy."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """Imports nothing. Not even NumPy is called: it can be made to take bytes for pointers."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _ARRAY_NAMES:
            raise ValueError(f"it would run {module}.{name}, which no CIFAR file does")
        return _Inert


def _examples(pixels: np.ndarray, labels: np.ndarray, spec: Spec) -> Examples:
    return checked_examples(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, spec)


def parse_binary(content: bytes, spec: Spec) -> Examples:
    """Parses records of labels and pixels. CIFAR-100 has a coarse label before the fine one."""
    labels = 2 if spec.classes == 100 else 1
    if len(content) % (labels + _PIXELS):
        raise ValueError(f"its {len(content)} bytes are not whole records of {labels + _PIXELS}")
    records = np.frombuffer(content, np.uint8).reshape(-1, labels + _PIXELS)
    return _examples(records[:, labels:], records[:, labels - 1], spec)


def parse_pickle(content: bytes, spec: Spec) -> Examples:
    """Parses a pickled batch without running any code that it names."""
    batch = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    label_key = b"fine_labels" if spec.classes == 100 else b"labels"
    if isinstance(batch, dict) and label_key in batch:
        match batch.get(b"data"):
            case _Inert(state=(_, shape, _Inert(args=("u1" | b"u1", *_)), fortran, bytes(data))):
                pixels = np.frombuffer(data, np.uint8).reshape(shape, order="F" if fortran else "C")
                return _examples(pixels, np.array(batch[label_key]), spec)
    raise ValueError(f"it is not a batch of {spec.title}")


class Version(NamedTuple):
    """One of the forms in which CIFAR is published.

    Attributes:
        name: What the publisher calls it.
        archive: The file to download.
        folder: What the archive unpacks to.
        files: The training batches, and then the test batch.
        parse: Turns a batch's bytes into examples.
    """

    name: str
    archive: str
    folder: str
    files: tuple[str, ...]
    parse: Callable[[bytes, Spec], Examples]

    def read(self, paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
        """Reads the unpacked `files`."""
        return self._parts(paths, Path.read_bytes, spec)

    def read_archive(self, paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
        """Reads the `archive` in memory, so that none of its names is used as a path."""
        (path,) = paths
        # tarfile would stop short of gzip's checksum.
        with (
            reading(path),
            tarfile.open(fileobj=io.BytesIO(gzip.decompress(path.read_bytes()))) as tar,
        ):
            contents = {
                PurePosixPath(member.name).name: file.read()
                for member in tar
                if member.isfile() and (file := tar.extractfile(member))
            }
            if missing := [name for name in self.files if name not in contents]:
                raise ValueError(f"it lacks {', '.join(missing)}")
        members = [path / self.folder / name for name in self.files]
        return self._parts(members, lambda member: contents[member.name], spec)

    def _parts(
        self, paths: Iterable[Path], content: Callable[[Path], bytes], spec: Spec
    ) -> tuple[Examples, Examples]:
        batches = []
        for path in paths:
            with reading(path):
                batches.append(self.parse(content(path), spec))
        return concatenate(batches[:-1]), batches[-1]


_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
CIFAR10 = (
    Version(
        "binary version",
        "cifar-10-binary.tar.gz",
        "cifar-10-batches-bin",
        tuple(f"{batch}.bin" for batch in _BATCHES),
        parse_binary,
    ),
    Version(
        "Python version", "cifar-10-python.tar.gz", "cifar-10-batches-py", _BATCHES, parse_pickle
    ),
)
CIFAR100 = (
    Version(
        "binary version",
        "cifar-100-binary.tar.gz",
        "cifar-100-binary",
        ("train.bin", "test.bin"),
        parse_binary,
    ),
    Version(
        "Python version",
        "cifar-100-python.tar.gz",
        "cifar-100-python",
        ("train", "test"),
        parse_pickle,
    ),
)
