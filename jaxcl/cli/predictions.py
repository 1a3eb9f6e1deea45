"""Implements `jaxcl predict`, which labels files with a finished run and writes CSV."""

import csv
import io
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from jaxcl import runs
from jaxcl._data.dataset import reading
from jaxcl._data.image_files import is_image
from jaxcl._data.user.listing import list_files, warn_of_unread
from jaxcl._data.user.reading import refuse_table
from jaxcl._utils.archives import Archive
from jaxcl._utils.checks import check_interval
from jaxcl._utils.files import write_text
from jaxcl.cli.flag_sets import expand, predict_flags, warn_of_repeats
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.reporting.cells import spreadsheet_text
from jaxcl.runs.factories import import_factory

_HEADER = ("file", "index", "label", "probability")


class _Inputs(NamedTuple):
    """Examples for `TrainedModel.logits`, and the file of each with its index in that file.

    `array_file` is the file that held the examples, or None if they are a list of image files.
    """

    examples: Any
    sources: Sequence[tuple[Path, int]]
    array_file: Path | None = None


def _read_array(path: Path, name: str | None) -> np.ndarray:
    with reading(path), path.open("rb") as file:
        if path.suffix.lower() == ".npy":
            return np.load(file)
        archive = Archive(file)
        names = [name] if name else [key for key in archive if archive[key].ndim > 1]
        if len(names) != 1 or names[0] not in archive:
            raise InputError(f"choose the examples among {list(archive)} with --array=NAME")
        return archive[names[0]]


def _image_files(path: Path) -> list[Path]:
    if not path.is_dir():
        refuse_table(path)
        if not is_image(path):
            raise InputError(f"{path} is none of a folder, an .npy or .npz file, or an image.")
        return [path]
    files = list_files(path)
    warn_of_unread([file for file in files if not is_image(file)], "in a folder only images are")
    if not (images := list(filter(is_image, files))):
        raise InputError(f"{path} holds no image.")
    return images


def _read_inputs(paths: Sequence[Path], array: str | None) -> Iterator[_Inputs]:
    """Yields each file's array, and the images between them together, which is faster."""
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}.")
    if array and not any(path.suffix.lower() == ".npz" for path in paths):
        raise InputError("--array is for .npz files, and none is given.")
    for holds_arrays, group in itertools.groupby(paths, _holds_arrays):
        if holds_arrays:
            for path in group:
                examples = _read_array(path, array)
                count = len(np.atleast_1d(examples))
                yield _Inputs(examples, [(path, index) for index in range(count)], path)
        else:
            files = [file for path in group for file in _image_files(path)]
            yield _Inputs(files, [(file, 0) for file in files])


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") and not path.is_dir()


def _rows(model: runs.TrainedModel, inputs: _Inputs, task: int | None) -> Iterator[list[Any]]:
    try:
        logits = model.logits(inputs.examples, task=task)
    except ValueError as error:
        if inputs.array_file is None:
            raise
        raise InputError(f"{inputs.array_file}: {error}") from error
    classes = model.all_classes if task is None else model.classes[task]
    probabilities = scipy.special.softmax(logits.astype(np.float64), axis=1)
    for (path, index), row in zip(inputs.sources, probabilities, strict=True):
        label = classes[row.argmax()]
        shown = spreadsheet_text(label) if isinstance(label, str) else label
        yield [spreadsheet_text(str(path)), index, shown, round(float(row.max()), 6)]


def predict(arguments: Sequence[str]) -> None:
    """Runs `jaxcl predict` with the arguments that follow those words."""
    values = predict_flags()
    _, *names = values(["jaxcl", *arguments])
    warn_of_repeats(values)
    if len(names) < 2:
        raise InputError("Name a run's folder and some files, as in `jaxcl predict RUN photo.jpg`.")
    if values.output and not values.output.lower().endswith(".csv"):
        raise InputError(f"--output must end in .csv, got {values.output!r}.")
    output = values.output and expand("--output", values.output)
    workdir, *paths = (expand("A file", name) for name in names)
    own = {part: name for part in ("method", "network") if (name := values[part].value)}
    model = runs.load(workdir, **{k: import_factory(f"--{k}", v).function for k, v in own.items()})

    if values.task is not None:
        check_interval("--task", values.task, f"[1, {model.task_count}]")
        if not model.uses_task:
            JaxclWarning.emit(
                "--task has no effect here: this model chooses among all classes without it."
            )
    elif model.needs_task:
        raise InputError(f"This model must be told the task. Give --task, 1 to {model.task_count}.")
    task = None if values.task is None else values.task - 1

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_HEADER)
    for inputs in _read_inputs(paths, values.array):
        writer.writerows(_rows(model, inputs, task))
    if output:
        write_text(output, text.getvalue())
        print(f"Predictions: {output}")
    else:
        sys.stdout.write(text.getvalue())
