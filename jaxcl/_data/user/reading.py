"""Reads the user's own data: arrays, an `.npz` file, a folder of images or a TFDS data set."""

import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl._data import tfds
from jaxcl._data.dataset import Dataset, Examples
from jaxcl._data.forms import DEFAULT_IMAGE_SIZE, convert_inputs, find_form
from jaxcl._data.image_files import read_images, typical_size
from jaxcl._data.labels import class_indices, find_classes, read_labels
from jaxcl._data.published import idx
from jaxcl._data.user.class_folders import SPLIT_NAMES, find_files
from jaxcl._data.user.listing import entries, warn_of_unread
from jaxcl._utils.archives import Archive
from jaxcl._utils.checks import check_choice
from jaxcl._utils.files import local_path, reading
from jaxcl._utils.images import read_size
from jaxcl.errors import DataWarning, InputError

# Maps "train", "test" or "validation" to that split's inputs and labels.
_Splits = dict[str, tuple[Any, Any]]
_INPUT_AND_LABEL_NAMES = (("x", "images", "data", "inputs"), ("y", "labels", "targets"))
_TEST_ONE_IN = 5
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Results files store `Dataset.source`, so its wording must not change.
_SOURCE_SUFFIXES = {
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
    """Builds a data set from arrays of examples and labels, by the rules in docs/data.md.

    Args:
        x_train: Feature vectors (n, features), or images with channels first, last or absent.
        y_train: Integers or strings, as a vector or a column; or one-hot rows.
        x_test: The test examples. Without them, a fifth of each class is held out.
        y_test: The test labels.
        channels: The position of the channel axis, "first" or "last", if the shape is ambiguous.
        image_size: Images with a longer side than this are shrunk to it.

    Raises:
        InputError: If the data is unusable or ambiguous. The message names the cause.
    """
    dataset = _make_dataset(x_train, y_train, x_test, y_test, channels, image_size)
    if channels and not _has_channel_axis(x_train, x_test):
        _warn_of_unused_channels("x_train", dataset, "its images have no channel axis")
    return dataset


def _has_channel_axis(*inputs: Any) -> bool:
    return any(x is not None and np.ndim(x[:1] if isinstance(x, list) else x) == 4 for x in inputs)


def _warn_of_unused_channels(name: str, dataset: Dataset, reason: str) -> None:
    if len(dataset.input_form.shape) > 1:
        DataWarning.emit(
            f"--channels (in Python, channels=) has no effect on how {name} is read, because "
            f"{reason}. It applies only to NumPy arrays with four axes."
        )


def _make_dataset(
    x_train: Any, y_train: Any, x_test: Any, y_test: Any, channels: str | None, image_size: int
) -> Dataset:
    if (x_test is None) != (y_test is None):
        raise InputError("Give both x_test and y_test, or neither.")
    form = find_form("x_train", x_train, channels=channels, image_size=image_size)
    inputs = convert_inputs("x_train", x_train, form)
    labels = read_labels("y_train", y_train, count=len(inputs))
    if len(classes := find_classes(labels)) < 2:
        raise InputError(f"The data has only the class {classes[0]!r}, and needs two or more.")
    train = Examples(inputs, class_indices("y_train", labels, classes))
    if x_test is None:
        if (counts := np.bincount(train.labels)).min() < 2:
            raise InputError(
                f"The class {classes[counts.argmin()]!r} has one example, and needs one to train "
                "on and one to test on."
            )
        return Dataset(*_hold_out(train), "arrays" + _SOURCE_SUFFIXES[""], classes, form)
    inputs = convert_inputs("x_test", x_test, form)
    labels = read_labels("y_test", y_test, count=len(inputs))
    test = Examples(inputs, class_indices("The test data", labels, classes))
    if untested := [classes[i] for i in np.setdiff1d(train.labels, test.labels)]:
        DataWarning.emit(f"The test data has no example of the classes {untested}.")
    return Dataset(train, test, "arrays", classes, form)


def _hold_out(examples: Examples) -> tuple[Examples, Examples]:
    """Splits off a fifth of each class for testing, the same fifth for every seed and method."""
    rng, is_test = np.random.default_rng(0), np.zeros(len(examples.labels), bool)
    for label in np.unique(examples.labels):
        members = rng.permutation(np.flatnonzero(examples.labels == label))
        is_test[members[: max(1, len(members) // _TEST_ONE_IN)]] = True
    return examples.take(~is_test), examples.take(is_test)


def read_dataset(
    source: str | os.PathLike[str],
    *,
    data_dir: str | os.PathLike[str] = "data",
    channels: str | None = None,
    image_size: int = DEFAULT_IMAGE_SIZE,
) -> Dataset:
    """Reads a data set as `jaxcl run --dataset` does, by the rules in docs/data.md.

    Args:
        source: An `.npz` file, a folder with a sub-folder for each class or with the four IDX
            files of MNIST's format, or "tfds:NAME".
        data_dir: The folder to search for a TFDS data set, before TFDS's default folder.
        channels: The position of the channel axis in arrays, "first" or "last", if it is ambiguous.
        image_size: Images with a longer side than this are shrunk to it.
    """
    if channels is not None:
        check_choice("channels", channels, ("first", "last"))
    is_archive = False
    if str(source).startswith("tfds:"):
        name = str(source)
        splits = tfds.read_user_data(
            name.removeprefix("tfds:"), local_path("data_dir", data_dir), longest=image_size
        )
    elif (path := local_path("source", source).expanduser()).is_dir():
        name, splits = f"{path.resolve().name}/", _read_folder(path, longest=image_size)
    elif path.exists():
        name, splits, is_archive = path.name, _read_archive(path), True
    else:
        raise FileNotFoundError(f"There is no file or folder {path}.")
    test_split = next((split for split in SPLIT_NAMES if split in splits and split != "train"), "")
    arrays = *splits["train"], *splits.get(test_split, (None, None))
    try:
        dataset = _make_dataset(*arrays, channels if is_archive else "last", image_size)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from error
    if channels and not _has_channel_axis(*arrays[::2]):
        _warn_of_unused_channels(str(source), dataset, "its images have no channel axis")
    elif channels and not is_archive:
        _warn_of_unused_channels(str(source), dataset, "its format fixes the order of the axes")
    # Decoded files have their channels last, but arrays given to the model later may not.
    form = dataset.input_form._replace(channels=channels)
    return dataset._replace(source=name + _SOURCE_SUFFIXES[test_split], form=form)


def _read_folder(root: Path, *, longest: int) -> _Splits:
    # torchvision keeps IDX files in raw/.
    if any(paths := [idx.find(root, name) or idx.find(root / "raw", name) for name in idx.FILES]):
        if None in paths:
            raise FileNotFoundError(
                f"{root} has IDX files, but not {idx.FILES[paths.index(None)]}."
            )
        folders = dict.fromkeys([root, *(path.parent for path in paths if path)])
        names = {spelling for name in idx.FILES for spelling in idx.spellings(name)}
        beside = (path for folder in folders for path in entries(folder) if path not in folders)
        reason = "the images and labels are those of the four IDX files"
        warn_of_unread([path for path in beside if path.name not in names], reason)
        x_train, y_train, x_test, y_test = map(idx.read_array, filter(None, paths))
        return {"train": (x_train, y_train), "test": (x_test, y_test)}
    files = find_files(root)
    size = typical_size(map(read_size, files["train"].paths), longest=longest)
    return {split: (read_images(found.paths, size), found.labels) for split, found in files.items()}


def array_names(keys: Collection[str], spellings: Collection[str]) -> list[str]:
    """Returns the keys of a split's inputs and labels, such as x_train and train_labels, or []."""
    found = []
    for roles in _INPUT_AND_LABEL_NAMES:
        pairs = (*itertools.product(roles, spellings), *itertools.product(spellings, roles))
        names = {"_".join(pair).strip("_") for pair in pairs}
        found.append([key for key in keys if key.lower() in names])
    inputs, labels = found
    if len(inputs) > 1 or len(labels) > 1:
        raise InputError(
            f"a split needs one array of inputs and one of labels, not {inputs + labels}"
        )
    return inputs + labels if inputs and labels else []


def refuse_table(path: Path) -> None:
    """Raises for a CSV or TSV file, with the lines that turn it into an `.npz` file."""
    if delimiter := _DELIMITERS.get(path.suffix.lower()):
        options = f"delimiter={delimiter!r}, skiprows=1, quotechar='\"', comments=None"
        target = str(path.with_suffix(".npz"))
        raise InputError(
            f"{path} is a table, which jaxcl does not read. If it has one header line and its "
            "labels in the last column, these lines make it an .npz file:\n"
            "    import numpy as np\n"
            f"    rows = np.loadtxt({str(path)!r}, str, {options}, encoding='utf-8')\n"
            f"    np.savez({target!r}, x=rows[:, :-1].astype(float), y=rows[:, -1])"
        )


def _read_archive(path: Path) -> _Splits:
    refuse_table(path)
    with reading(path), path.open("rb") as file:
        if file.read(2) != b"PK":
            raise InputError("it is neither an .npz file nor a folder")
        archive = Archive(file)
        named = {split: array_names(archive, names) for split, names in SPLIT_NAMES.items()}
        named["train"] = named["train"] or array_names(archive, [""])
        if not named["train"]:
            raise InputError(f"it lacks x_train and y_train, and has {list(archive)[:8]}")
        used = [split for split in named if named[split]][:2]
        others = sorted(archive.keys() - {key for split in used for key in named[split]})
        if others:
            has = "has further arrays" if "test" in used else "has no labelled test split"
            DataWarning.emit(f"{path} {has}. {others} are not read.")
        return {split: (archive[named[split][0]], archive[named[split][1]]) for split in used}
