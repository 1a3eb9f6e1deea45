"""Chooses a table's columns, and turns its records into examples."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxcl._data.streams.examples import (
    Columns,
    Example,
    Stream,
    clean_label,
    clean_text,
    clean_vector,
)
from jaxcl._data.streams.records import NoColumnError, column_key, read_records
from jaxcl._utils.checks import some_of
from jaxcl._utils.files import reading
from jaxcl._utils.images import is_image
from jaxcl.errors import DataWarning, InputError

_LABEL_NAMES = ("label", "class", "category", "intent", "target")
# In a file that is sorted by class, a row's number would give its label away.
_ROW_NUMBERS = r"|#|id|idx|index|no\.|row|unnamed: \d+|.*[ _]id"


def _is_number(value: Any) -> bool:
    return not isinstance(value, str) or bool(
        re.fullmatch(r"\s*[-+]?[\d.,]*([eE][-+]?\d+)?\s*", value)
    )


def _number(column: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError) as error:
        if value is None or not str(value).strip():
            raise InputError(f"the column {column!r} is empty. Fill it in") from error
        advice = "Name the columns to read with --text_column or --feature_columns"
        if isinstance(value, str) and _is_number(value):
            advice = "Write it with a decimal point, and without separators of thousands"
        raise InputError(
            f"{value!r:.40} in the column {column!r} is not a number. {advice}"
        ) from error


def _candidates(given: str | None, earlier: str | None, usual: Sequence[str]) -> list[str]:
    names = [given] if given else filter(None, (earlier, *usual))
    return list(dict.fromkeys(map(column_key, names)))


def _choose_label(first: Mapping[str, Any], keys: Sequence[str], earlier: str | None) -> str:
    if not (found := [key for key in keys if key in first]):
        raise NoColumnError(
            f"it has no column {' or '.join(map(repr, keys))}, only {some_of(first)}"
        )
    if len(found) > 1 and found[0] not in (earlier, "label"):
        raise NoColumnError(f"the labels could be in any of the columns {found}")
    return found[0]


def _numbers_rows(name: str, start: Sequence[Mapping[str, Any]]) -> bool:
    """Returns whether a column's name or its first values show that it only counts the rows."""
    values = [str(record.get(name)).strip() for record in start]
    counts = len(values) > 4 and all(map(str.isdecimal, values))
    counts = counts and all(int(b) == int(a) + 1 for a, b in itertools.pairwise(values))
    return counts or bool(re.fullmatch(_ROW_NUMBERS, name))


def _choose_inputs(
    path: Path,
    start: Sequence[Mapping[str, Any]],
    label: str | None,
    given: Columns,
    earlier: Columns,
) -> Columns:
    """Takes the columns that are named, or else the earlier ones, or else the likely ones."""
    if features := given.features or (None if given.text else earlier.features):
        return Columns(label, features=tuple(map(column_key, features)))
    texts = _candidates(given.text, earlier.text, ["text"])
    first = start[0]
    others = [name for name in first if name != label and not _numbers_rows(name, start)]
    if given.text or (texts := [name for name in texts if name in first]):
        return Columns(label, texts[0])
    if len(others) == 1 and not _is_number(value := first[others[0]]):
        if is_image(Path(value)):
            raise InputError("it lists image files. Put those in a folder for each class instead")
        return Columns(label, others[0])
    if not others:
        raise InputError(f"it has no column of text or features, only {some_of(first)}")
    if numbering := [name for name in first if name != label and name not in others]:
        DataWarning.emit(
            f"The columns {numbering} of {path} seem to identify its rows, and are not read. To "
            "choose the columns, give --feature_columns."
        )
    return Columns(label, features=tuple(others))


def _example(record: Mapping[str, Any], columns: Columns) -> tuple[Any, str]:
    for name in (columns.label, columns.text, *(columns.features or ())):
        if name and name not in record:
            raise InputError(f"there is no column {name!r}, only {some_of(record)}")
    label = clean_label(record[columns.label]) if columns.label else ""
    if columns.text:
        return clean_text(record[columns.text]), label
    return clean_vector([_number(name, record[name]) for name in columns.features or ()]), label


def table_stream(path: Path, given: Columns, earlier: Columns, *, has_labels: bool) -> Stream:
    """Opens a table of texts or of numbers. `earlier` names the columns of a model's last table."""
    if given.text and given.features:
        raise InputError("Give --text_column or --feature_columns, not both.")
    features = given.features or (None if given.text else earlier.features)
    if has_labels:
        keys = _candidates(given.label, earlier.label, _LABEL_NAMES)
    else:
        keys = _candidates(features[0] if features else given.text, earlier.text, ["text"])
    option = "--label_column" if has_labels else "--text_column or --feature_columns"
    with reading(path):
        try:
            start = [record for _, record in itertools.islice(read_records(path, keys), 20)]
            if not start:
                raise InputError("it has no example")
            label = _choose_label(start[0], keys, earlier.label) if has_labels else None
        except NoColumnError as error:
            raise InputError(f"{error}. Name the column with {option}") from error
        columns = _choose_inputs(path, start, label, given, earlier)
        if label and label in (columns.text, *(columns.features or ())):
            raise InputError(f"the column {label!r} cannot be both an input and the label")

    def read() -> Iterator[Example]:
        with reading(path):
            for row, (line, record) in enumerate(read_records(path, keys)):
                try:
                    yield Example(*_example(record, columns), str(path), row)
                except InputError as error:
                    raise InputError(f"on line {line}, {error}") from error

    return Stream(str(path), "text" if columns.text else "vectors", read, columns)
