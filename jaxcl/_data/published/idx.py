"""Reads the IDX files of MNIST and Fashion-MNIST, and tells the two apart."""

import gzip
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcl._data.dataset import Examples, Spec, checked_examples, checked_images
from jaxcl._utils.files import reading
from jaxcl.errors import InputError

FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
# The two data sets have the same file names and shapes, so the arrays' CRC-32s tell them apart.
_TITLE_BY_CRC = {
    **dict.fromkeys((0xF3639B56, 0xBA07E8EF, 0xE4CA5F57, 0xEE8604D9), "MNIST"),
    **dict.fromkeys((0xAE65DCCD, 0x2ED6E46A, 0x12728439, 0x242BC73F), "Fashion-MNIST"),
}


def _read_array(path: Path) -> np.ndarray:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    if len(content) < 4 or not content.startswith(b"\x00\x00\x08"):
        raise InputError("it is not an IDX file of unsigned bytes")
    dimensions = content[3]
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
    if values.size != math.prod(shape):
        raise InputError(f"it holds {values.size} values, but its header gives {shape}")
    return values.reshape(shape)


def read_array(path: Path) -> np.ndarray:
    """Reads one IDX file of unsigned bytes, which may be compressed."""
    with reading(path):
        return _read_array(path)


def _read_checked_array(path: Path, spec: Spec) -> np.ndarray:
    array = _read_array(path)
    if (owner := _TITLE_BY_CRC.get(zlib.crc32(array.data), spec.title)) != spec.title:
        raise InputError(f"it belongs to {owner}, not to {spec.title}")
    return array


def spellings(name: str) -> tuple[str, ...]:
    """Returns the names that one of `FILES` may have, in order of preference."""
    plain = name.removesuffix(".gz")
    # Some decompression tools turn "-idx" into ".idx".
    return plain, name, plain.replace("-idx", ".idx")


def find(folder: Path, name: str) -> Path | None:
    """Returns the path of one of `FILES` in a folder, whether it is compressed or not."""
    return next(filter(Path.is_file, (folder / spelling for spelling in spellings(name))), None)


def identify(folder: Path) -> str:
    """Returns which data set a folder holds, going by its checksum or else by its name."""
    place = folder.resolve()
    name = place.parent.name if place.name == "raw" else place.name
    title = "Fashion-MNIST" if "fashion" in name.lower() else "MNIST"
    if (path := find(folder, FILES[1])) is None:
        return title
    return _TITLE_BY_CRC.get(zlib.crc32(read_array(path).data), title)


def read(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads the training and test examples from the paths of the four `FILES`."""

    def read_split(image_path: Path, label_path: Path) -> Examples:
        with reading(image_path):
            images = checked_images(_read_checked_array(image_path, spec), spec)
        with reading(label_path):
            return checked_examples(images, _read_checked_array(label_path, spec), spec)

    return read_split(*paths[:2]), read_split(*paths[2:])
