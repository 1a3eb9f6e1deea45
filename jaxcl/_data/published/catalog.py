"""Lists the benchmarks' data sets, with their shapes and the files in which they are published."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl._data.dataset import Examples, Spec
from jaxcl._data.published import batches, idx, image_folders


def _find(folder: Path, name: str) -> Path | None:
    path = folder / name
    return path if (path.is_dir() if name.endswith("/") else path.is_file()) else None


class Format(NamedTuple):
    """One file format in which a data set can be stored.

    Attributes:
        name: The format's name in `Dataset.source`.
        files: The files and folders that make up the data set. The names of folders end in a slash.
        read: Reads the training and test examples from the paths of `files`.
        folder: The sub-folder in which the publisher's archive, or torchvision, puts the files.
        find: Returns the path of one of `files` in a folder, or None if it is missing.
    """

    name: str
    files: Sequence[str]
    read: Callable[[Sequence[Path], Spec], tuple[Examples, Examples]]
    folder: str = "."
    find: Callable[[Path, str], Path | None] = _find


class Entry(NamedTuple):
    """A data set's description, and the places in which to look for it.

    Attributes:
        spec: The shapes and sizes that the data set must have.
        formats: The formats in which it is published. Error messages ask for the first.
        aliases: Other names that its folder may have.
        tfds_name: Its name in the catalogue of tensorflow-datasets, if it is there.
        last_formats: Formats that are read only if nothing else is found, so that a user's run
            on a converted copy keeps its data. Error messages ask for the first of these instead.
    """

    spec: Spec
    formats: tuple[Format, ...]
    aliases: tuple[str, ...]
    tfds_name: str | None = None
    last_formats: tuple[Format, ...] = ()


def _archived(unpacked: Format, archive: str) -> Format:
    """Returns the format that reads the same batches from an archive that was not unpacked."""
    read = functools.partial(batches.read_archive, files=unpacked.files)
    return Format(unpacked.name, (archive,), read)


def _cifar(name: str, files: Sequence[str], bin_dir: str, py_dir: str) -> tuple[Format, ...]:
    """Returns CIFAR's formats: the binary and Python versions, unpacked and then archived."""
    binary = Format("binary version", [f"{file}.bin" for file in files], batches.read, bin_dir)
    python = Format("Python version", files, batches.read, py_dir)
    return (
        binary,
        python,
        _archived(binary, f"{name}-binary.tar.gz"),
        _archived(python, f"{name}-python.tar.gz"),
    )


_CIFAR10_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_NOTMNIST_PICKLES = Format("split of 5-Datasets", batches.NOTMNIST_FILES, batches.read, "notmnist")
IDX = Format("IDX files", idx.FILES, idx.read, "raw", idx.find)
CATALOG = {
    "mnist": Entry(Spec("MNIST", (28, 28), 10, (60_000, 10_000)), (IDX,), ("MNIST",), "mnist"),
    "fashion_mnist": Entry(
        Spec("Fashion-MNIST", (28, 28), 10, (60_000, 10_000)),
        (IDX,),
        ("FashionMNIST", "fashion-mnist"),
        "fashion_mnist",
    ),
    "notmnist": Entry(
        # Its publisher gives no split. These are the counts of the 5-Datasets benchmark.
        Spec("notMNIST", (28, 28), 10, (16_853, 1_873)),
        (
            Format("image folders", ("Train/", "Test/"), image_folders.read_two_splits, "notMNIST"),
            Format(
                "small, a tenth held out", ("notMNIST_small/",), image_folders.read_notmnist_small
            ),
        ),
        ("notMNIST",),
        last_formats=(_archived(_NOTMNIST_PICKLES, "notmnist.zip"), _NOTMNIST_PICKLES),
    ),
    "cifar10": Entry(
        Spec("CIFAR-10", (32, 32, 3), 10, (50_000, 10_000)),
        _cifar("cifar-10", _CIFAR10_BATCHES, "cifar-10-batches-bin", "cifar-10-batches-py"),
        ("CIFAR10", "cifar-10"),
        "cifar10",
    ),
    "cifar100": Entry(
        Spec("CIFAR-100", (32, 32, 3), 100, (50_000, 10_000)),
        _cifar("cifar-100", ("train", "test"), "cifar-100-binary", "cifar-100-python"),
        ("CIFAR100", "cifar-100"),
        "cifar100",
    ),
    "svhn": Entry(
        Spec("SVHN", (32, 32, 3), 10, (73_257, 26_032)),
        (Format("MATLAB files", batches.SVHN_FILES, batches.read),),
        ("SVHN",),
        "svhn_cropped",
    ),
    "mini_imagenet": Entry(
        Spec("miniImageNet", (84, 84, 3), 100, (50_000, 10_000), is_resized=True),
        (
            Format(
                "image folders",
                ("one folder of images per class",),
                image_folders.read_mini_imagenet,
                "images",
                image_folders.find_mini_imagenet,
            ),
        ),
        ("mini-imagenet", "miniimagenet", "miniImageNet"),
    ),
    "tiny_imagenet": Entry(
        Spec("TinyImageNet", (64, 64, 3), 200, (100_000, 10_000)),
        (
            Format(
                "image folders",
                ("train/", "val/val_annotations.txt"),
                image_folders.read_tiny_imagenet,
                "tiny-imagenet-200",
            ),
        ),
        ("tiny-imagenet", "tinyimagenet", "TinyImageNet"),
    ),
}
