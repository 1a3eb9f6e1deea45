"""Reads data sets that tensorflow-datasets (TFDS) has prepared, without TensorFlow."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl._data.dataset import Dataset, Spec, checked_examples, reading
from jaxcl._data.forms import resize
from jaxcl._data.image_files import usual_size


def find(data_dir: Path, name: str) -> Path | None:
    """Finds the newest version of a data set, from TFDS's root, its own folder or the version's."""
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
def _builder(folder: Path) -> Iterator[Any]:
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import visibility
    except ImportError as error:
        raise ValueError(
            f'{folder} was prepared by TFDS. To read it, pip install "jaxcl[tfds]".'
        ) from error

    # The index of community data sets is in the cloud.
    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]), reading(folder):
        yield tfds.builder_from_directory(folder)


def read(folder: Path, spec: Spec) -> Dataset:
    """Reads the `train` and `test` splits in a version's folder."""
    with _builder(folder) as builder:
        train, test = (
            checked_examples(np.array(images), np.array(labels), spec)
            for images, labels in (_read_split(builder, split) for split in ("train", "test"))
        )
    return Dataset(train, test, f"TFDS {builder.info.full_name}")


def read_own(name: str, data_dir: Path, *, longest: int) -> dict[str, tuple[Any, Any]]:
    """{part: (inputs, labels)} of any data set, with images at one size of at most `longest`."""
    name, _, version = name.partition(":")
    home = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets"))
    places = [place.expanduser() for place in (data_dir, home)]
    found = (find(place / name / version if version else place, name) for place in places)
    if (folder := next(filter(None, found), None)) is None:
        configs = [
            c.parents[1].name for p in places for c in p.glob(f"{name}/*/*/dataset_info.json")
        ]
        raise FileNotFoundError(
            f"TFDS's {name} has configs. Name one, as in tfds:{name}/{min(configs)}."
            if configs
            else f"TFDS's {name} is in neither {places[0]} nor {places[1]}. Prepare it with "
            f"`tfds build {name}`, which may need TensorFlow, or give its folder as --data_dir."
        )
    parts: dict[str, tuple[Any, Any]] = {}
    with _builder(folder) as builder:
        keys = builder.info.supervised_keys or ("image", "label")
        splits = [split for split in ("test", "validation") if split in builder.info.splits]
        for split in ("train", *splits):
            if len(parts) < 2:
                inputs, labels = _read_split(builder, split, keys)
                # TFDS labels a test split whose labels are not public with −1.
                if split == "train" or not np.all(np.equal(labels, -1)):
                    parts[split] = inputs, labels
    examples = [example for inputs, _ in parts.values() for example in inputs]
    if all(np.ndim(example) == 3 and example.dtype == np.uint8 for example in examples):
        size = usual_size((image.shape[:2] for image in parts["train"][0]), longest=longest)
        return {part: ([resize(image, size) for image in x], y) for part, (x, y) in parts.items()}
    return parts


def _read_split(
    builder: Any, split: str, keys: Sequence[Any] = ("image", "label")
) -> tuple[list[np.ndarray], list[Any]]:
    info = builder.info
    if split not in info.splits or not all(key in list(info.features) for key in keys):
        raise ValueError(f"it has no {split} split with an image and a label")
    # TFDS's default format, which it reads only through TensorFlow.
    if info.file_format is None or info.file_format.value == "tfrecord":
        records = (record for path in info.splits[split].filepaths for record in _tfrecords(path))
        rows = [info.features.deserialize_example_np(record) for record in records]
    else:
        source = builder.as_data_source(split=split)
        rows = list(source.__getitems__(range(len(source))))
    if len(rows) != (count := info.splits[split].num_examples):
        raise ValueError(f"its {split} split has {len(rows)} of {count} examples")
    # TFDS shuffles. Where it numbers the examples, the publisher's order can be restored.
    rows.sort(key=lambda row: row.get("id", 0))
    return [row[keys[0]] for row in rows], [row[keys[1]] for row in rows]


def _tfrecords(path: Path) -> Iterator[bytes]:
    """Splits a file into its records. Each is a length and its checksum, then data and theirs."""
    import google_crc32c

    content, start = path.read_bytes(), 0
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 8], "little")
        data = content[start + 12 : end]
        crc = google_crc32c.value(data)
        masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
        if content[end : end + 4] != masked.to_bytes(4, "little"):
            raise ValueError(f"{path.name} is damaged or cut short")
        yield data
        start = end + 4
