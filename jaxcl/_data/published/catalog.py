"""The data sets: what they look like, and in which files and folders they are kept."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl._data.dataset import Examples, Spec
from jaxcl._data.published import cifar, idx, image_folders, svhn


def _find(folder: Path, name: str) -> Path | None:
    path = folder / name
    return path if (path.is_dir() if name.endswith("/") else path.is_file()) else None


class Format(NamedTuple):
    """One way to store a data set.

    Attributes:
        name: What the results call it.
        files: What it consists of. The names of folders end in a slash.
        read: Makes the training and test examples from the paths of `files`.
        folder: Where the publisher's archive, or torchvision, puts the files.
        find: Looks for one of `files` in a folder.
    """

    name: str
    files: Sequence[str]
    read: Callable[[Sequence[Path], Spec], tuple[Examples, Examples]]
    folder: str = "."
    find: Callable[[Path, str], Path | None] = _find


class Entry(NamedTuple):
    """Where to look for a data set.

    Attributes:
        spec: What it must look like.
        layouts: Its publisher's layouts. The first is the one that messages ask for.
        aliases: Names for its folder, besides its own.
        tfds_name: Its name in the catalogue of tensorflow-datasets, if it is there.
    """

    spec: Spec
    layouts: tuple[Format, ...]
    aliases: tuple[str, ...]
    tfds_name: str | None = None


def _archived(layout: Format, archive: str) -> Format:
    """Returns the format that reads CIFAR's batches from an archive that was not unpacked."""
    read = functools.partial(cifar.read_archive, folder=layout.folder, files=layout.files)
    return Format(layout.name, (archive,), read)


def _cifar(name: str, batches: Sequence[str], bin_dir: str, py_dir: str) -> tuple[Format, ...]:
    """Returns CIFAR's formats: the binary and Python versions, unpacked and then archived."""
    binary = Format("binary version", [f"{batch}.bin" for batch in batches], cifar.read, bin_dir)
    python = Format("Python version", batches, cifar.read, py_dir)
    return (
        binary,
        python,
        _archived(binary, f"{name}-binary.tar.gz"),
        _archived(python, f"{name}-python.tar.gz"),
    )


_CIFAR10_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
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
            Format("image folders", ("Train/", "Test/"), image_folders.read_notmnist, "notMNIST"),
            Format(
                "small, a tenth held out", ("notMNIST_small/",), image_folders.read_notmnist_small
            ),
        ),
        ("notMNIST",),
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
        (Format("MATLAB files", svhn.FILES, svhn.read),),
        ("SVHN",),
        "svhn_cropped",
    ),
    "mini_imagenet": Entry(
        Spec("miniImageNet", (84, 84, 3), 100, (50_000, 10_000)),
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
