"""Reads labels however they are written, and numbers their classes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

Label = int | str


def natural_order(label: Label) -> tuple[Any, ...]:
    """A sorting key by which "2" comes before "10", whatever the case and the file system."""
    if isinstance(label, int):
        return (label,)
    text = unicodedata.normalize("NFC", label)
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def read_labels(name: str, values: Any, *, count: int) -> np.ndarray:
    """Integers or strings (count,), from a vector, a column, a row or one-hot rows."""
    labels = np.asarray(values)
    if labels.dtype == object:
        if len({isinstance(label, str | bytes) for label in labels.flat}) > 1:
            raise ValueError(f"{name} mixes text with other values. Are some labels missing?")
        labels = np.array(labels.tolist())
    if labels.shape in ((count, 1), (1, count)):
        labels = labels.reshape(count)
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise ValueError(f"{name} has the shape {labels.shape}, but there are {count} examples.")
    if labels.dtype.kind in "SUT" and labels.ndim == 1:
        texts = [text.decode() if isinstance(text, bytes) else text for text in labels.tolist()]
        if missing := [index for index, text in enumerate(texts) if text in ("", "nan")]:
            raise ValueError(f"{name}[{missing[0]}] is {texts[missing[0]]!r}: a missing label.")
        return np.array([unicodedata.normalize("NFC", text) for text in texts])
    if labels.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold one whole number or string for each example.")
    if labels.ndim == 2:
        is_one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
        if not is_one_hot.all():
            raise ValueError(
                f"{name} has {labels.shape[1]} columns, but row {np.argmin(is_one_hot)} is not "
                "one-hot. Each example needs exactly one class."
            )
        return labels.argmax(axis=1)
    if not (
        is_whole := np.isfinite(labels) & (labels == np.trunc(labels.astype(np.float64)))
    ).all():
        first = np.argmin(is_whole)
        raise ValueError(f"{name}[{first}] is {labels[first]}, which is not a class's label.")
    return labels.astype(np.int64)


def find_classes(labels: np.ndarray) -> tuple[Label, ...]:
    """The distinct labels, in order."""
    return tuple(sorted(np.unique(labels).tolist(), key=natural_order))


def number_labels(name: str, labels: np.ndarray, classes: Sequence[Label]) -> np.ndarray:
    """Each label's place among `classes`."""
    places = {label: place for place, label in enumerate(classes)}
    distinct, inverse = np.unique(labels, return_inverse=True)
    if unknown := [label for label in distinct.tolist() if label not in places]:
        shown = ", ".join(map(repr, classes[:10])) + (", ..." if len(classes) > 10 else "")
        raise ValueError(
            f"{name} has the label {unknown[0]!r}, but the classes trained on are {shown}."
        )
    return np.array([places[label] for label in distinct.tolist()], np.int32)[inverse]
