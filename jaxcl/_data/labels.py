"""Reads labels given as integers, strings or one-hot rows, and maps them to class indices."""

import collections
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxcl._data.forms import as_array
from jaxcl.errors import DataWarning, InputError

Label = int | str
# How Python, NumPy and pandas write a missing value as text.
_MISSING = {"", "nan", "NaN", "None", "<NA>", "NaT"}
# R, databases and spreadsheets also write these, in any case, but so might the name of a class.
_PERHAPS_MISSING = {*map(str.casefold, _MISSING), "na", "n/a", "#n/a", "null", "--"}


class FolderNames(list[str]):
    """Labels that are the names of folders, and so are classes however they are spelt."""


def natural_order(label: Label) -> tuple[Any, ...]:
    """Returns a sort key that puts "2" before "10", whatever the case or Unicode normal form."""
    if isinstance(label, int):
        return (label,)
    text = unicodedata.normalize("NFC", label)
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def _is_missing_value(label: Any) -> bool:
    return not isinstance(label, str) and str(label) in _MISSING


def _check_values(name: str, labels: np.ndarray) -> None:
    """Raises for NaN, None, and the NA and NaT of NumPy and pandas, in labels of any dtype."""
    find = np.isnan if labels.dtype.kind in "biuf" else np.vectorize(_is_missing_value, [bool])
    if (places := np.argwhere(find(labels))).size:
        raise InputError(
            f"{name}{places[0].tolist()} is {labels[*places[0]]}: a missing label. Remove or label "
            "those examples."
        )


def is_perhaps_missing(text: str) -> bool:
    """Returns whether some program writes a missing value as this text."""
    return text.strip().casefold() in _PERHAPS_MISSING


def _check_texts(name: str, texts: list[str], known: Collection[Label]) -> None:
    """Raises for a missing value that has become text, and warns of text that may be one."""
    for text in dict.fromkeys(texts):
        if text in _MISSING and text not in known:
            raise InputError(
                f"{name}[{texts.index(text)}] is {text!r}: a missing label, as NumPy or pandas "
                "writes it. Remove or label those examples or, if it is a class, rename it."
            )
        if is_perhaps_missing(text):
            DataWarning.emit(
                f"{name}[{texts.index(text)}] is {text!r}, which is read as a class. If it marks "
                "a missing label, remove those examples."
            )


def read_labels(name: str, values: Any, *, count: int, known: Collection[Label] = ()) -> np.ndarray:
    """Returns integer or string labels (count,) from a vector, column, row or one-hot matrix.

    Missing labels are refused. Text such as "None" counts as one unless it is a `known` class.
    """
    _check_values(name, labels := as_array(name, values))
    if labels.dtype == object:
        are_texts = {isinstance(label, str | bytes) for label in labels.flat}
        _check_values(name, labels := as_array(name, labels.tolist()))  # The objects may be rows.
        if len(are_texts) > 1:
            raise InputError(f"{name} mixes text with other values. Are some labels missing?")
    if labels.shape in ((count, 1), (1, count)):
        labels = labels.reshape(count)
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise InputError(f"{name} has the shape {labels.shape}, but there are {count} examples.")
    if labels.dtype.kind in "SUT" and labels.ndim == 1:
        texts = [text.decode() if isinstance(text, bytes) else text for text in labels.tolist()]
        _check_texts(name, texts, values if isinstance(values, FolderNames) else known)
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


def warn_of_names(new: Collection[str], old: Collection[str]) -> None:
    """Points out new names that look like another class's, or like a missing label."""
    alike = collections.defaultdict(list)
    for name in sorted({*old, *new}, key=natural_order):
        key = re.sub(r"[\s_]+|\.0+$", "", unicodedata.normalize("NFKC", name).casefold())
        alike[key].append(name)
    for names in alike.values():
        if len(names) > 1 and set(names) - set(old):
            DataWarning.emit(
                f"{' and '.join(map(repr, names))} differ only in case, spaces or the like, and "
                "are separate classes. `jaxcl rename` joins them."
            )
    for name in filter(is_perhaps_missing, sorted(set(new) - set(old))):
        DataWarning.emit(
            f"{name!r} is read as a class. If it is a missing label, `jaxcl remove` it."
        )
