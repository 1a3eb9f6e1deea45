import json
import shutil
import socket
import struct
import sys

import google_crc32c
import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.core import visibility

from jaxcl._data.published.loading import load_dataset
from jaxcl.benchmarks import make_dataset, read_dataset
from tests.data.test_published import assert_holds, refusal
from tests.made_up import SIZES, random_parts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="array_record is for Linux only")


@pytest.fixture(autouse=True)
def offline_and_without_tensorflow(monkeypatch):
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("These tests have no network.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
        yield
    assert not attempts
    assert "tensorflow" not in sys.modules


def prepare(name, data_dir, *, version="3.0.2", file_format="array_record", per_class=2):
    """Has TFDS write made-up examples with the features of its own builder."""
    parts = random_parts(name, train_per_class=per_class, test_per_class=1)
    shape, classes = SIZES[name]
    is_grey = len(shape) == 2
    features = {
        "image": tfds.features.Image(shape=(*shape, 1) if is_grey else shape),
        "label": tfds.features.ClassLabel(num_classes=classes),
    }
    if not is_grey:
        features["id"] = tfds.features.Text()

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version(version)

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return dict(zip(("train", "test"), map(self._generate_examples, parts), strict=True))

        def _generate_examples(self, part):
            for index, (image, label) in enumerate(zip(*part, strict=True)):
                row = {"image": Image.fromarray(image), "label": int(label), "id": f"{index:05}"}
                yield index, {key: row[key] for key in features}

    Builder.name = "svhn_cropped" if name == "svhn" else name
    builder = Builder(data_dir=data_dir, file_format=file_format)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return parts, data_dir / Builder.name / version


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (crc // 2**15 + crc % 2**15 * 2**17 + 0xA282EAD8) % 2**32)


def rewrite_as_tfrecord(folder):
    """TFDS writes this format only through TensorFlow."""
    from array_record.python.array_record_module import ArrayRecordReader

    for path in list(folder.glob("*.array_record-*")):
        with path.with_name(path.name.replace("array_record", "tfrecord")).open("wb") as file:
            for record in ArrayRecordReader(str(path)).read_all():
                length = struct.pack("<Q", len(record))
                file.write(length + checksum(length) + record + checksum(record))
        path.unlink()
    info = folder / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))


def prepare_as(file_format, name, data_dir):
    if file_format != "tfrecord":
        return prepare(name, data_dir, file_format=file_format)
    parts, folder = prepare(name, data_dir)
    rewrite_as_tfrecord(folder)
    return parts, folder


@pytest.mark.parametrize(
    ("name", "file_format", "source"),
    [
        ("cifar100", "array_record", "TFDS cifar100/3.0.2 ("),
        ("cifar10", "tfrecord", "TFDS cifar10/3.0.2 ("),
        ("svhn", "parquet", "TFDS svhn_cropped/3.0.2 ("),
    ],
)
def test_numbered_examples_are_read_in_the_publisher_s_order(tmp_path, name, file_format, source):
    parts, _ = prepare_as(file_format, name, tmp_path)
    assert_holds(dataset := load_dataset(name, tmp_path), parts)
    assert dataset.source.startswith(source)


def test_grey_examples_keep_their_labels_and_lose_their_channel(tmp_path):
    parts, folder = prepare("fashion_mnist", tmp_path)
    for found, expected in zip(load_dataset("fashion_mnist", tmp_path)[:2], parts, strict=True):
        assert found.images.shape == expected.images.shape
        found, expected = (
            sorted(zip(map(np.ndarray.tobytes, images), labels, strict=True))
            for images, labels in (found, expected)
        )
        assert found == expected
    for data_dir in (tmp_path, folder.parent, folder):
        assert "is not in" in refusal("mnist", data_dir, FileNotFoundError)


def test_the_newest_finished_version_is_read_unless_one_is_given(tmp_path):
    _, old = prepare("cifar10", tmp_path, version="3.9.0", per_class=1)
    _, new = prepare("cifar10", tmp_path, version="3.10.0")
    shutil.copytree(old, old.with_name("incomplete.X_4.0.0"))
    for data_dir, count in ((tmp_path, 20), (new.parent, 20), (old, 10)):
        assert len(load_dataset("cifar10", data_dir).train.labels) == count


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord", "parquet"])
def test_damage_is_reported_with_the_folder(tmp_path, file_format):
    _, folder = prepare_as(file_format, "cifar10", tmp_path)
    (shard,) = folder.glob("*-train.*")
    whole = shard.read_bytes()
    for content in (whole[: len(whole) // 3], whole[:2000] + bytes(9) + whole[2009:], b""):
        shard.write_bytes(content)
        assert str(folder) in refusal("cifar10", tmp_path)
    shard.unlink()
    assert shard.name in refusal("cifar10", tmp_path)
    (folder / "dataset_info.json").write_text("{")
    assert str(folder) in refusal("cifar10", tmp_path)


def test_without_tfds_the_error_names_the_extra(tmp_path, monkeypatch):
    prepare("mnist", tmp_path)
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    assert "jaxcl[tfds]" in refusal("mnist", tmp_path)


def test_any_prepared_data_set_serves_as_the_user_s_own(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "home"))
    parts, _ = prepare("cifar10", tmp_path / "home")
    expected = make_dataset(*parts[0], *parts[1], image_size=16)
    for source in ("tfds:cifar10", "tfds:cifar10:3.0.2"):
        dataset = read_dataset(source, data_dir=tmp_path, image_size=16)
        assert (dataset.checksum, dataset.source) == (expected.checksum, source)
    with pytest.raises(FileNotFoundError, match="tfds build beans"):
        read_dataset("tfds:beans", data_dir=tmp_path)
