"""Merges classifiers, and removes or renames their classes."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np

from jaxcl import head as heads
from jaxcl._data.labels import natural_order, warn_of_names
from jaxcl._data.streams.examples import clean_label
from jaxcl._utils.checks import some_of
from jaxcl.classifier import files
from jaxcl.classifier.features import PathLike
from jaxcl.classifier.model import Classifier
from jaxcl.errors import DataWarning, InputError

MAX_CLASSES = 10_000


def ordered(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct names in the order of a model's classes."""
    if len(distinct := set(names)) > MAX_CLASSES:
        raise InputError(f"A model has at most {MAX_CLASSES:,} classes. Are these the labels?")
    return tuple(sorted(distinct, key=natural_order))


def keys(digests: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Returns one number for each pair of an example and its class."""
    return digests + owners.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def arranged(model: Classifier, classes: tuple[str, ...]) -> Classifier:
    """Gives the model these classes. Its own of one name are joined, and any others go."""
    places = {name: place for place, name in enumerate(classes)}
    labels = np.array([places.get(name, -1) for name in model.classes], np.int32)
    head, owners = heads.relabel(model.head, labels, classes=len(classes)), labels[model.owners]
    digests, owners = model.digests[owners >= 0], owners[owners >= 0]
    return Classifier(classes, head, model.inputs, digests, owners, model.losses)


def combined(model: Classifier | None, other: Classifier, name: PathLike) -> Classifier:
    """Returns the classifier of both models' examples. `name` is the second's, for messages."""
    if model is None:
        return other
    model.inputs.check_same(other.inputs)
    classes = ordered(model.classes + other.classes)
    first, second = (arranged(one, classes) for one in (model, other))
    own, added = (keys(one.digests, one.owners) for one in (first, second))
    if (shared := np.isin(added, own)).all():
        DataWarning.emit(f"The model has all examples of {name} already, so none is added.")
        return model
    if np.isin(own, added).all():
        return other
    if shared.any():
        raise InputError(
            f"The model has {shared.sum():,} of the {len(added):,} examples of {name} already, and "
            "sums cannot be told apart. Give the data to `jaxcl learn`, which skips those."
        )
    digests, owners = np.r_[first.digests, second.digests], np.r_[first.owners, second.owners]
    head, losses = heads.merge(first.head, second.head), first.losses + second.losses
    return Classifier(classes, head, model.inputs, digests, owners, losses)


def merge(model: PathLike, *others: PathLike) -> Classifier:
    """Adds the classifiers in the folders `others` to the one in `model`, or makes that of them.

    The result is that of learning all their data. Classes of one name become one.

    Raises:
        InputError: If their backbones differ, or if two share only some of their examples.
    """
    if not others:
        raise InputError("Name the models to add.")

    def join(current: Classifier | None, other: Classifier, name: PathLike) -> Classifier:
        warn_of_names(other.classes, (current or other).classes)
        return combined(current, other, name)

    added = files.load(others[0])
    for name in others[1:]:
        added = join(added, files.load(name), name)
    return files.update(model, lambda current: join(current, added, " and ".join(map(str, others))))


def _renamed(folder: PathLike, renames: Mapping[str, str]) -> Classifier:
    """Renames classes, and removes those whose new name is empty."""
    files.load(folder)  # Raises before a folder is made.
    renames = {unicodedata.normalize("NFC", str(old)): new for old, new in renames.items()}

    def change(model: Classifier | None) -> Classifier:
        assert model is not None
        if unknown := [name for name in renames if name not in model.classes]:
            raise InputError(f"There is no class {unknown[0]!r}, only {some_of(model.classes)}.")
        names = tuple(renames.get(name, name) for name in model.classes)
        if not (classes := ordered(filter(None, names))):
            raise InputError(f"No class would be left. Delete {folder} instead.")
        warn_of_names(classes, set(model.classes) - set(renames))
        return arranged(dataclasses.replace(model, classes=names), classes)

    return files.update(folder, change)


def remove(model: PathLike, *classes: str) -> Classifier:
    """Removes classes from the classifier in the folder `model`, which then never predicts them.

    Their counts, means and hashes go. Their variation stays in the scatter that all classes share.
    """
    return _renamed(model, dict.fromkeys(classes, ""))


def rename(model: PathLike, old: str, new: str) -> Classifier:
    """Renames a class of the classifier in `model`. If `new` is a class too, they become one."""
    return _renamed(model, {old: clean_label(new)})
