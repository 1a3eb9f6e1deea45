"""Finds a user's images and their classes, in a folder with a sub-folder for each class."""

import collections
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl._data.labels import FolderNames
from jaxcl._data.user.listing import list_files, sub_folders, warn_of_unread
from jaxcl._utils.images import is_image
from jaxcl.errors import DataWarning, InputError

# The usual names of each split. The validation split is used only if there is no test split.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation"),
}


class Files(NamedTuple):
    """Paths of image files, and the class name of each."""

    paths: list[Path]
    labels: FolderNames


def labelled_files(folder: Path) -> Files:
    """Returns the images at any depth in each sub-folder, with its name as their label."""
    if not (class_folders := sub_folders(folder)):
        raise InputError(
            f"{folder} needs a sub-folder of images for each class, and has none. Labels are not "
            "read from a file, or from the images' names."
        )
    found, others = Files([], FolderNames()), []
    for class_folder in class_folders:
        if not (files := list_files(class_folder)):
            raise InputError(f"The class {class_folder} is empty.")
        if not (images := list(filter(is_image, files))):
            raise InputError(
                f"The class {class_folder} has only files that jaxcl cannot read, such as "
                f"{files[0].name}. Convert them to a format such as PNG or JPEG."
            )
        found.paths.extend(images)
        found.labels.extend([unicodedata.normalize("NFC", class_folder.name)] * len(images))
        others += [path for path in files if not is_image(path)]
    warn_of_unread(others, "only images in formats that Pillow decodes are read")
    return found


def _warn_of_a_second_level(root: Path, files: Files) -> None:
    """Warns if classes are divided, at any depth, into folders of one name, as domains are."""
    levels: dict[tuple[int, str], set[str]] = collections.defaultdict(set)
    owners: dict[str, set[str]] = collections.defaultdict(set)
    for path, label in zip(*files, strict=True):
        for depth, name in enumerate(map(str.casefold, path.relative_to(root).parts[1:-1])):
            levels[depth, label].add(name)
            owners[name].add(label)
    # A single folder, like each class's images/ in TinyImageNet, divides nothing.
    for (_, label), names in sorted(levels.items()):
        if len(names) > 1 and (shared := sorted(name for name in names if len(owners[name]) > 1)):
            DataWarning.emit(
                f"The classes are the folders in {root}, such as {label}/, and not "
                f"{' and '.join(f'{name}/' for name in shared[:2])} in each of them. If they are "
                "domains, give each on its own (to `jaxcl run`, as a --dataset with "
                "--scenario=domains). If they are splits, name them train and test."
            )
            return


def _unwrap(folder: Path) -> Path:
    """Descends through single enclosing folders, such as unpacking an archive often leaves."""
    while len(inner := sub_folders(folder)) == 1 and sub_folders(inner[0]):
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


def _choose_splits(root: Path) -> tuple[dict[str, Path], Sequence[Path]]:
    """Returns the folder of each split that is used, and the folders that are left out."""
    inner = sub_folders(root)
    named = _find_splits(inner)
    # A folder "train" that has no sub-folders is a class, like "car", and not a split.
    if not any(map(sub_folders, named["train"])):
        if len(inner) > 1 and len(inner) == sum(map(len, named.values())):
            raise InputError(f"{inner[0]} needs a sub-folder of images for each class.")
        return {"train": root}, []
    for paths in named.values():
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} name the same split. Move one away.")
    classes = {path.name for path in sub_folders(_unwrap(named["train"][0]))}

    def is_labelled(folder: Path) -> bool:
        # A competition's unlabelled test images have no sub-folder, or one that is not a class.
        names = {path.name for path in sub_folders(_unwrap(folder))}
        return len(names) > 1 or bool(names & classes)

    labelled = [split for split, paths in named.items() if paths and is_labelled(paths[0])]
    used = {split: named[split][0] for split in labelled[:2]}
    return used, [path for path in inner if path not in used.values()]


def find_files(root: Path) -> dict[str, Files]:
    """Returns the files of the "train" split, and of any "test" or else "validation" split."""
    everything = list_files(root)
    used, unused = _choose_splits(_unwrap(root))
    for path in unused:
        splits = " and ".join(f"{folder.name}/" for folder in used.values())
        DataWarning.emit(f"{path} is not read, only the class folders in {splits}.")
    folders = {split: _unwrap(folder) for split, folder in used.items()}
    found = {split: labelled_files(folder) for split, folder in folders.items()}
    _warn_of_a_second_level(folders["train"], found["train"])

    covered = {*unused, *(path for folder in folders.values() for path in sub_folders(folder))}
    outside = [path for path in everything if covered.isdisjoint(path.parents)]
    warn_of_unread(list(filter(is_image, outside)), "it is outside the class folders")
    example = f"the labels are the folders' names, such as {found['train'].labels[0]!r}"
    warn_of_unread([path for path in outside if not is_image(path)], example)
    return found
