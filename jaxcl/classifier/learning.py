"""Adds a user's data to a classifier, in two passes: one to check it, and one to learn it."""

import array
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcl import head as heads
from jaxcl._data.labels import warn_of_names
from jaxcl._data.streams.examples import Columns, Example, Stream
from jaxcl._data.streams.opening import Data, open_stream
from jaxcl.classifier import editing, files
from jaxcl.classifier.calibration import Estimate, cross_validate
from jaxcl.classifier.features import Extractor, PathLike, new_extractor, reload_extractor
from jaxcl.classifier.model import Classifier
from jaxcl.errors import DataWarning, InputError

# About this many new examples are kept in memory as features, and cross-validated.
_SAMPLE_SIZE = 2000


class Update(NamedTuple):
    """What a call of `learn` added.

    Attributes:
        model: The classifier as it is now stored.
        added: The number of examples that each class gained.
        repeated: The number that were skipped, because the model had them or they came twice.
        estimate: The accuracy on the new examples, or None if no class has a second one.
    """

    model: Classifier
    added: dict[str, int]
    repeated: int
    estimate: Estimate | None


class _Survey(NamedTuple):
    """The old and new classes, and the hash and class of each example that is given."""

    classes: tuple[str, ...]
    digests: np.ndarray
    labels: np.ndarray


def _ranks(groups: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Numbers the members of each group from 0, by their value in `order`."""
    places = np.lexsort((order, groups))
    ranks = np.arange(len(groups)) - np.searchsorted(groups[places], groups[places])
    return ranks[np.argsort(places)]


def _survey(streams: Sequence[Stream], old: tuple[str, ...]) -> _Survey:
    """Reads everything once, so that a bad row or an unreadable file is found before any work."""
    names, digests, labels = {name: index for index, name in enumerate(old)}, [], []
    for stream in streams:
        own, owners = array.array("Q"), array.array("i")
        for example, digest in stream.with_digests():
            own.append(digest)
            owners.append(names.setdefault(example.label, len(names)))
            if len(names) > editing.MAX_CLASSES:
                editing.ordered(names)
        digests.append(np.array(own, np.uint64))
        labels.append(np.array(owners, np.int32))
        if stream.kind == "vectors":  # Equal rows of one table are separate observations.
            repeats = _ranks(editing.keys(digests[-1], labels[-1]), labels[-1])
            digests[-1] = editing.keys(digests[-1], repeats << 32)
    warn_of_names(names, old)
    places = {name: place for place, name in enumerate(editing.ordered(names))}
    moves = np.array([places[name] for name in names], np.int32)
    return _Survey(tuple(places), np.concatenate(digests), moves[np.concatenate(labels)])


def _find_new(survey: _Survey, old: Classifier | None) -> np.ndarray:
    """Returns a mask of the examples that are neither in the model nor given earlier."""
    digests, labels = survey.digests, survey.labels
    if old:
        digests, labels = np.r_[old.digests, digests], np.r_[old.owners, labels]
    is_new = _ranks(editing.keys(digests, labels), labels) == 0
    is_given = np.arange(len(labels)) >= len(labels) - len(survey.labels)
    if clashes := np.count_nonzero(_ranks(digests[is_new], is_given[is_new])[is_given[is_new]]):
        DataWarning.emit(f"{clashes:,} examples are also in another class, and count for both.")
    return is_new[is_given]


def _read_new(streams: Sequence[Stream], survey: _Survey, is_new: np.ndarray) -> Iterator[Example]:
    examples = (example for stream in streams for example in stream.read())
    for example, label, is_wanted in itertools.zip_longest(examples, survey.labels, is_new):
        if example is None or label is None or example.label != survey.classes[label]:
            raise InputError("The data changed while it was read. Nothing is added.")
        if is_wanted:
            yield example


def _sum_up(
    extractor: Extractor, examples: Iterator[Example], new: _Survey, is_sampled: np.ndarray
) -> tuple[heads.Head, np.ndarray]:
    """Returns the head of the examples outside the sample, and the features of those in it."""
    size, width = extractor.chunk_size, extractor.inputs.width
    head = heads.relabel(heads.empty(width), np.zeros(0, int), classes=len(new.classes))
    sample, start = [], 0
    for chunk, features in extractor.chunks(examples, total=len(new.labels)):
        rows = slice(start, start + len(chunk))
        labels, is_held = new.labels[rows], is_sampled[rows]
        sample.append(features[is_held])
        if not is_held.all():
            padded = np.r_[np.where(is_held, -1, labels), np.full(size - len(chunk), -1)]
            head = heads.add(head, np.resize(features, (size, width)), padded)
        start += len(chunk)
    return head, np.concatenate(sample)


def _open_all(data: Sequence[Data], given: Columns, old: Classifier | None) -> list[Stream]:
    streams: list[Stream] = []
    for one in data:
        if old:
            streams.append(old.open(one, given, has_labels=True))
        else:
            earlier = streams[0].columns if streams else Columns()
            streams.append(open_stream(one, has_labels=True, given=given, earlier=earlier))
    if any(given) and not any(any(stream.columns) for stream in streams):
        raise InputError("Columns are named, but none of the data is a table.")
    return streams


def learn(
    model: PathLike,
    *data: Data,
    backbone: PathLike | None = None,
    image_size: int | None = None,
    label_column: str | None = None,
    text_column: str | None = None,
    feature_columns: Sequence[str] | None = None,
) -> Update:
    """Makes the classifier in the folder `model`, or adds to it, as `jaxcl learn` does.

    The update is atomic, so after any error or a kill the folder has the old model or the new.

    Args:
        model: The classifier's folder.
        *data: Folders of class folders, CSV, TSV, JSONL or `.npz` files, or pairs of inputs and
            labels. The inputs are a list of texts, of image files or of images, or an array.
        backbone: A name on the Hugging Face Hub, or a folder. A new model takes one that suits its
            data, and an old one refuses any but its own.
        image_size: The side in pixels to which images are resized, if not the backbone's own.
        label_column: A table's column of labels, if not the earlier one or "label".
        text_column: Its column of text, if not the earlier one or "text".
        feature_columns: Its columns of numbers, if not the earlier ones or all the others.
    """
    if not data:
        raise InputError("Give the data to learn from.")
    old = files.load_for_update(model)
    for path in (Path(one).expanduser() for one in data if isinstance(one, str | os.PathLike)):
        if Path(model).expanduser().resolve().is_relative_to(path.resolve()):
            raise InputError(f"{model} would be read as data. Put it outside {path}.")
    streams = _open_all(data, Columns.named(label_column, text_column, feature_columns), old)
    survey = _survey(streams, old.classes if old else ())
    if old:
        extractor = reload_extractor(old.inputs, backbone, image_size)
    else:
        extractor = new_extractor(streams, backbone, image_size)
    for stream in streams:
        extractor.check(stream)
    context = old and editing.arranged(old, survey.classes)
    is_new = _find_new(survey, context)
    if old and not is_new.any():
        return Update(old, {}, len(is_new), None)

    new = _Survey(survey.classes, survey.digests[is_new], survey.labels[is_new])
    per_class = max(2, _SAMPLE_SIZE // len(np.unique(new.labels)))
    is_sampled = _ranks(new.labels, new.digests) < per_class
    rest, features = _sum_up(extractor, _read_new(streams, survey, is_new), new, is_sampled)
    labels = new.labels[is_sampled]
    background = heads.merge(context.head, rest) if context else rest
    estimate, losses = cross_validate(background, features, labels)

    columns = next((s.columns for s in streams if any(s.columns)), extractor.inputs.columns)
    inputs, head = extractor.inputs._replace(columns=columns), heads.add(rest, features, labels)
    addition = Classifier(new.classes, head, inputs, new.digests, new.labels, losses)
    addition = editing.arranged(addition, tuple(new.classes[i] for i in np.unique(new.labels)))

    # The lock is taken only now, and the addition joins whatever the model has become meanwhile.
    def change(current: Classifier | None) -> Classifier:
        return dataclasses.replace(editing.combined(current, addition, "the data"), inputs=inputs)

    stored = files.update(model, change)
    return Update(stored, addition.counts, int((~is_new).sum()), estimate)
