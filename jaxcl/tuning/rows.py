"""Packs examples of any lengths into rows of one length, so that a step is compiled once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl.pretrained import LanguageModel

# Rows that are only measured have this length, unless an example is longer.
SHORT = 128


class Example(NamedTuple):
    """Tokens (n,), and for each whether its prediction of the next one is trained or measured."""

    tokens: np.ndarray
    is_scored: np.ndarray

    @classmethod
    def of(cls, tokens: Sequence[int], first: int = 1) -> "Example":
        """Returns an example in which the tokens from index `first` on are to be predicted."""
        targets = np.arange(1, len(tokens) + 1)
        return cls(np.array(tokens, np.int32), (first <= targets) & (targets < len(tokens)))


class Rows(NamedTuple):
    """Examples end to end, and then padding. Every field has the shape (..., rows, length)."""

    tokens: Any
    is_scored: Any
    positions: Any
    is_real: Any


def windows(tokens: Sequence[int], length: int) -> list[Example]:
    """Cuts a text into pieces that overlap by one token, so that each token is predicted once."""
    return [Example.of(tokens[i : i + length]) for i in range(0, len(tokens) - 1, length - 1)]


def pack(examples: Sequence[Example], length: int) -> Rows:
    """Fills one row after another. The rows are longer than `length` if an example is."""
    sizes = [len(example.tokens) for example in examples]
    length, places, row, column = max(length, *sizes), [], 0, 0
    for size in sizes:
        row, column = (row, column) if column + size <= length else (row + 1, 0)
        places.append((row, slice(column, column + size)))
        column += size
    rows = Rows(*(np.zeros((row + 1, length), kind) for kind in (np.int32, bool, np.int32, bool)))
    for example, size, place in zip(examples, sizes, places, strict=True):
        for array, value in zip(rows, (*example, np.arange(size), True), strict=True):
            array[place] = value
    return rows


def stacked(rows: Rows, size: int) -> Rows:
    """Adds empty rows, and returns the shape (batches, size, length)."""
    padding = (0, -len(rows.tokens) % size), (0, 0)
    return Rows(*(np.pad(x, padding).reshape(-1, size, x.shape[1]) for x in rows))


def batches(model: LanguageModel, examples: Sequence[Example]) -> list[Rows]:
    """Packs examples into batches of about 512 tokens, or of one row for each device."""
    rows = pack(examples, min(SHORT, model.design.context))
    size = -(-512 // rows.tokens.shape[1] // jax.device_count()) * jax.device_count()
    return list(map(Rows, *stacked(rows, size)))


def logits(model: LanguageModel, rows: Rows) -> Array:
    """Returns the logits (rows, length, vocabulary). No example sees another."""
    return model(rows.tokens, rows.positions)


def token_losses(logits: Array, rows: Rows) -> Array:
    """Returns the cross-entropy (rows, length) of each prediction, or 0 if it is not scored."""
    targets = jnp.roll(rows.tokens, -1, axis=1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets) * rows.is_scored
