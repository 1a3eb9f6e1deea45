import gzip
import io
import os
import pickle
import re
import shutil
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

from jaxcl._data.dataset import Dataset, Examples
from jaxcl._data.published import catalog
from jaxcl._data.published.idx import _TITLE_BY_CRC
from jaxcl._data.published.loading import load_dataset
from tests import made_up
from tests.made_up import SIZES, idx, save_image, wnid, write_idx

DIGITS = load_dataset("demo_digits", Path("nowhere"))
SMALL = [Examples(part.images[:50], part.labels[:50]) for part in (DIGITS.train, DIGITS.test)]


def write(name, data_dir):
    return made_up.write_dataset(name, data_dir, train_per_class=2, test_per_class=1)


def assert_holds(dataset, parts):
    for found, expected in zip(dataset[:2], parts, strict=True):
        np.testing.assert_array_equal(found.images, expected.images, strict=True)
        np.testing.assert_array_equal(found.labels, expected.labels, strict=True)


def refusal(name, data_dir, kind=ValueError):
    with pytest.raises(kind) as caught:
        load_dataset(name, data_dir)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def flat(value, shape):
    """An image that JPEG does not change."""
    return np.full(shape, value, np.uint8)


def test_the_demo_digits_are_balanced_and_the_parts_are_disjoint():
    assert DIGITS.train.images.shape == (4000, 28, 28)
    np.testing.assert_array_equal(np.bincount(DIGITS.train.labels[:400]), 40)
    np.testing.assert_array_equal(np.bincount(DIGITS.test.labels), 100)
    train, test = ({x.tobytes() for x in part.images} for part in DIGITS[:2])
    assert not train & test


def test_the_checksum_depends_on_the_content_alone():
    assert DIGITS.checksum == "f386f0e516db30df"  # Stored results carry this value.
    train = DIGITS.train._replace(images=np.asfortranarray(DIGITS.train.images))
    assert Dataset(train, DIGITS.test, "elsewhere").checksum == DIGITS.checksum
    test = DIGITS.test._replace(labels=DIGITS.test.labels[::-1])
    assert DIGITS._replace(test=test).checksum != DIGITS.checksum


@pytest.mark.parametrize("name", SIZES)
def test_every_data_set_is_read_from_its_folder_or_the_one_above(tmp_path, name):
    write(name, tmp_path)
    dataset = load_dataset(name, tmp_path)
    shape, classes = SIZES[name]
    for (images, labels), per_class in zip(dataset[:2], (2, 1), strict=True):
        assert images.shape == (classes * per_class, *shape)
        assert images.dtype == labels.dtype == np.uint8
        assert np.bincount(labels).tolist() == [per_class] * classes
    assert f"{2 * classes} training and {classes} test images, not the official" in dataset.source
    assert "/" not in dataset.source
    assert load_dataset(name, tmp_path / name).checksum == dataset.checksum


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("mnist", "MNIST/raw"),
        ("fashion_mnist", "FashionMNIST/raw"),
        ("cifar10", "."),
        ("cifar100", "."),
        ("svhn", "."),
    ],
)
def test_torchvision_s_layout_gives_every_pixel_and_label(tmp_path, name, folder):
    parts = write(name, tmp_path)
    shutil.copytree(tmp_path / name, tmp_path / "root" / folder)
    assert_holds(load_dataset(name, tmp_path / "root"), parts)


def test_the_source_has_no_remark_if_the_counts_are_official(tmp_path, monkeypatch):
    entry = catalog.CATALOG["cifar100"]
    entry = entry._replace(spec=entry.spec._replace(counts=(200, 100)))
    monkeypatch.setitem(catalog.CATALOG, "cifar100", entry)
    write("cifar100", tmp_path)
    assert load_dataset("cifar100", tmp_path).source == "CIFAR-100 binary version"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "t10k-labels-idx1-ubyte.gz"),
        ("fashion_mnist", "train-images-idx3-ubyte.gz"),
        ("notmnist", "notmnist.zip"),
        ("cifar10", "cifar-10-binary.tar.gz"),
        ("cifar100", "cifar-100-binary.tar.gz"),
        ("svhn", "test_32x32.mat"),
        ("mini_imagenet", "one folder of images per class"),
        ("tiny_imagenet", "val/val_annotations.txt"),
    ],
)
def test_without_data_the_error_says_which_files_go_where(tmp_path, name, file):
    message = refusal(name, tmp_path / "data", FileNotFoundError)
    assert file in message
    assert f"in {tmp_path / 'data' / name}" in message
    is_public = name not in ("notmnist", "mini_imagenet", "tiny_imagenet")
    assert ("--download" in message) == ("needs TensorFlow" in message) == is_public
    assert not (tmp_path / "data").exists()


def test_an_unknown_name_is_answered_with_the_known_ones(tmp_path):
    assert "cifar100" in refusal("cifar", tmp_path)


FILES = [
    ("mnist", "train-images-idx3-ubyte.gz"),
    ("cifar10", "cifar-10-batches-bin/data_batch_3.bin"),
    ("cifar100", "cifar-100-binary/test.bin"),
    ("svhn", "test_32x32.mat"),
]


@pytest.mark.parametrize(("name", "file"), FILES)
def test_a_missing_file_is_named(tmp_path, name, file):
    write(name, tmp_path)
    (path := tmp_path / name / file).unlink()
    assert f"Put {path.name} in {path.parent}" in refusal(name, tmp_path, FileNotFoundError)


@pytest.mark.parametrize(("name", "file"), [*FILES, ("notmnist", "Test/C/*.png")])
def test_a_damaged_file_is_named(tmp_path, name, file):
    write(name, tmp_path)
    (path,) = (tmp_path / name).glob(file)
    whole = path.read_bytes()
    for content in (b"", b"<html>Not found</html>", whole[: len(whole) // 2 + 1]):
        path.write_bytes(content)
        assert str(path) in refusal(name, tmp_path)


# IDX


@pytest.mark.parametrize(
    ("folder", "suffix", "encode"),
    [("mnist", ".gz", gzip.compress), ("MNIST/raw", "", bytes), (".", ".gz", bytes)],
)
def test_mnist_is_read_as_people_keep_it(tmp_path, folder, suffix, encode):
    write_idx(tmp_path / folder, *SMALL, suffix=suffix, encode=encode)
    assert_holds(load_dataset("mnist", tmp_path), SMALL)


def test_idx_names_may_have_a_dot(tmp_path):
    write_idx(tmp_path, *SMALL, suffix="", encode=bytes)
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_name(path.name.replace("-idx", ".idx")))
    assert_holds(load_dataset("mnist", tmp_path), SMALL)


@pytest.mark.parametrize(
    "content",
    [
        idx(SMALL[0].labels)[:6],
        idx(SMALL[0].labels)[:-1],
        gzip.compress(idx(SMALL[0].labels), mtime=0)[:-9],
        idx(SMALL[0].labels[:-1]),
        idx(SMALL[0].labels + 1),
    ],
    ids=["header cut short", "cut short", "archive cut short", "too few", "not digits"],
)
def test_bad_idx_labels_are_named(tmp_path, content):
    write_idx(tmp_path, *SMALL)
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(content)
    assert "train-labels-idx1-ubyte.gz" in refusal("mnist", tmp_path)


@pytest.mark.parametrize(
    ("folder", "data_dir", "own", "other"),
    [
        ("data", "data", "mnist", "fashion_mnist"),
        ("MNIST/raw", ".", "mnist", "fashion_mnist"),
        ("MNIST/raw", "MNIST", "mnist", "fashion_mnist"),
        ("FashionMNIST/raw", ".", "fashion_mnist", "mnist"),
        ("FashionMNIST/raw", "FashionMNIST", "fashion_mnist", "mnist"),
        ("FashionMNIST/raw", "FashionMNIST/raw", "fashion_mnist", "mnist"),
        ("fashion_mnist", "fashion_mnist", "fashion_mnist", "mnist"),
    ],
)
def test_a_folder_of_idx_files_is_one_data_set_only(tmp_path, folder, data_dir, own, other):
    write_idx(tmp_path / folder, *SMALL)
    assert_holds(load_dataset(own, tmp_path / data_dir), SMALL)
    assert "is not in" in refusal(other, tmp_path / data_dir, FileNotFoundError)


def test_official_idx_files_are_known_by_their_content(tmp_path, monkeypatch):
    for array in (*SMALL[0], *SMALL[1]):
        monkeypatch.setitem(_TITLE_BY_CRC, zlib.crc32(array.tobytes()), "Fashion-MNIST")
    write_idx(tmp_path, *SMALL)
    assert_holds(load_dataset("fashion_mnist", tmp_path), SMALL)
    assert "is not in" in refusal("mnist", tmp_path, FileNotFoundError)

    write("mnist", tmp_path)
    stray = shutil.copy(tmp_path / "t10k-images-idx3-ubyte.gz", tmp_path / "mnist")
    assert f"{stray}: it belongs to Fashion-MNIST" in refusal("mnist", tmp_path)


# CIFAR


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike as Python 2's strings, as in the published files."""

    def save(self, value, save_persistent_id=True):
        if isinstance(value, str | bytes):
            value = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + struct.pack("<i", len(value)) + value)
        else:
            super().save(value, save_persistent_id)


def python2_pickle(value):
    Python2Pickler(file := io.BytesIO(), protocol=2).dump(value)
    return file.getvalue().replace(b"numpy._core.", b"numpy.core.")


def write_pickles(name, data_dir, dumps=python2_pickle):
    train, test = made_up.random_parts(name, train_per_class=2, test_per_class=1)
    if name == "cifar10":
        folder, key, batches = (
            "cifar-10-batches-py",
            b"labels",
            made_up.cifar10_batches(train, test),
        )
    else:
        folder, key, batches = "cifar-100-python", b"fine_labels", {"train": train, "test": test}
    (data_dir / folder).mkdir(parents=True)
    for file, (images, labels) in batches.items():
        batch = {b"data": made_up.planes(images), key: labels.tolist()}
        batch[b"coarse_labels"] = (labels // 5).tolist()
        (data_dir / folder / file).write_bytes(dumps(batch))
    return train, test


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize("dumps", [python2_pickle, lambda batch: pickle.dumps(batch, protocol=4)])
def test_cifar_s_python_version_is_read(tmp_path, name, dumps):
    parts = write_pickles(name, tmp_path, dumps)
    assert_holds(dataset := load_dataset(name, tmp_path), parts)
    assert "Python version" in dataset.source


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_pickles("cifar100", tmp_path)
    (path := tmp_path / "cifar-100-python" / "test").write_bytes(pickle.dumps(MakesFolder()))
    assert re.search(
        rf"{re.escape(str(path))}: it would run \w+\.mkdir", refusal("cifar100", tmp_path)
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        python2_pickle([1, 2]),
        python2_pickle({"data": np.zeros((1, 3072), np.uint8), "labels": [0]}),
        python2_pickle({"data": np.zeros((1, 3072), np.int8), "fine_labels": [0]}),
        python2_pickle({"data": np.zeros((1, 3072), object), "fine_labels": [0]}),
        python2_pickle({"data": np.zeros((1, 3072), np.uint8), "fine_labels": [256]}),
        python2_pickle({"data": np.zeros((1, 3072), np.uint8), "fine_labels": [0]})[:-99],
    ],
    ids=["a list", "CIFAR-10's", "signed", "objects", "no such class", "cut short"],
)
def test_a_pickle_that_is_not_a_batch_is_named(tmp_path, content):
    write_pickles("cifar100", tmp_path)
    (path := tmp_path / "cifar-100-python" / "train").write_bytes(content)
    assert str(path) in refusal("cifar100", tmp_path)


@pytest.mark.parametrize(
    ("name", "archive", "writer"),
    [
        ("cifar10", "cifar-10-binary.tar.gz", write),
        ("cifar100", "cifar-100-python.tar.gz", write_pickles),
    ],
)
def test_cifar_s_archives_are_read_without_being_unpacked(tmp_path, name, archive, writer):
    parts = writer(name, tmp_path / "unpacked")
    (data_dir := tmp_path / "data").mkdir()
    path = data_dir / archive
    with tarfile.open(path, "w:gz") as tar:
        tar.add(next((tmp_path / "unpacked").rglob("cifar-*")), "cifar")
    assert_holds(load_dataset(name, data_dir), parts)
    assert list(data_dir.iterdir()) == [path]

    whole = path.read_bytes()
    one_bit_off = whole[:9999] + bytes([whole[9999] ^ 1]) + whole[10000:]
    for content in (whole[:-99], one_bit_off, gzip.compress(bytes(10240))):
        path.write_bytes(content)
        assert str(path) in refusal(name, data_dir)


# SVHN


def test_svhn_s_label_10_is_the_digit_0(tmp_path):
    pixels = np.zeros((32, 32, 3, 2), np.uint8)
    pixels[4, 5, 2, 1] = 255
    for file in ("train_32x32.mat", "test_32x32.mat"):
        scipy.io.savemat(tmp_path / file, {"X": pixels, "y": [[10.0], [1.0]]}, do_compression=True)
    images, labels = load_dataset("svhn", tmp_path).test
    assert labels.tolist() == [0, 1]
    assert np.argwhere(images).tolist() == [[1, 4, 5, 2]]

    scipy.io.savemat(tmp_path / "test_32x32.mat", {"digitStruct": 1})
    assert "test_32x32.mat: it lacks X or y" in refusal("svhn", tmp_path)


# Folders of images


def test_notmnist_s_folders_give_every_pixel(tmp_path):
    parts = write("notmnist", tmp_path)
    (tmp_path / "notmnist/Train/F/Q3Jvc3NvdmVyIEJvbGRPYmxpcXVlLnR0Zg==.png").touch()
    sound = max((tmp_path / "notmnist/Train/A").iterdir())
    (tmp_path / "notmnist/Train/A/._copied_on_a_mac.png").touch()
    by_class = [
        Examples(*(array[np.argsort(part.labels, kind="stable")] for array in part))
        for part in parts
    ]
    assert_holds(load_dataset("notmnist", tmp_path), by_class)

    sound.rename(sound.with_name("Q3Jvc3NvdmVyIEJvbGRPYmxpcXVlLnR0Zg==.png"))
    assert len(load_dataset("notmnist", tmp_path).train.labels) == len(parts[0].labels)

    shutil.rmtree(tmp_path / "notmnist/Test/B")
    assert "do not have the same class folders" in refusal("notmnist", tmp_path)


def notmnist_pickles(protocol=4, **changes):
    """The two files as their author's script writes them, and the examples in them."""
    rng, files, parts = np.random.default_rng(0), {}, []
    for split, count in (("train", 20), ("test", 10)):
        images = rng.integers(0, 256, (count, 1, 32, 32), np.uint8)
        labels = np.arange(count, dtype=np.uint8) % 10
        content = {"features": images, "labels": labels, **changes}
        files[f"notmnist_{split}.pkl"] = pickle.dumps(content, protocol)
        parts.append(Examples(images[:, 0], labels))
    return files, parts


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("folder_in_zip", [None, "", "notmnist/"])
def test_the_published_split_of_notmnist_gives_every_pixel(tmp_path, protocol, folder_in_zip):
    files, parts = notmnist_pickles(protocol)
    (folder := tmp_path / "notmnist").mkdir()
    if folder_in_zip is None:
        for name, content in files.items():
            (folder / name).write_bytes(content)
    else:
        with zipfile.ZipFile(folder / "notmnist.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(folder_in_zip + name, content)
                archive.writestr(f"__MACOSX/._{name}", b"copied on a Mac")
    dataset = load_dataset("notmnist", tmp_path)
    assert_holds(dataset, parts)
    assert dataset.source.startswith("notMNIST split of 5-Datasets (20 training")


def test_a_converted_copy_of_notmnist_is_still_read_beside_the_published_archive(tmp_path):
    (tmp_path / "notmnist").mkdir()
    (tmp_path / "notmnist/notmnist.zip").touch()
    (x_train, y_train), (x_test, y_test) = SMALL
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    np.savez(tmp_path / "notmnist.npz", **arrays)
    assert_holds(load_dataset("notmnist", tmp_path), SMALL)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_notmnist_s_pickles_run_nothing_and_wrong_ones_are_named(tmp_path):
    cases = {
        "it would run": {"features": MakesFolder(tmp_path / "ran")},
        "uint8 arrays": {"features": np.zeros((20, 1, 32, 32))},
        "not uint8 (n, 32, 32)": {"features": np.zeros((20, 1, 28, 28), np.uint8)},
        "10 classes": {"labels": np.full(20, 10, np.uint8)},
    }
    for reason, changes in cases.items():
        for name, content in notmnist_pickles(**changes)[0].items():
            (tmp_path / name).write_bytes(content)
        message = refusal("notmnist", tmp_path)
        assert reason in message
        assert "notmnist_train.pkl" in message
    assert not (tmp_path / "ran").exists()


def test_a_notmnist_archive_that_is_incomplete_or_a_web_page_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "notmnist.zip", "w") as archive:
        archive.writestr("notmnist_train.pkl", b"")
    assert "it lacks notmnist_test.pkl" in refusal("notmnist", tmp_path)
    path.write_text("<!DOCTYPE html>")
    assert f"Cannot read {path}: File is not a zip file" in refusal("notmnist", tmp_path)


def test_notmnist_small_is_tested_on_the_last_tenth_of_each_letter(tmp_path):
    for letter in "BA":
        for index in range(20):
            save_image(tmp_path / f"notMNIST_small/{letter}/{index:02}.png", flat(index, (28, 28)))
    train, test, *_ = load_dataset("notmnist", tmp_path)
    assert train.images[:, 0, 0].tolist() == [*range(18)] * 2
    assert test.images[:, 0, 0].tolist() == [18, 19, 18, 19]
    assert test.labels.tolist() == [0, 0, 1, 1]


def test_mini_imagenet_takes_500_and_100_images_by_name_and_resizes_them(tmp_path):
    for index in reversed(range(603)):
        save_image(tmp_path / wnid(1) / f"{index:03}.png", flat(index // 100, (5, 9, 3)))
    for index in range(2):
        save_image(tmp_path / wnid(0) / f"{index}.jpg", flat(128, (84, 84)))
    train, test, *_ = load_dataset("mini_imagenet", tmp_path)
    assert train.images.shape == (501, 84, 84, 3)
    assert train.images[:, 0, 0, 0].tolist() == [128, *np.arange(5).repeat(100)]
    assert test.images[:, 0, 0, 0].tolist() == [128] + [5] * 100
    assert test.labels.tolist() == [0] + [1] * 100


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_mini_imagenet_keeps_a_split_of_the_same_classes(tmp_path, held_out):
    for label in range(2):
        for split, name, shade in (("train", "b", 10), ("train", "c", 20), (held_out, "a", 30)):
            path = tmp_path / "mini_imagenet" / split / wnid(label) / f"{name}.png"
            save_image(path, flat(shade + label, (5, 9, 3)))
    train, test, *_ = load_dataset("mini_imagenet", tmp_path)
    assert train.images[:, 0, 0, 0].tolist() == [10, 20, 11, 21]
    assert test.images[:, 0, 0, 0].tolist() == [30, 31]
    assert (train.labels.tolist(), test.labels.tolist()) == ([0, 0, 1, 1], [0, 1])


def test_mini_imagenet_s_few_shot_splits_are_joined(tmp_path):
    for split, label in (("train", 2), ("val", 0), ("test", 1)):
        for index in range(2):
            path = tmp_path / "mini-imagenet" / split / wnid(label) / f"{index}.png"
            save_image(path, flat(label, (84, 84, 3)))
    images, labels = load_dataset("mini_imagenet", tmp_path).test
    assert images[:, 0, 0, 0].tolist() == labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("files", "kind", "reason"),
    [
        (["plots/1.png", "photos/1.png"], FileNotFoundError, "is not in"),
        (["mini_imagenet/images/1.png"], ValueError, "needs a folder for each"),
        (["mini_imagenet/a/1.png", "mini_imagenet/b/1.png"], ValueError, "one to test on"),
        (
            [f"mini_imagenet/{path}/1.png" for path in ("train/a", "train/b", "val/c", "val/d")],
            ValueError,
            "do not have the same class folders",
        ),
        (["mini_imagenet/x/a/1.png", "mini_imagenet/y/b/1.png"], FileNotFoundError, "no JPEG"),
        ([f"mini_imagenet/{x}/a/1.png" for x in ("train", "val", "test")], ValueError, "several"),
    ],
)
def test_other_folders_are_not_taken_for_mini_imagenet_s_classes(tmp_path, files, kind, reason):
    for file in files:
        save_image(tmp_path / file, flat(0, (84, 84, 3)))
    assert reason in refusal("mini_imagenet", tmp_path, kind)


@pytest.fixture
def tiny(tmp_path):
    """Two classes, in which an image's brightness gives its label. One class is grey."""
    folder = tmp_path / "tiny-imagenet-200"
    for label, shape in ((1, (64, 64)), (0, (64, 64, 3))):
        image = flat(128 * label, shape)
        save_image(folder / "train" / wnid(label) / "images" / f"{wnid(label)}_0.JPEG", image)
        (folder / "train" / wnid(label) / f"{wnid(label)}_boxes.txt").touch()
        save_image(folder / "val" / "images" / f"val_{1 - label}.JPEG", image)
    (folder / "val" / "val_annotations.txt").write_text(
        f"val_1.JPEG\t{wnid(0)}\t0\t0\t9\t9\nval_0.JPEG\t{wnid(1)}\t0\t0\t9\t9\n"
    )
    return folder


def test_tiny_imagenet_is_tested_on_its_validation_images(tiny):
    parts = [
        Examples(np.stack([flat(128 * y, (64, 64, 3)) for y in labels]), np.uint8(labels))
        for labels in ([0, 1], [1, 0])
    ]
    assert_holds(load_dataset("tiny_imagenet", tiny.parent), parts)

    (tiny / "val" / wnid(1)).mkdir()
    shutil.move(tiny / "val/images/val_0.JPEG", tiny / "val" / wnid(1))
    assert_holds(load_dataset("tiny_imagenet", tiny), parts)
    assert "is not in" in refusal("mini_imagenet", tiny / "train", FileNotFoundError)


def test_faults_in_tiny_imagenet_are_named(tiny):
    image, annotations = tiny / "val/images/val_0.JPEG", tiny / "val/val_annotations.txt"
    image.write_bytes(image.read_bytes()[:-30])
    assert str(image) in refusal("tiny_imagenet", tiny)
    Image.new("RGB", (64, 32)).save(image)
    assert f"{image}: it is 64x32, not 64x64" in refusal("tiny_imagenet", tiny)
    image.unlink()
    assert "val_0.JPEG is listed in" in refusal("tiny_imagenet", tiny, FileNotFoundError)
    annotations.write_text("val_1.JPEG\tn0")
    assert f"{annotations}: it gives val_1.JPEG none of" in refusal("tiny_imagenet", tiny)


# NumPy archives

ARRAYS = {
    "x_train": SMALL[0].images[..., None],
    "y_train": SMALL[0].labels.astype(np.int64)[:, None],
    "x_test": SMALL[1].images,
    "y_test": SMALL[1].labels,
}


def test_an_npz_file_is_read_unless_the_publisher_s_files_are_there(tmp_path):
    np.savez_compressed(tmp_path / "mnist.npz", **ARRAYS)
    assert_holds(dataset := load_dataset("mnist", tmp_path), SMALL)
    assert dataset.source.startswith("MNIST .npz file")
    parts = write("mnist", tmp_path)
    assert_holds(load_dataset("mnist", tmp_path), parts)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x_test": SMALL[1].images / 255}, "float64"),
        ({"x_test": SMALL[1].images.reshape(50, -1)}, "not uint8 (n, 28, 28)"),
        ({"y_test": np.eye(10)[SMALL[1].labels]}, "labels of shape (50, 10)"),
        ({"y_test": np.full(50, -1)}, "10 classes"),
        ({"y_test": np.zeros(50, object)}, "pickle"),
    ],
)
def test_a_bad_npz_file_is_named(tmp_path, change, reason):
    arrays = {key: value for key, value in (ARRAYS | change).items() if value is not None}
    np.savez(path := tmp_path / "notmnist.npz", **arrays)
    assert reason in refusal("notmnist", tmp_path)
    path.write_bytes(path.read_bytes()[:-99])
    assert str(path) in refusal("notmnist", tmp_path)
