"""Scores a classifier on labelled data."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcl._data.labels import natural_order
from jaxcl._data.streams.examples import Columns
from jaxcl._data.streams.opening import Data
from jaxcl._utils.checks import some_of
from jaxcl.classifier.model import Classifier
from jaxcl.errors import DataWarning, InputError

_BINS = 15


class Evaluation(NamedTuple):
    """A classifier's scores. Shares run from 0 to 1.

    Attributes:
        accuracy: The share of examples that it gets right.
        recalls: That share for each class in the data.
        counts: The number of examples of each class in the data.
        confusions: How often each (true class, other class) occurs, commonest first.
        calibration_error: The expected calibration error, over 15 bins of equal width.
    """

    accuracy: float
    recalls: dict[str, float]
    counts: dict[str, int]
    confusions: dict[tuple[str, str], int]
    calibration_error: float


def evaluate(
    model: Classifier,
    *data: Data,
    label_column: str | None = None,
    text_column: str | None = None,
    feature_columns: Sequence[str] | None = None,
) -> Evaluation:
    """Scores a classifier from `load`, on data and with columns that are given as for `learn`.

    Of data with several parts, it reads the test part. It warns of examples that the model has
    learnt from, and of classes that it lacks, whose examples count as wrong.
    """
    if not data:
        raise InputError("Give the data to evaluate on.")
    given = Columns.named(label_column, text_column, feature_columns)
    streams = [model.open(one, given, has_labels=True, for_testing=True) for one in data]
    digests = np.fromiter((d for stream in streams for _, d in stream.with_digests()), np.uint64)
    if seen := np.isin(digests, model.digests).sum():
        DataWarning.emit(
            f"The model has learnt from {seen:,} of these {len(digests):,} examples, which "
            "flatters its scores."
        )
    pairs, counts = collections.Counter[tuple[str, str]](), collections.Counter[str]()
    gaps = np.zeros(_BINS)
    for example, row in model.score(streams):
        predicted = model.classes[row.argmax()]
        pairs[example.label, predicted] += 1
        counts[example.label] += 1
        gaps[min(int(row.max() * _BINS), _BINS - 1)] += row.max() - (predicted == example.label)
    names = sorted(counts, key=natural_order)
    if unknown := [name for name in names if name not in model.classes]:
        DataWarning.emit(f"The model lacks the classes {some_of(unknown)}, so those are all wrong.")
    return Evaluation(
        sum(pairs[name, name] for name in names) / counts.total(),
        {name: pairs[name, name] / counts[name] for name in names},
        {name: counts[name] for name in names},
        {pair: count for pair, count in pairs.most_common() if pair[0] != pair[1]},
        float(np.abs(gaps).sum() / counts.total()),
    )
