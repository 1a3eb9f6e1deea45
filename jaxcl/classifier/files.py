"""Stores a classifier as one file in its folder, which an update replaces under a lock."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np

from jaxcl import head as heads
from jaxcl._data.streams.examples import Columns
from jaxcl._data.user.listing import entries
from jaxcl._utils.archives import Archive
from jaxcl._utils.files import local_path, reading, replacing
from jaxcl.classifier.calibration import LOG_FACTORS
from jaxcl.classifier.features import Inputs, PathLike
from jaxcl.classifier.model import Classifier
from jaxcl.errors import InputError, NotFiniteError
from jaxcl.pretrained import Origin

FILE_NAME = "classifier.npz"
_FORMAT = 1


def _path(folder: PathLike) -> Path:
    return local_path("The model", folder).expanduser() / FILE_NAME


def _arrays(model: Classifier) -> dict[str, np.ndarray]:
    arrays = {"counts": model.head.counts, "degrees": model.head.degrees}
    for index, (means, scatter) in enumerate(model.head.sums):
        arrays |= {f"means{index}": means, f"scatter{index}": scatter}
    records = {"digests": model.digests, "owners": model.owners, "losses": model.losses}
    return jax.device_get(arrays) | records


def _read(archive: Archive) -> Classifier:
    about = json.loads(archive["about"].item())
    if about["format"] != _FORMAT:
        raise InputError(f"it has format {about['format']}, which needs a newer jaxcl")
    origin, (label, text, features) = about["origin"], about["columns"]
    origin = origin and Origin(origin[0], origin[1], tuple(map(tuple, origin[2])))
    columns = Columns(label, text, features and tuple(features))
    inputs = Inputs(about["kind"], about["width"], origin, about["image_size"], columns)
    count, examples = len(about["classes"]), len(archive["digests"])

    def array(name: str, *shape: int) -> np.ndarray:
        if (value := archive[name]).shape != shape or not np.isfinite(value).all():
            raise InputError(f"its array {name} is damaged")
        return value

    sums = tuple(
        blank._make([array(f"means{i}", count, width), array(f"scatter{i}", width, width)])
        for i, blank in enumerate(jax.eval_shape(lambda: heads.empty(inputs.width)).sums)
        for width in [len(blank.scatter)]
    )
    head = heads.Head(*jax.tree.map(jnp.asarray, (array("counts", count), array("degrees"), sums)))
    records = array("digests", examples), array("owners", examples)
    losses = array("losses", len(LOG_FACTORS))
    return Classifier(tuple(about["classes"]), head, inputs, *records, losses)


def load(model: PathLike, *, backbone: PathLike | None = None) -> Classifier:
    """Reads the classifier in the folder `model`. Its backbone is loaded when it first predicts.

    Args:
        model: A folder that `learn` has made.
        backbone: Where the backbone is now, if it has moved. It must have the same files.
    """
    if not (path := _path(model)).is_file():
        raise InputError(f"{model} holds no classifier. `jaxcl learn {model} DATA` makes one.")
    with reading(path), path.open("rb") as file:
        return dataclasses.replace(_read(Archive(file)), backbone=backbone)


def load_for_update(folder: PathLike) -> Classifier | None:
    """Returns the folder's classifier, or None if it is new. Raises if none could be written."""
    path = _path(folder)
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not (os.fspath(folder) and nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"The model {os.fspath(folder)!r} must be a folder that can be written.")
    if path.exists():
        return load(folder)
    if path.parent.is_dir() and set(entries(path.parent)) - {path}:
        raise InputError(f"{folder} holds files, but no classifier. Name the model's folder first.")
    return None


def update(folder: PathLike, change: Callable[[Classifier | None], Classifier]) -> Classifier:
    """Replaces the folder's classifier by `change` of it. Other updates wait until that is done."""
    load_for_update(folder)
    (path := _path(folder)).parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(".lock")):
        model = change(load_for_update(folder))
        arrays, inputs = _arrays(model), model.inputs
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise NotFiniteError(f"The features are not finite, so {folder} is left as it was.")
        about = inputs._asdict() | {"origin": inputs.origin and dataclasses.astuple(inputs.origin)}
        about |= {"format": _FORMAT, "classes": model.classes}
        for leftover in path.parent.glob(f".{FILE_NAME}.*"):  # From an update that was killed.
            leftover.unlink()
        with replacing(path) as file:
            np.savez(file, about=json.dumps(about), allow_pickle=False, **arrays)
    return model
