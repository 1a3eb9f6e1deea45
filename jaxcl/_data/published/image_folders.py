"""Reads the data sets that come as folders of images: notMNIST, miniImageNet and TinyImageNet.

Their protocols fix the order, size and resampling of the images. `class_folders` and `image_files`
read a user's folders instead, and take whatever they find.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from jaxcl._data.dataset import Examples, Spec, reading

_SUFFIXES = (".jpeg", ".jpg", ".png")
_MINI_IMAGES_PER_CLASS = 600
# Two files of notMNIST were published broken.
_BROKEN = (
    "RGVtb2NyYXRpY2FCb2xkT2xkc3R5bGUgQm9sZC50dGY=.png",
    "Q3Jvc3NvdmVyIEJvbGRPYmxpcXVlLnR0Zg==.png",
)


def _is_broken(path: Path) -> bool:
    """The names are those of fonts, and other letters have sound files of the same names."""
    return path.name in _BROKEN and not path.stat().st_size


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!._]*") if path.is_dir()]


def _image_files(folder: Path, patterns: Sequence[str] = ("*", "images/*")) -> list[Path]:
    """The images in a folder, by name: the order of a listing differs between machines."""
    paths = [
        path
        for pattern in patterns
        for path in folder.glob(pattern)
        if path.suffix.lower() in _SUFFIXES and path.name[0] != "." and not _is_broken(path)
    ]
    if not paths:
        raise FileNotFoundError(f"{folder} holds no JPEG or PNG images.")
    return sorted(paths, key=lambda path: path.name)


def _classes(folder: Path, spec: Spec) -> dict[str, list[Path]]:
    """The images of each class, in the order of the classes' names."""
    folders = _subfolders(folder)
    # miniImageNet often comes with its classes dealt out for few-shot learning.
    if {path.name for path in folders} == {"train", "val", "test"}:
        folders = [path for split in folders for path in _subfolders(split)]
    names = {path.name for path in folders}
    if len(names) < len(folders):
        raise ValueError(f"{folder} has several folders for one class.")
    if not 2 <= len(names) <= spec.classes:
        raise ValueError(
            f"{folder} needs a folder for each of {spec.title}'s {spec.classes} classes, "
            f"and has {len(names)}."
        )
    return {path.name: _image_files(path) for path in sorted(folders, key=lambda path: path.name)}


def _decode(
    paths: Sequence[Path], labels: Sequence[int], spec: Spec, *, resize: bool = False
) -> Examples:
    height, width, *channels = spec.shape
    images = np.empty((len(paths), *spec.shape), np.uint8)
    for index, path in enumerate(paths):
        with reading(path), Image.open(path, formats=("JPEG", "PNG")) as file:
            if not resize and file.size != (width, height):
                raise ValueError(f"it is {file.width}x{file.height}, not {width}x{height}")
            image = file.convert("RGB" if channels else "L")
            images[index] = np.asarray(image.resize((width, height), Image.Resampling.LANCZOS))
    return Examples(images, np.array(labels, np.uint8))


def _decode_classes(classes: Sequence[list[Path]], spec: Spec, *, resize: bool = False) -> Examples:
    labels = [label for label, paths in enumerate(classes) for _ in paths]
    return _decode([path for paths in classes for path in paths], labels, spec, resize=resize)


def _hold_out(
    classes: Sequence[list[Path]], spec: Spec, *, one_in: int, resize: bool = False
) -> tuple[Examples, Examples]:
    """Tests on the last images of each class."""
    train, test = [], []
    for paths in classes:
        if len(paths) < 2:
            raise ValueError(f"{paths[0].parent} needs an image to train on and one to test on.")
        size = max(len(paths) // one_in, 1)
        train.append(paths[:-size])
        test.append(paths[-size:])
    return _decode_classes(train, spec, resize=resize), _decode_classes(test, spec, resize=resize)


def read_notmnist(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads a training and a test folder, each with one folder per letter."""
    train, test = (_classes(path, spec) for path in paths)
    if train.keys() != test.keys():
        raise ValueError(f"{paths[0]} and {paths[1]} do not have the same class folders.")
    return _decode_classes([*train.values()], spec), _decode_classes([*test.values()], spec)


def read_notmnist_small(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads one folder per letter, and tests on the last tenth of each."""
    (folder,) = paths
    return _hold_out([*_classes(folder, spec).values()], spec, one_in=10)


def find_mini_imagenet(folder: Path, name: str) -> Path | None:
    """Takes a folder for miniImageNet only if its name or its classes' WordNet ids say so."""
    del name  # Classes can have any name.
    subfolders = _subfolders(folder)
    named = re.fullmatch("mini.?imagenet", folder.resolve().name, re.IGNORECASE)
    # TinyImageNet's classes have WordNet ids too, but keep their images one level further down.
    has_ids = any(
        re.fullmatch(r"n\d{8}", path.name) and not (path / "images").exists() for path in subfolders
    )
    return folder if subfolders and (named or has_ids) else None


def read_mini_imagenet(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads up to 600 images from each class's folder, and tests on the last sixth."""
    (folder,) = paths
    classes = [images[:_MINI_IMAGES_PER_CLASS] for images in _classes(folder, spec).values()]
    return _hold_out(classes, spec, one_in=6, resize=True)


def read_tiny_imagenet(paths: Sequence[Path], spec: Spec) -> tuple[Examples, Examples]:
    """Reads `train/`, and tests on `val/`, since the labels of `test/` are not public."""
    train_folder, annotations = paths
    classes = _classes(train_folder, spec)
    label_of = {wnid: label for label, wnid in enumerate(classes)}
    # Users of torchvision often move these images into one folder per class.
    files = {path.name: path for path in _image_files(annotations.parent, ["**/*"])}
    with reading(annotations):
        rows = [line.split() for line in annotations.read_text(encoding="utf-8").splitlines()]
        wnid_of = {row[0]: row[1] for row in rows if len(row) > 1}
        if unknown := [name for name in files if wnid_of.get(name) not in label_of]:
            raise ValueError(f"it gives {unknown[0]} none of the classes in {train_folder}")
    if missing := wnid_of.keys() - files.keys():
        raise FileNotFoundError(f"{min(missing)} is listed in {annotations}, but is missing.")
    test = _decode([*files.values()], [label_of[wnid_of[name]] for name in files], spec)
    return _decode_classes([*classes.values()], spec), test
