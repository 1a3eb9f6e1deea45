"""Opens a folder, a table, an array file or arrays in memory as a stream of examples."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from jaxcl._data.streams.arrays import array_stream, memory_stream
from jaxcl._data.streams.examples import Columns, Example, Kind, Stream
from jaxcl._data.streams.records import table_format
from jaxcl._data.streams.tables import table_stream
from jaxcl._data.user.class_folders import Files, find_files, labelled_files
from jaxcl._data.user.listing import list_images, sub_folders
from jaxcl._utils.files import local_path
from jaxcl._utils.images import is_image
from jaxcl.errors import DataWarning, InputError

# A path, or a pair of inputs and labels.
Data = str | os.PathLike[str] | tuple[Any, Any]


def _image_stream(name: Path, files: list[Path], labels: Iterable[str]) -> Stream:
    pairs = list(zip(files, labels, strict=True))
    return Stream(str(name), "images", lambda: (Example(f, y, str(f)) for f, y in pairs))


def _class_folders(root: Path, known: Collection[str], *, for_testing: bool) -> Files:
    # A single folder with folders in it may be an archive's wrapper, or one class in parts.
    if len(inner := sub_folders(root)) == 1 and inner[0].name in known:
        return labelled_files(root)
    splits = find_files(root)
    used = list(splits)[-1] if for_testing else "train"
    if len(splits) > 1:
        DataWarning.emit(f"Only the {used} part of {root} is read.")
    elif len(inner) == 1 and sub_folders(inner[0]) and inner[0].name.lower() != "train":
        DataWarning.emit(
            f"The classes are the folders in {inner[0]}, such as {splits[used].labels[0]}/. If "
            f"{inner[0].name}/ is itself the class, put its images directly in it."
        )
    return splits[used]


def open_stream(
    data: Data,
    *,
    has_labels: bool,
    for_testing: bool = False,
    given: Columns,
    earlier: Columns,
    array: str | None = None,
    kind: Kind | None = None,
    known: Collection[str] = (),
) -> Stream:
    """Opens a user's data, by the rules in docs/classifier.md.

    Args:
        data: A path, or a pair of inputs and labels.
        has_labels: Whether to read labels.
        for_testing: Whether to prefer the test part of data that has several.
        given: The columns that the user has named.
        earlier: The columns of the last table, which serve where none is named.
        array: The array to read from an `.npz` file without labels.
        kind: What the model reads, if there is one already.
        known: The model's classes.
    """
    if not isinstance(data, str | os.PathLike):
        if not (isinstance(data, tuple) and len(data) == 2) or (has_labels and data[1] is None):
            raise InputError("Give the data as a path, or as a pair (inputs, labels).")
        return memory_stream(*data, kind=kind)
    if not os.fspath(data) or not (path := local_path("The data", data).expanduser()).exists():
        raise FileNotFoundError(f"There is no file or folder {os.fspath(data)!r}.")
    if path.is_dir() and has_labels:
        return _image_stream(path, *_class_folders(path, known, for_testing=for_testing))
    if not has_labels and (path.is_dir() or is_image(path)):
        files = list_images(path) if path.is_dir() else [path]
        return _image_stream(path, files, [""] * len(files))
    if table_format(path):
        return table_stream(path, given, earlier, has_labels=has_labels)
    if path.suffix.lower() in (".npz", ".npy"):
        options = {"has_labels": has_labels, "for_testing": for_testing}
        return array_stream(path, array=array, kind=kind, **options)
    images = "a folder with a sub-folder of images for each class" if has_labels else "an image"
    raise InputError(f"{path} is none of {images}, or a .csv, .tsv, .jsonl or .npz file.")
