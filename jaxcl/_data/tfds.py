"""Reads data sets that tensorflow-datasets (TFDS) has prepared, without TensorFlow."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl._data.dataset import Dataset, Spec, checked_examples
from jaxcl._data.forms import resize
from jaxcl._data.image_files import typical_size
from jaxcl._utils.files import reading
from jaxcl.errors import InputError


def find(data_dir: Path, name: str) -> Path | None:
    """Returns the folder of a data set's newest version, which is `data_dir` or lies below it."""
    place = data_dir.resolve()
    versions = [
        folder
        for folder in (*place.glob(f"{name}/*"), *place.glob("*"), place)
        if folder.parent.as_posix().endswith(f"/{name}")
        and re.fullmatch(r"\d+\.\d+\.\d+", folder.name)
        and (folder / "dataset_info.json").is_file()
    ]
    return max(versions, key=lambda folder: [*map(int, folder.name.split("."))], default=None)


@contextlib.contextmanager
def _open_builder(folder: Path) -> Iterator[Any]:
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import visibility
    except ImportError as error:
        raise InputError(
            f'{folder} was prepared by TFDS. To read it, pip install "jaxcl[tfds]".'
        ) from error

    # Community data sets are switched off, because TFDS would fetch their index from the network.
    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]), reading(folder):
        yield tfds.builder_from_directory(folder)


def read(folder: Path, spec: Spec) -> Dataset:
    """Reads a benchmark's `train` and `test` splits from the folder of one version."""
    with _open_builder(folder) as builder:
        train, test = (
            checked_examples(np.array(images), np.array(labels), spec)
            for images, labels in (_read_split(builder, split) for split in ("train", "test"))
        )
    return Dataset(train, test, f"TFDS {builder.info.full_name}")


def read_user_data(name: str, data_dir: Path, *, longest: int) -> dict[str, tuple[Any, Any]]:
    """Returns {split: (inputs, labels)} of any data set, with images resized to a common size."""
    name, _, version = name.partition(":")
    home = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets"))
    places = [place.expanduser() for place in (data_dir, home)]
    found = (find(place / name / version if version else place, name) for place in places)
    if (folder := next(filter(None, found), None)) is None:
        infos = (info for place in places for info in place.glob(f"{name}/*/*/dataset_info.json"))
        configs = [info.parents[1].name for info in infos]
        raise FileNotFoundError(
            f"TFDS's {name} has configs. Name one, as in tfds:{name}/{min(configs)}."
            if configs
            else f"TFDS's {name} is in neither {places[0]} nor {places[1]}. Prepare it with "
            f"`tfds build {name}`, which may need TensorFlow, or give its folder as --data_dir."
        )
    arrays: dict[str, tuple[Any, Any]] = {}
    with _open_builder(folder) as builder:
        keys = builder.info.supervised_keys or ("image", "label")
        splits = [split for split in ("test", "validation") if split in builder.info.splits]
        for split in ("train", *splits):
            if len(arrays) < 2:
                inputs, labels = _read_split(builder, split, keys)
                # Where the labels of a test split are not public, TFDS sets them all to −1.
                if split == "train" or not np.all(np.equal(labels, -1)):
                    arrays[split] = inputs, labels
    examples = [example for inputs, _ in arrays.values() for example in inputs]
    if all(np.ndim(example) == 3 and example.dtype == np.uint8 for example in examples):
        size = typical_size((image.shape[:2] for image in arrays["train"][0]), longest=longest)
        return {key: ([resize(image, size) for image in x], y) for key, (x, y) in arrays.items()}
    return arrays


def _read_split(
    builder: Any, split: str, keys: Sequence[Any] = ("image", "label")
) -> tuple[list[np.ndarray], list[Any]]:
    info = builder.info
    if split not in info.splits or not all(key in list(info.features) for key in keys):
        raise InputError(f"it has no {split} split with an image and a label")
    # TFRecord is TFDS's default format, but TFDS itself reads it only through TensorFlow.
    if info.file_format is None or info.file_format.value == "tfrecord":
        records = (record for path in info.splits[split].filepaths for record in _tfrecords(path))
        rows = [info.features.deserialize_example_np(record) for record in records]
    else:
        source = builder.as_data_source(split=split)
        rows = list(source.__getitems__(range(len(source))))
    if len(rows) != (count := info.splits[split].num_examples):
        raise InputError(f"its {split} split has {len(rows)} of {count} examples")
    # TFDS shuffles the examples. Sorting by their ids, if any, restores the publisher's order.
    rows.sort(key=lambda row: row.get("id", 0))
    return [row[keys[0]] for row in rows], [row[keys[1]] for row in rows]


def _tfrecords(path: Path) -> Iterator[bytes]:
    """Yields a TFRecord file's records, each stored as length (8 bytes), CRC (4), data, CRC (4)."""
    import google_crc32c

    content, start = path.read_bytes(), 0
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 8], "little")
        data = content[start + 12 : end]
        crc = google_crc32c.value(data)
        masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
        if content[end : end + 4] != masked.to_bytes(4, "little"):
            raise InputError(f"{path.name} is damaged or cut short")
        yield data
        start = end + 4
