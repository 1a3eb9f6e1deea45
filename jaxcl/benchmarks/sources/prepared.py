"""Reads data sets that tensorflow-datasets (TFDS) has prepared, without TensorFlow."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.benchmarks.sources.dataset import Dataset, Examples, Spec, checked_examples, reading


def find(data_dir: Path, name: str) -> Path | None:
    """Finds the newest version of a data set, from TFDS's root, its own folder or the version's."""
    place = data_dir.resolve()
    versions = [
        folder
        for folder in (*place.glob(f"{name}/*"), *place.glob("*"), place)
        if folder.parent.name == name
        and re.fullmatch(r"\d+\.\d+\.\d+", folder.name)
        and (folder / "dataset_info.json").is_file()
    ]
    return max(versions, key=lambda folder: [*map(int, folder.name.split("."))], default=None)


def read(folder: Path, spec: Spec) -> Dataset:
    """Reads the `train` and `test` splits in a version's folder."""
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import visibility
    except ImportError as error:
        raise ValueError(
            f'{folder} was prepared by TFDS. To read it, pip install "jaxcl[tfds]".'
        ) from error

    # The index of community data sets is in the cloud.
    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]), reading(folder):
        builder = tfds.builder_from_directory(folder)
        train, test = (_read_split(builder, split, spec) for split in ("train", "test"))
    return Dataset(train, test, f"TFDS {builder.info.full_name}")


def _read_split(builder: Any, split: str, spec: Spec) -> Examples:
    info = builder.info
    if split not in info.splits or not {"image", "label"} <= set(info.features):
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
    images, labels = (np.array([row[key] for row in rows]) for key in ("image", "label"))
    return checked_examples(images, labels, spec)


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
