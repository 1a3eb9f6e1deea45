"""Reads labels given as integers, strings or one-hot rows, and maps them to class indices."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcl.errors import DataWarning, InputError

Label = int | str
# Python, pandas, R, databases and spreadsheets write these for a missing value.
_MISSING = {"", "nan", "NaN", "NAN", "None", "<NA>", "NA", "N/A", "n/a", "#N/A", "null", "NULL"}


class FolderNames(list[str]):
    """Labels that are the names of folders, and so cannot be missing values."""


def natural_order(label: Label) -> tuple[Any, ...]:
    """Returns a sort key that puts "2" before "10", whatever the case or Unicode normal form."""
    if isinstance(label, int):
        return (label,)
    text = unicodedata.normalize("NFC", label)
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def warn_of_mask(name: str, values: Any) -> None:
    """Warns if an array has masked entries, because converting it drops the mask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        DataWarning.emit(
            f"The mask of {name} is ignored, so the values under it are read. Remove the masked "
            "examples, or fill them in."
        )


def _check_missing(name: str, texts: list[str]) -> None:
    if "" in texts:
        raise InputError(f"{name}[{texts.index('')}] is '': a missing label.")
    if "nan" in texts:
        raise InputError(
            f"{name}[{texts.index('nan')}] is 'nan', which is also how NumPy writes a missing "
            "label. Remove those examples or, if it is a class, rename it."
        )
    for text in dict.fromkeys(texts):
        if text.strip() in _MISSING:
            DataWarning.emit(
                f"{name}[{texts.index(text)}] is {text!r}, which is read as a class. If it marks "
                "a missing label, remove those examples."
            )


def read_labels(name: str, values: Any, *, count: int) -> np.ndarray:
    """Returns integer or string labels (count,) from a vector, column, row or one-hot matrix."""
    warn_of_mask(name, values)
    labels = np.asarray(values)
    if labels.dtype == object:
        if len({isinstance(label, str | bytes) for label in labels.flat}) > 1:
            raise InputError(f"{name} mixes text with other values. Are some labels missing?")
        labels = np.array(labels.tolist())
    if labels.shape in ((count, 1), (1, count)):
        labels = labels.reshape(count)
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise InputError(f"{name} has the shape {labels.shape}, but there are {count} examples.")
    if labels.dtype.kind in "SUT" and labels.ndim == 1:
        texts = [text.decode() if isinstance(text, bytes) else text for text in labels.tolist()]
        if not isinstance(values, FolderNames):
            _check_missing(name, texts)
        return np.array([unicodedata.normalize("NFC", text) for text in texts])
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold one whole number or string for each example.")
    if labels.ndim == 2:
        is_one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
        if not is_one_hot.all():
            raise InputError(
                f"{name} has {labels.shape[1]} columns, but row {np.argmin(is_one_hot)} is not "
                "one-hot. Each example needs exactly one class."
            )
        return labels.argmax(axis=1)
    is_whole = np.isfinite(labels) & (labels == np.trunc(labels.astype(np.float64)))
    if not is_whole.all():
        first = np.argmin(is_whole)
        raise InputError(f"{name}[{first}] is {labels[first]}, which is not a whole number.")
    return labels.astype(np.int64)


def find_classes(labels: np.ndarray) -> tuple[Label, ...]:
    """Returns the distinct labels in natural order."""
    return tuple(sorted(np.unique(labels).tolist(), key=natural_order))


def class_indices(name: str, labels: np.ndarray, classes: Sequence[Label]) -> np.ndarray:
    """Returns the index of each label in `classes`, as int32 (n,)."""
    indices = {label: index for index, label in enumerate(classes)}
    distinct, inverse = np.unique(labels, return_inverse=True)
    if unknown := [label for label in distinct.tolist() if label not in indices]:
        shown = ", ".join(map(repr, classes[:10])) + (", ..." if len(classes) > 10 else "")
        raise InputError(
            f"{name} has the label {unknown[0]!r}, but the classes trained on are {shown}."
        )
    return np.array([indices[label] for label in distinct.tolist()], np.int32)[inverse]
