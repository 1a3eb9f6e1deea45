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

# The usual names of each split. The validation split is used only if there is no test split.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation"),
}
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}


class Files(NamedTuple):
    """Paths of image files, and the class name of each."""

    paths: list[Path]
    labels: list[str]


def _entries(folder: Path) -> list[Path]:
    """Lists a folder in the same order on all machines, without hidden and system files."""
    paths = [
        p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _SYSTEM_FILES
    ]
    return sorted(paths, key=lambda path: natural_order(path.name))


def _folders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _files(folder: Path, ancestors: frozenset[str] = frozenset()) -> list[Path]:
    """Returns the files at any depth. Symbolic links are followed unless they form a cycle."""
    if (real := os.path.realpath(folder)) in ancestors:
        return []
    return [
        file
        for path in _entries(folder)
        for file in (_files(path, ancestors | {real}) if path.is_dir() else [path])
    ]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _warn_if_skipped(paths: list[Path], reason: str) -> None:
    if paths:
        warnings.warn(f"{paths[0]} is not read ({len(paths):,} in all): {reason}.", stacklevel=1)


def _labelled_files(folder: Path) -> Files:
    if not (class_folders := _folders(folder)):
        raise ValueError(f"{folder} needs a sub-folder of images for each class, and has none.")
    found, others = Files([], []), []
    for class_folder in class_folders:
        files = _files(class_folder)
        if not (images := list(filter(_is_image, files))):
            raise ValueError(f"The class {class_folder} is empty: it has no supported image file.")
        found.paths.extend(images)
        found.labels.extend([unicodedata.normalize("NFC", class_folder.name)] * len(images))
        others += [path for path in files if not _is_image(path)]
    _warn_if_skipped(others, f"only {' '.join(SUFFIXES)} files are read")
    _warn_if_skipped(list(filter(_is_image, _entries(folder))), "it is outside the class folders")
    return found


def _unwrap(folder: Path) -> Path:
    """Descends through single enclosing folders, such as unpacking an archive often leaves."""
    while len(inner := _folders(folder)) == 1 and _folders(inner[0]):
        folder = inner[0]
    return folder


def _find_splits(folders: list[Path]) -> dict[str, list[Path]]:
    """Groups folders by split. Longer names, like seg_train, count if two splits are found."""

    def named(words: Callable[[str], list[str]]) -> dict[str, list[Path]]:
        return {
            split: [path for path in folders if set(words(path.name.lower())) & set(names)]
            for split, names in SPLIT_NAMES.items()
        }

    by_word, by_name = named(re.compile("[a-z]+").findall), named(lambda name: [name])
    has_splits = by_word["train"] and (by_word["test"] or by_word["validation"])
    return {
        split: by_name[split] or (by_word[split] if has_splits else []) for split in SPLIT_NAMES
    }


def find_files(root: Path) -> dict[str, Files]:
    """Returns the files of the "train" split, and of any "test" or else "validation" split."""
    inner = _folders(root := _unwrap(root))
    named = _find_splits(inner)
    # A folder "train" that has no sub-folders is a class, like "car", and not a split.
    if not any(map(_folders, named["train"])):
        if len(inner) > 1 and len(inner) == sum(map(len, named.values())):
            raise ValueError(f"{inner[0]} needs a sub-folder of images for each class.")
        below = {tuple(path.name for path in _folders(folder)) for folder in inner}
        if len(below) == 1 and len(names := below.pop()) > 1:
            warnings.warn(
                f"The classes are the folders in {root}, not {names[0]}/ and {names[1]}/ in each "
                "of them. If they are splits, name them train and test.",
                stacklevel=1,
            )
        return {"train": _labelled_files(root)}
    for paths in named.values():
        if len(paths) > 1:
            raise ValueError(f"{paths[0]} and {paths[1]} name the same split. Move one away.")
    classes = {path.name for path in _folders(_unwrap(named["train"][0]))}

    def is_labelled(folder: Path) -> bool:
        # A competition's unlabelled test images have no sub-folder, or one that is not a class.
        names = {path.name for path in _folders(_unwrap(folder))}
        return len(names) > 1 or bool(names & classes)

    labelled = [split for split, paths in named.items() if paths and is_labelled(paths[0])]
    used = {split: named[split][0] for split in labelled[:2]}
    for path in inner:
        if path not in used.values():
            splits = " and ".join(f"{folder.name}/" for folder in used.values())
            warnings.warn(f"{path} is not read, only the class folders in {splits}.", stacklevel=1)
    return {split: _labelled_files(_unwrap(folder)) for split, folder in used.items()}
