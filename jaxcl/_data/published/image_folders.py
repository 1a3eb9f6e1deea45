"""Reads the data sets that come as folders of images: notMNIST, miniImageNet and TinyImageNet.

The benchmarks fix the order, size and resampling of these images, so they do not go through
`class_folders` and `image_files`, which adapt all three to a user's files.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from jaxcl._data.dataset import Examples, Spec
from jaxcl._utils.files import reading
from jaxcl.errors import InputError

_SUFFIXES = (".jpeg", ".jpg", ".png")
_MINI_IMAGES_PER_CLASS = 600
# These two files of notMNIST were published empty.
_BROKEN = (
    "RGVtb2NyYXRpY2FCb2xkT2xkc3R5bGUgQm9sZC50dGY=.png",
    "Q3Jvc3NvdmVyIEJvbGRPYmxpcXVlLnR0Zg==.png",
)


def _is_broken(path: Path) -> bool:
    """Returns whether this is one of the empty files. Other letters have valid ones so named."""
    return path.name in _BROKEN and not path.stat().st_size


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!._]*") if path.is_dir()]


def _image_files(folder: Path, patterns: Sequence[str] = ("*", "images/*")) -> list[Path]:
    """Returns a folder's images sorted by name, because listing order differs between machines."""
    paths = [
        path
        for pattern in patterns
        for path in folder.glob(pattern)
        if path.suffix.lower() in _SUFFIXES and path.name[0] != "." and not _is_broken(path)
    ]
    if not paths:
        raise FileNotFoundError(f"{folder} holds no JPEG or PNG images.")
    return sorted(paths, key=lambda path: path.name)


def _files_by_class(folder: Path, spec: Spec) -> dict[str, list[Path]]:
    """Returns the image files of each class, with the classes sorted by name."""
    folders = _subfolders(folder)
    # miniImageNet often comes with its classes divided into splits for few-shot learning.
    if {path.name for path in folders} == {"train", "val", "test"}:
        folders = [path for split in folders for path in _subfolders(split)]
    names = {path.name for path in folders}
    if len(names) < len(folders):
        raise InputError(f"{folder} has several folders for one class.")
    if not 2 <= len(names) <= spec.classes:
        raise InputError(
            f"{folder} needs a folder for each of {spec.title}'s {spec.classes} classes, "
            f"and has {len(names)}."
        )
    return {path.name: _image_files(path) for path in sorted(folders, key=lambda path: path.name)}


def _decode(paths: Sequence[Path], labels: Sequence[int], spec: Spec) -> Examples:
    height, width, *channels = spec.shape
    images = np.empty((len(paths), *spec.shape), np.uint8)
    for index, path in enumerate(paths):
        with reading(path), Image.open(path, formats=("JPEG", "PNG")) as file:
            if not spec.is_resized and file.size != (width, height):
                raise InputError(f"it is {file.width}x{file.height}, not {width}x{height}")
            image = file.convert("RGB" if channels else "L")
            images[index] = np.asarray(image.resize((width, height), Image.Resampling.LANCZOS))
    return Examples(images, np.array(labels, np.uint8))


def _decode_classes(classes: Sequence[list[Path]], spec: Spec) -> Examples:
    labels = [label for label, paths in enumerate(classes) for _ in paths]
    return _decode([path for paths in classes for path in paths], labels, spec)


def _hold_out(
    classes: Sequence[list[Path]], spec: Spec, *, one_in: int
) -> tuple[Examples, Examples]:
    """Decodes training and test examples. The last 1 / `one_in` of each class is for testing."""
    train, test = [], []
    for paths in classes:
        if len(paths) < 2:
            raise InputError(f"{paths[0].parent} needs an image to train on and one to test on.")
        size = max(len(paths) // one_in, 1)
        train.append(paths[:-size])
        test.append(paths[-size:])
    return _decode_classes(train, spec), _decode_classes(test, spec)


def read_two_splits(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads a training and a test folder, each with one folder per class."""
    train, test = (_files_by_class(path, spec) for path in paths)
    if train.keys() != test.keys():
        raise InputError(f"{paths[0]} and {paths[1]} do not have the same class folders.")
    return _decode_classes([*train.values()], spec), _decode_classes([*test.values()], spec)


def read_notmnist_small(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads one folder per letter, and holds out the last tenth of each for testing."""
    (folder,) = paths
    return _hold_out([*_files_by_class(folder, spec).values()], spec, one_in=10)


def find_mini_imagenet(folder: Path, name: str) -> Path | None:
    """Returns `folder` if its name, or its sub-folders' WordNet ids, mark it as miniImageNet."""
    del name  # The class folders can have any names.
    subfolders = _subfolders(folder)
    named = re.fullmatch("mini.?imagenet", folder.resolve().name, re.IGNORECASE)
    # TinyImageNet's classes have WordNet ids too, but keep their images one level further down.
    has_ids = any(
        re.fullmatch(r"n\d{8}", path.name) and not (path / "images").exists() for path in subfolders
    )
    return folder if subfolders and (named or has_ids) else None


def read_mini_imagenet(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads up to 600 images of each class, and holds out the last sixth for testing.

    A copy that already has a training and a test folder for the same classes keeps that split.
    """
    (folder,) = paths
    names = {path.name for path in _subfolders(folder)}
    for test in ("test", "val"):
        if names == {"train", test}:
            return read_two_splits([folder / "train", folder / test], spec)
    classes = [images[:_MINI_IMAGES_PER_CLASS] for images in _files_by_class(folder, spec).values()]
    return _hold_out(classes, spec, one_in=6)


def read_tiny_imagenet(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads `train/`, and `val/` as the test split, since the labels of `test/` are not public."""
    train_folder, annotations = paths
    classes = _files_by_class(train_folder, spec)
    label_of = {wnid: label for label, wnid in enumerate(classes)}
    # Users of torchvision often move these images into one folder per class.
    files = {path.name: path for path in _image_files(annotations.parent, ["**/*"])}
    with reading(annotations):
        rows = [line.split() for line in annotations.read_text(encoding="utf-8").splitlines()]
        wnid_of = {row[0]: row[1] for row in rows if len(row) > 1}
        if unknown := [name for name in files if wnid_of.get(name) not in label_of]:
            raise InputError(f"it gives {unknown[0]} none of the classes in {train_folder}")
    if missing := wnid_of.keys() - files.keys():
        raise FileNotFoundError(f"{min(missing)} is listed in {annotations}, but is missing.")
    test = _decode([*files.values()], [label_of[wnid_of[name]] for name in files], spec)
    return _decode_classes([*classes.values()], spec), test
