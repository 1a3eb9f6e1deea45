"""Reads the binary and Python versions of CIFAR-10 and CIFAR-100, unpacked or not."""

import gzip
import io
import tarfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from jaxcl._data.dataset import Examples, Spec, checked_examples, reading
from jaxcl._data.published.pickles import load_dictionary
from jaxcl.errors import InputError

_PIXELS = 3 * 32 * 32


def _to_examples(pixels: np.ndarray, labels: np.ndarray, spec: Spec) -> Examples:
    return checked_examples(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, spec)


def _parse_binary(content: bytes, spec: Spec) -> Examples:
    """Parses records of labels and pixels. CIFAR-100 has a coarse label before the fine one."""
    labels = 2 if spec.classes == 100 else 1
    if len(content) % (labels + _PIXELS):
        raise InputError(f"its {len(content)} bytes are not whole records of {labels + _PIXELS}")
    records = np.frombuffer(content, np.uint8).reshape(-1, labels + _PIXELS)
    return _to_examples(records[:, labels:], records[:, labels - 1], spec)


def _parse_pickle(content: bytes, spec: Spec) -> Examples:
    """Parses a pickled batch without running any code that it names."""
    batch, label_key = load_dictionary(content), "fine_labels" if spec.classes == 100 else "labels"
    if label_key in batch and isinstance(batch.get("data"), np.ndarray):
        return _to_examples(batch["data"], np.array(batch[label_key]), spec)
    raise InputError(f"it is not a batch of {spec.title}")


def _parse_batches(
    paths: Iterable[Path], read_bytes: Callable[[Path], bytes], spec: Spec
) -> tuple[Examples, Examples]:
    """Returns the training and test examples. The last path is that of the test batch."""
    batches = []
    for path in paths:
        parse = _parse_binary if path.suffix == ".bin" else _parse_pickle
        with reading(path):
            batches.append(parse(read_bytes(path), spec))
    *train, test = batches
    return Examples(*map(np.concatenate, zip(*train, strict=True))), test


def read(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads unpacked files: the training batches, followed by the test batch."""
    return _parse_batches(paths, Path.read_bytes, spec)


def read_archive(
    paths: Sequence[Path], spec: Spec, *, folder: str, files: Sequence[str]
) -> tuple[Examples, Examples]:
    """Reads the batches `files` from a `.tar.gz` archive that would unpack to `folder`.

    The archive is read in memory, so no name in it is ever used as a path on disk.
    """
    (path,) = paths
    with reading(path):
        # tarfile's own decompression stops before it reaches gzip's checksum.
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress(path.read_bytes()))) as tar:
            contents = {
                PurePosixPath(member.name).name: file.read()
                for member in tar
                if member.isfile() and (file := tar.extractfile(member))
            }
        if missing := [name for name in files if name not in contents]:
            raise InputError(f"it lacks {', '.join(missing)}")
    members = [path / folder / name for name in files]
    return _parse_batches(members, lambda member: contents[member.name], spec)
