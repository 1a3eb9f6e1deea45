"""Turns arrays and lists, in memory or in an `.npz` or `.npy` file, into examples."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxcl._data.labels import read_labels
from jaxcl._data.streams.examples import (
    Example,
    Kind,
    Stream,
    clean_label,
    clean_text,
    clean_vector,
)
from jaxcl._data.user.class_folders import SPLIT_NAMES
from jaxcl._data.user.reading import array_names
from jaxcl._utils.archives import Archive
from jaxcl._utils.checks import check_unmasked
from jaxcl._utils.files import reading
from jaxcl._utils.images import is_image, to_rgb
from jaxcl.errors import DataWarning, InputError

_CHANNELS = (1, 3, 4)


def _pixel_converter(rows: Iterable[Any]) -> Callable[[Any], np.ndarray]:
    """Returns a function to uint8 (height, width, channels), given the range of all the images."""

    def as_array(image: Any) -> np.ndarray:
        if not isinstance(image, Image.Image):
            return np.asarray(image)
        rgb = to_rgb(image)
        return rgb if rgb.dtype == np.uint8 else rgb / 257

    largest = max(255 if x.dtype == np.uint8 else x.max() for x in map(as_array, rows))

    def convert(image: Any) -> np.ndarray:
        if (x := as_array(image)).ndim == 3 and x.shape[2] not in _CHANNELS:
            x = np.moveaxis(x, 0, 2)
        if x.ndim < 2 or x.shape[2:] not in ((), *zip(_CHANNELS, strict=True)):
            raise InputError(f"the shape {np.shape(image)} is not that of an image")
        if not 0 <= x.min() <= x.max() <= 255:
            raise InputError(
                f"its pixels run from {x.min():.3g} to {x.max():.3g}, and not from 0 to 1 or to "
                "255. Give images that are not normalised"
            )
        # Interpolation leaves pixels a little outside their range.
        return np.rint(np.minimum(x * (255.0 if largest <= 1.5 else 1.0), 255)).astype(np.uint8)

    return convert


def _converter(rows: Callable[[], Iterable[Any]], kind: Kind | None) -> tuple[Kind, Any]:
    """Finds the kind of the examples from the first, unless strings could be files or text."""
    if (first := next(iter(rows()), None)) is None:
        raise InputError("it has no example")
    is_file = isinstance(first, str) and kind != "text" and is_image(Path(first))
    if isinstance(first, os.PathLike) or is_file:
        return "images", Path
    if isinstance(first, str):
        return "text", clean_text
    array = np.asarray(first)
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2, 3) or not array.size:
        raise InputError(
            f"each example must be a text, a vector or an image, but the first is {array.dtype} "
            f"{array.shape}. One example needs a leading axis"
        )
    if array.ndim > 1:
        if array.ndim == 2 and array.shape[1] in _CHANNELS:
            raise InputError(f"the images would be {array.shape}. One image needs a leading axis")
        return "images", _pixel_converter(rows())

    def convert(row: Any) -> np.ndarray:
        if np.shape(row) != array.shape:
            raise InputError(f"its shape is {np.shape(row)}, and that of the first {array.shape}")
        return clean_vector(row)

    return "vectors", convert


def _stream(
    name: str, rows: Callable[[], Iterable[Any]], labels: np.ndarray | None, kind: Kind | None
) -> Stream:
    kind, convert = _converter(rows, kind)

    def read() -> Iterator[Example]:
        names = itertools.repeat("") if labels is None else map(clean_label, labels)
        with reading(name):
            for row, value in enumerate(rows()):
                try:
                    yield Example(convert(value), next(names), name, row)
                except InputError as error:
                    raise InputError(f"in example {row}, {error}") from error

    return Stream(name, kind, read)


def _read_labels(labels: Any, count: int) -> np.ndarray:
    """Reads labels as everywhere in jaxcl, but keeps truth values as a table spells them."""
    indices = read_labels("labels", labels, count=count)
    is_boolean = np.asarray(labels).dtype == bool and np.size(labels) == count
    return indices.astype(bool) if is_boolean else indices


def memory_stream(inputs: Any, labels: Any, *, kind: Kind | None) -> Stream:
    """Opens a list or an array of examples, with labels unless those are None."""
    with reading(name := "the inputs"):
        if isinstance(inputs, str | os.PathLike | Image.Image) or not hasattr(inputs, "__len__"):
            raise InputError("they must be a list or an array, even of one example")
        check_unmasked(name, inputs)
        inputs = inputs if isinstance(inputs, list | tuple) else np.asarray(inputs)
        labels = None if labels is None else _read_labels(labels, len(inputs))
        return _stream(name, lambda: inputs, labels, kind)


def _choose_split(path: Path, archive: Archive, *, for_testing: bool) -> list[str]:
    """Returns the names of the inputs and the labels, and warns of any other arrays."""
    splits = ["test", "validation", "train"] if for_testing else ["train"]
    spellings = [*(SPLIT_NAMES[split] for split in splits), [""]]
    if not (names := next(filter(None, (array_names(archive, s) for s in spellings)), None)):
        raise InputError(f"it lacks x and y, or x_train and y_train, and has {list(archive)[:8]}")
    if others := sorted(archive.keys() - set(names)):
        DataWarning.emit(f"Only {' and '.join(names)} of {path} are read, and not {others}.")
    return names


def array_stream(
    path: Path, *, has_labels: bool, for_testing: bool, array: str | None, kind: Kind | None
) -> Stream:
    """Opens an `.npz` file or, without labels, an `.npy` file. `array` names the inputs."""
    with reading(path), path.open("rb") as file:
        if path.suffix.lower() == ".npy":
            if has_labels:
                raise InputError("it has no labels. Save x and y in an .npz file")
            return _stream(str(path), lambda: np.load(path, mmap_mode="r"), None, kind)
        archive, labels = Archive(file), None
        if has_labels:
            name, label_name = _choose_split(path, archive, for_testing=for_testing)
            labels = _read_labels(archive[label_name], archive.shape(name)[0])
        else:
            name = choose_array(archive, array)

        def rows() -> Iterator[np.ndarray]:
            with path.open("rb") as again:
                yield from Archive(again).rows(name)

        return _stream(str(path), rows, labels, kind)


def choose_array(archive: Archive, name: str | None) -> str:
    """Returns the name of the examples: `name`, the only array, or the only one of several axes."""
    several_axes = [key for key in archive if len(archive.shape(key)) > 1]
    names = [name] if name else several_axes or list(archive)
    if len(names) != 1 or names[0] not in archive:
        raise InputError(f"choose the examples among {list(archive)} with --array=NAME")
    return names[0]
