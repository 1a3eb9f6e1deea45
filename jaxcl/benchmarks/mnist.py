"""Reads MNIST: the publisher's IDX files, or the 5,000 digits that come with the package."""

import gzip
import hashlib
import importlib.resources
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

_FILES = (
    ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
)
_FOLDERS = ("mnist", "MNIST/raw", "MNIST", ".")  # Ours first, then torchvision's.
_DEMO_TEST_SIZE = 1000


class Examples(NamedTuple):
    """Images (n, 28, 28) and labels (n,), both uint8."""

    images: np.ndarray
    labels: np.ndarray


class Dataset(NamedTuple):
    """A data set's two parts."""

    train: Examples
    test: Examples

    @property
    def checksum(self) -> str:
        """The start of the SHA-256 of all pixels and labels, however they were stored."""
        content = b"".join(array.tobytes() for part in self for array in part)
        return hashlib.sha256(content).hexdigest()[:16]


def read_idx(path: Path) -> np.ndarray:
    """Reads an IDX file of unsigned bytes, gzipped or not."""
    content = path.read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        magic, dimensions = struct.unpack_from("3sB", content)
        if magic != b"\x00\x00\x08":
            raise ValueError(f"{path} is not an IDX file of unsigned bytes.")
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
    except (EOFError, OSError, struct.error, zlib.error) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}.") from error
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
    if values.size != math.prod(shape):
        raise ValueError(f"{path} holds {values.size} values, but its header gives {shape}.")
    return values.reshape(shape)


def _find(data_dir: Path, name: str) -> Path:
    for folder in _FOLDERS:
        # Some unpackers turn "-idx" into ".idx".
        for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")):
            if (path := data_dir / folder / spelling).is_file():
                return path
    names = ", ".join(f"{name}.gz" for pair in _FILES for name in pair)
    raise FileNotFoundError(
        f"MNIST's {name} is not in {data_dir}. Put {names} in {data_dir / 'mnist'}, or give "
        "their folder with --data_dir."
    )


def load_mnist(data_dir: Path) -> Dataset:
    """Reads the four official files from `data_dir`, or from its MNIST folder."""
    parts = []
    for image_name, label_name in _FILES:
        image_path, label_path = _find(data_dir, image_name), _find(data_dir, label_name)
        images, labels = read_idx(image_path), read_idx(label_path)
        if images.shape[1:] != (28, 28) or not len(images):
            raise ValueError(f"{image_path} has shape {images.shape}, not (n, 28, 28).")
        if labels.shape != images.shape[:1] or labels.max() > 9:
            raise ValueError(
                f"{label_path} does not hold a digit for each of {len(images)} images."
            )
        parts.append(Examples(images, labels))
    return Dataset(*parts)


def load_demo_digits() -> Dataset:
    """The packaged digits: 400 of each class for training, and 100 for testing."""
    resource = importlib.resources.files("jaxcl.benchmarks") / "data" / "mnist_5k.npz"
    with resource.open("rb") as file, np.load(file) as archive:
        images, labels = archive["images"], archive["labels"]
    # The file cycles through the classes, so every slice of it is balanced.
    train, test = slice(-_DEMO_TEST_SIZE), slice(-_DEMO_TEST_SIZE, None)
    return Dataset(Examples(images[train], labels[train]), Examples(images[test], labels[test]))
