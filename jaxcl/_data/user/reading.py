"""The user's own data: arrays, an `.npz` file, a folder of images, or a prepared TFDS data set."""

import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl._data import tfds
from jaxcl._data.dataset import Dataset, Examples, reading
from jaxcl._data.forms import DEFAULT_IMAGE_SIZE, conform, find_form
from jaxcl._data.image_files import read_images, read_size, usual_size
from jaxcl._data.labels import find_classes, number_labels, read_labels
from jaxcl._data.user.class_folders import PART_NAMES, find_files
from jaxcl._utils.archives import Archive

# {"train", "test" or "validation": (inputs, labels)}
_Parts = dict[str, tuple[Any, Any]]
_ROLES = (("x", "images", "data", "inputs"), ("y", "labels", "targets"))
_TEST_ONE_IN = 5
_REMARKS = {
    "test": "",
    "validation": ", tested on its validation part",
    "": ", with a fifth held out for testing",
}


def make_dataset(
    x_train: Any,
    y_train: Any,
    x_test: Any = None,
    y_test: Any = None,
    *,
    channels: str | None = None,
    image_size: int = DEFAULT_IMAGE_SIZE,
) -> Dataset:
    """Checks examples and labels, and brings them into one form. docs/own_data.md has the rules.

    Args:
        x_train: Feature vectors (n, features), or images with channels first, last or absent.
        y_train: Integers or strings, as a vector or a column; or one-hot rows.
        x_test: The test examples. Without them, a fifth of each class is held out.
        y_test: Their labels.
        channels: "first" or "last", where the images' shape does not tell.
        image_size: Images with a longer side than this are shrunk to it.

    Raises:
        ValueError: For data that is unusable or ambiguous, with the cause.
    """
    if (x_test is None) != (y_test is None):
        raise ValueError("Give both x_test and y_test, or neither.")
    form = find_form("x_train", x_train, channels=channels, image_size=image_size)
    inputs = conform("x_train", x_train, form)
    labels = read_labels("y_train", y_train, count=len(inputs))
    if len(classes := find_classes(labels)) < 2:
        raise ValueError(f"The data has only the class {classes[0]!r}, and needs two or more.")
    train = Examples(inputs, number_labels("y_train", labels, classes))
    if x_test is None:
        if (counts := np.bincount(train.labels)).min() < 2:
            raise ValueError(
                f"The class {classes[counts.argmin()]!r} has one example, and needs one to train "
                "on and one to test on."
            )
        return Dataset(*_held_out(train), "arrays" + _REMARKS[""], classes, form)
    inputs = conform("x_test", x_test, form)
    labels = read_labels("y_test", y_test, count=len(inputs))
    test = Examples(inputs, number_labels("The test data", labels, classes))
    if untested := [classes[i] for i in np.setdiff1d(train.labels, test.labels)]:
        warnings.warn(f"The test data has no example of the classes {untested}.", stacklevel=2)
    return Dataset(train, test, "arrays", classes, form)


def _held_out(examples: Examples) -> tuple[Examples, Examples]:
    """Draws the same test examples for every seed and method."""
    rng, is_test = np.random.default_rng(0), np.zeros(len(examples.labels), bool)
    for label in np.unique(examples.labels):
        members = rng.permutation(np.flatnonzero(examples.labels == label))
        is_test[members[: max(1, len(members) // _TEST_ONE_IN)]] = True
    train, test = (Examples(*(array[part] for array in examples)) for part in (~is_test, is_test))
    return train, test


def read_dataset(
    source: str | os.PathLike[str],
    *,
    data_dir: str | os.PathLike[str] = "data",
    channels: str | None = None,
    image_size: int = DEFAULT_IMAGE_SIZE,
) -> Dataset:
    """Reads data as `jaxcl run --dataset` does. docs/own_data.md has the rules.

    Args:
        source: An `.npz` file, a folder with a sub-folder for each class, or "tfds:NAME".
        data_dir: Where a TFDS data set is looked for, before TFDS's own folder.
        channels: As in `make_dataset`.
        image_size: Likewise.
    """
    order: str | None = "last"
    if str(source).startswith("tfds:"):
        name = str(source)
        parts = tfds.read_own(name.removeprefix("tfds:"), Path(data_dir), longest=image_size)
    elif (path := Path(source).expanduser()).is_dir():
        name, parts = f"{path.resolve().name}/", _read_folder(path, longest=image_size)
    elif path.exists():
        name, parts, order = path.name, _read_archive(path), channels
    else:
        raise FileNotFoundError(f"There is no file or folder {path}.")
    tested = next((part for part in PART_NAMES if part in parts and part != "train"), "")
    arrays = *parts["train"], *parts.get(tested, (None, None))
    try:
        dataset = make_dataset(*arrays, channels=order, image_size=image_size)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    # Decoded files have their channels last, which says nothing of the arrays that come later.
    form = dataset.input_form._replace(channels=channels)
    return dataset._replace(source=name + _REMARKS[tested], form=form)


def _read_folder(root: Path, *, longest: int) -> _Parts:
    files = find_files(root)
    size = usual_size(map(read_size, files["train"].paths), longest=longest)
    return {part: (read_images(found.paths, size), found.labels) for part, found in files.items()}


def _array_names(keys: Collection[str], spellings: Collection[str]) -> list[str]:
    """Which keys name a part's inputs and its labels, as x_train and train_labels do; or none."""
    found = []
    for roles in _ROLES:
        pairs = [
            pair for role in roles for part in spellings for pair in ((role, part), (part, role))
        ]
        names = {"_".join(pair).strip("_") for pair in pairs}
        found.append([key for key in keys if key.lower() in names])
    inputs, labels = found
    if len(inputs) > 1 or len(labels) > 1:
        raise ValueError(
            f"a part needs one array of inputs and one of labels, not {inputs + labels}"
        )
    return inputs + labels if inputs and labels else []


def _read_archive(path: Path) -> _Parts:
    with reading(path), path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError("it is neither an .npz file nor a folder")
        archive = Archive(file)
        named = {part: _array_names(archive, names) for part, names in PART_NAMES.items()}
        named["train"] = named["train"] or _array_names(archive, [""])
        if not named["train"]:
            raise ValueError(f"it lacks x_train and y_train, and has {list(archive)[:8]}")
        used = [part for part in named if named[part]][:2]
        others = sorted(archive.keys() - {key for part in used for key in named[part]})
        if others and "test" not in used:
            warnings.warn(f"{path} has no labelled test part. {others} are not read.", stacklevel=3)
        return {part: (archive[named[part][0]], archive[named[part][1]]) for part in used}
