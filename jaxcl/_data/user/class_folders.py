"""Finds a user's images and their classes, in a folder with a sub-folder for each class."""

import os
import re
import unicodedata
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxcl._data.image_files import SUFFIXES
from jaxcl._data.labels import natural_order

# The parts of a data set, by the names that people give them. Tests use the first that is there.
PART_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation"),
}
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}


class Files(NamedTuple):
    """Image files, and the class of each."""

    paths: list[Path]
    labels: list[str]


def _entries(folder: Path) -> list[Path]:
    """What a folder holds but for litter, in an order that is the same on all machines."""
    paths = [p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _LITTER]
    return sorted(paths, key=lambda path: natural_order(path.name))


def _folders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _files(folder: Path, above: frozenset[str] = frozenset()) -> list[Path]:
    """The files at any depth. Links are followed, but not in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return []
    return [
        file
        for path in _entries(folder)
        for file in (_files(path, above | {real}) if path.is_dir() else [path])
    ]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _warn_of_unread(paths: list[Path], reason: str) -> None:
    if paths:
        warnings.warn(f"{len(paths):,} unread, such as {paths[0]}: {reason}.", stacklevel=1)


def _classes(folder: Path) -> Files:
    if not (class_folders := _folders(folder)):
        raise ValueError(f"{folder} needs a sub-folder of images for each class, and has none.")
    found, others = Files([], []), []
    for class_folder in class_folders:
        files = _files(class_folder)
        if not (images := list(filter(_is_image, files))):
            raise ValueError(f"The class {class_folder} is empty: it has no image that is read.")
        found.paths.extend(images)
        found.labels.extend([unicodedata.normalize("NFC", class_folder.name)] * len(images))
        others += [path for path in files if not _is_image(path)]
    _warn_of_unread(others, f"only {' '.join(SUFFIXES)} files are read")
    _warn_of_unread(list(filter(_is_image, _entries(folder))), "it is in no class's folder")
    return found


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks to one folder that holds everything."""
    while len(inner := _folders(folder)) == 1 and _folders(inner[0]):
        folder = inner[0]
    return folder


def _find_parts(folders: list[Path]) -> dict[str, list[Path]]:
    """The folders by their part: as a word of the name, as in seg_train, if two parts are so."""

    def named(words: Callable[[str], list[str]]) -> dict[str, list[Path]]:
        return {
            part: [path for path in folders if set(words(path.name.lower())) & set(names)]
            for part, names in PART_NAMES.items()
        }

    by_word, by_name = named(re.compile("[a-z]+").findall), named(lambda name: [name])
    is_split = by_word["train"] and (by_word["test"] or by_word["validation"])
    return {part: by_name[part] or (by_word[part] if is_split else []) for part in PART_NAMES}


def find_files(root: Path) -> dict[str, Files]:
    """{"train": files}, with "test" or else "validation" if the folder has that part."""
    inner = _folders(root := _unwrapped(root))
    named = _find_parts(inner)
    # With images and no folders in it, "train" is a class, like "car".
    if not any(map(_folders, named["train"])):
        if len(inner) > 1 and len(inner) == sum(map(len, named.values())):
            raise ValueError(f"{inner[0]} needs a sub-folder of images for each class.")
        below = {tuple(path.name for path in _folders(folder)) for folder in inner}
        if len(below) == 1 and len(names := below.pop()) > 1:
            warnings.warn(
                f"The classes are the folders in {root}, not {names[0]}/ and {names[1]}/ in each "
                "of them. If they are parts, name them train and test.",
                stacklevel=1,
            )
        return {"train": _classes(root)}
    for paths in named.values():
        if len(paths) > 1:
            raise ValueError(f"{paths[0]} and {paths[1]} name the same part. Move one away.")
    classes = {path.name for path in _folders(_unwrapped(named["train"][0]))}

    def is_labelled(folder: Path) -> bool:
        """A competition's test images lie loose, or in one folder that is no class."""
        names = {path.name for path in _folders(_unwrapped(folder))}
        return len(names) > 1 or bool(names & classes)

    labelled = [part for part, paths in named.items() if paths and is_labelled(paths[0])]
    used = {part: named[part][0] for part in labelled[:2]}
    for path in inner:
        if path not in used.values():
            parts = " and ".join(f"{folder.name}/" for folder in used.values())
            warnings.warn(f"{path} is not read, only the class folders in {parts}.", stacklevel=1)
    return {part: _classes(_unwrapped(folder)) for part, folder in used.items()}
