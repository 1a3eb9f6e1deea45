"""The examples that every stream yields, and the one form that their values and labels take."""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from jaxcl._utils.files import reading
from jaxcl.errors import InputError

Kind = Literal["images", "text", "vectors"]

# The square of this, summed over billions of examples, still fits in float32.
_MAX_MAGNITUDE = 1e14
# Stored hashes depend on these.
_ENOUGH_DIGITS, _ROWS_OF_A_START = 16, 32


class Columns(NamedTuple):
    """The names of a table's columns that hold the labels, and the text or else the features."""

    label: str | None = None
    text: str | None = None
    features: tuple[str, ...] | None = None

    @classmethod
    def named(cls, label: str | None, text: str | None, features: Sequence[str] | None) -> Self:
        """Gathers the options with which a user names the columns."""
        if isinstance(features, str):
            raise InputError(f"feature_columns must be a list of names, got {features!r}.")
        return cls(label, text, tuple(features) if features else None)


class Example(NamedTuple):
    """An image file, a uint8 image, a text or a float32 vector, and where it came from.

    Its label is "" where labels are not read. `row` is its place in `file`, from 0.
    """

    value: Any
    label: str
    file: str
    row: int = 0

    def digest(self) -> int:
        """Returns a 64-bit hash of the content. It is stored, and so must never change."""
        if isinstance(value := self.value, Path):
            with reading(value):
                content = value.read_bytes()
        elif isinstance(value, str):
            content = value.encode()
        else:
            content = str(value.shape).encode() + value.tobytes()
        return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


class Stream(NamedTuple):
    """Examples of one kind. Each call of `read` yields them all again."""

    name: str
    kind: Kind
    read: Callable[[], Iterator[Example]]
    columns: Columns = Columns()

    def with_digests(self) -> Iterator[tuple[Example, int]]:
        """Yields each example with a 64-bit hash, by which it is recognised if it comes again.

        A row of few digits, such as three ratings, recurs by chance. So its hash also covers the
        table's start and the rows before it, which only the same table or a longer one has.
        """
        start = itertools.islice(self.read(), _ROWS_OF_A_START * (self.kind == "vectors"))
        history = hashlib.blake2b(repr([x.digest() for x in start]).encode(), digest_size=8)
        for example in self.read():
            history.update((digest := example.digest()).to_bytes(8))
            may_recur = self.kind == "vectors" and _digits(example.value) < _ENOUGH_DIGITS
            yield example, int.from_bytes(history.digest()) if may_recur else digest


def _digits(vector: np.ndarray) -> int:
    """Counts significant digits, as far as it takes to compare them with `_ENOUGH_DIGITS`."""
    values = np.abs(vector[vector != 0][:_ENOUGH_DIGITS])
    return sum(np.format_float_scientific(value).replace(".", "").index("e") for value in values)


def clean_text(text: Any) -> str:
    """Returns text in one Unicode form, with one kind of line break, and without outer spaces."""
    if not isinstance(text, str):
        raise InputError(f"{text!r:.40} is not text")
    text = unicodedata.normalize("NFC", text.encode(errors="replace").decode())
    if not (text := re.sub(r"\r\n?", "\n", text).strip()):
        raise InputError("the text is empty")
    return text


def clean_label(label: Any) -> str:
    """Returns a class's name, which is the same for 3, 3.0 and " 3"."""
    if label is None or not (text := str(label).strip()):
        raise InputError("the label is missing. Label that example, or remove it")
    if isinstance(label, list | dict) or (isinstance(label, float) and not label.is_integer()):
        raise InputError(f"the label {text:.40} is neither one text nor a whole number")
    return str(int(label)) if isinstance(label, float) else clean_text(text)


def clean_vector(values: Any) -> np.ndarray:
    """Returns features as float32 (width,)."""
    vector = np.asarray(values, np.float64)
    if not (is_valid := np.abs(vector) <= _MAX_MAGNITUDE).all():
        raise InputError(
            f"it holds {vector[np.argmin(is_valid)]}, and features must be numbers of at most "
            f"{_MAX_MAGNITUDE:.0e}"
        )
    return vector.astype(np.float32) + np.float32(0)  # Makes −0 into 0, for the digest.
