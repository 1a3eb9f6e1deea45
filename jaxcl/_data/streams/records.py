"""Reads the header and the records of a CSV, TSV or JSONL file, which may be gzipped."""

import contextlib
import csv
import gzip
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jaxcl._utils.checks import some_of
from jaxcl.errors import InputError

# A line's number, and its values by the `column_key` of their columns.
Record = tuple[int, dict[str, Any]]

_MAX_TITLE_LINES = 20


class NoColumnError(InputError):
    """Raised where a column cannot be found, so that the user must name it."""


def table_format(path: Path) -> str | None:
    """Returns "csv", "tsv" or "jsonl" for a file that is named so, and else None."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix[1:]
    return suffix if suffix in ("csv", "tsv", "jsonl") else None


def column_key(name: str) -> str:
    """Returns the form in which the names of columns are compared."""
    return " ".join(name.split()).casefold()


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Opens a UTF-8 file, which may be gzipped."""
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        with open_file(path, "rt", encoding="utf-8", errors="replace", newline="") as file:
            line = next(number for number, text in enumerate(file, 1) if "\ufffd" in text)
        raise InputError(
            f'it is not UTF-8 text on line {line}. Save it as UTF-8, or a table as "CSV UTF-8"'
        ) from error


def json_records(path: Path) -> Iterator[Record]:
    """Yields the objects of a JSONL file."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not (line := line.lstrip("\ufeff").strip()):  # Joining files repeats their mark.
                continue
            if line.startswith("["):
                raise InputError(
                    f"line {number} is not a JSON object, but starts an array. JSONL has one "
                    "object on each line, as `jq -c '.[]'` writes it"
                )
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"line {number} is not JSON ({error.msg})") from error
            if not isinstance(record, dict):
                raise InputError(f"line {number} is not a JSON object")
            yield number, {column_key(name): value for name, value in record.items()}


def _find_header(lines: Sequence[str], keys: Collection[str]) -> tuple[int, str, list[str]]:
    """Returns the last line, separator and cells of the first row that names one of the columns.

    A row with only that name gives way to a later one with more, since it may be a title.
    """
    widest: list[str] = []
    found = []
    # With one column the tab wins, so that commas in its text separate nothing.
    for start, separator in itertools.product(range(len(lines))[: _MAX_TITLE_LINES + 1], "\t,;|"):
        rows = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        names = [column_key(cell) for cell in next(rows)]
        if set(names) & set(keys):
            order = sum(map(bool, names)) == 1, start, -len(names)
            found.append((order, (start + rows.line_num, separator, names)))
        widest = max(widest, [name[:30] for name in names if name], key=len)
    if found:
        return min(found, key=lambda pair: pair[0])[1]
    if not widest:
        raise InputError("it is empty")
    raise NoColumnError(
        f"no header names the column {' or '.join(map(repr, keys))}. Its columns seem to be "
        f"{some_of(widest)}"
    )


def _csv_records(path: Path, keys: Collection[str]) -> Iterator[Record]:
    with open_text(path) as file:
        lines = list(itertools.islice(file, 2 * _MAX_TITLE_LINES))
        start, separator, header = _find_header(lines, keys)
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"line {start} names the column {repeated[0]!r} twice")
        named = len(header) - [*map(bool, reversed(header))].index(True)
        rest = itertools.chain(lines[start:], file)
        rows = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        number = start + 1
        try:
            for cells in rows:
                if separator == "\t" and any(re.search(r"\t.*\n", cell) for cell in cells):
                    raise csv.Error("a double quote joins it to the next lines")
                # Joining files repeats their header.
                is_header = column_key(cells[0].lstrip("\ufeff")) == header[0] if cells else False
                is_header = is_header and [*map(column_key, cells[1:])] == header[1:]
                if any(map(str.strip, cells)) and not (is_header and len(header) > 1):
                    if not named <= len(cells) <= len(header) or any(map(str.strip, cells[named:])):
                        raise InputError(
                            f"line {number} has {len(cells)} cells, but the header has {named}. "
                            f"Put text with {separator!r} or a line break in double quotes"
                        )
                    yield number, dict(zip(header[:named], cells[:named], strict=True))
                number = start + rows.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"the row on line {number} is not valid ({error}). Put a cell that holds a double "
                "quote in double quotes, and write its own twice"
            ) from error


def read_records(path: Path, keys: Collection[str]) -> Iterator[Record]:
    """Yields the rows that are not empty. A CSV file's header is the line with one of `keys`.

    That line also shows the separator, and whatever stands above it is a title.
    """
    return json_records(path) if table_format(path) == "jsonl" else _csv_records(path, keys)
