"""Implements `jaxcl predict`, which labels files with a classifier or a run, and writes CSV."""

import csv
import io
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from absl import flags

from jaxcl import classifier, runs
from jaxcl._data.streams.arrays import choose_array
from jaxcl._data.user.listing import list_images
from jaxcl._data.user.reading import refuse_table
from jaxcl._utils.archives import Archive
from jaxcl._utils.checks import check_interval
from jaxcl._utils.files import reading, write_text
from jaxcl._utils.images import is_image
from jaxcl.classifier.files import FILE_NAME
from jaxcl.cli.flag_sets import expand, predict_flags, warn_of_repeats
from jaxcl.cli.jax_setup import caching_in, default_cache
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.reporting.cells import spreadsheet_text
from jaxcl.runs.factories import import_factory

_HEADER = ("file", "index", "label", "probability")
_Row = tuple[str, int, int | str, float]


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
        return archive[choose_array(archive, name)]


def _image_files(path: Path) -> list[Path]:
    if not path.is_dir():
        refuse_table(path)
        if not is_image(path):
            raise InputError(f"{path} is none of a folder, an .npy or .npz file, or an image.")
        return [path]
    return list_images(path)


def _read_inputs(paths: Sequence[Path], array: str | None) -> Iterator[_Inputs]:
    """Yields each file's array, and the images between them together, which is faster."""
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


def _rows(model: runs.TrainedModel, inputs: _Inputs, task: int | None) -> Iterator[_Row]:
    try:
        logits = model.logits(inputs.examples, task=task)
    except ValueError as error:
        if inputs.array_file is None:
            raise
        raise InputError(f"{inputs.array_file}: {error}") from error
    classes = model.all_classes if task is None else model.classes[task]
    probabilities = scipy.special.softmax(logits.astype(np.float64), axis=1)
    for (path, index), row in zip(inputs.sources, probabilities, strict=True):
        yield str(path), index, classes[row.argmax()], row.max()


def _refuse_flags(values: flags.FlagValues, names: Sequence[str], kind: str) -> None:
    if given := [name for name in names if values[name].present]:
        raise InputError(f"--{given[0]} is for {kind}, and this model is not one.")


def _from_run(values: flags.FlagValues, workdir: Path, paths: Sequence[Path]) -> Iterator[_Row]:
    own = {part: name for part in ("method", "network") if (name := values[part].value)}
    model = runs.load(workdir, **{k: import_factory(f"--{k}", v).function for k, v in own.items()})
    for_classifiers = ("text", "backbone", "text_column", "feature_columns")
    _refuse_flags(values, for_classifiers, "a classifier of `jaxcl learn`")
    if values.task is not None:
        check_interval("--task", values.task, f"[1, {model.task_count}]")
        if not model.uses_task:
            JaxclWarning.emit(
                "--task has no effect here: this model chooses among all classes without it."
            )
    elif model.needs_task:
        raise InputError(f"This model must be told the task. Give --task, 1 to {model.task_count}.")
    task = None if values.task is None else values.task - 1
    for inputs in _read_inputs(paths, values.array):
        yield from _rows(model, inputs, task)


def _from_classifier(
    values: flags.FlagValues, folder: Path, paths: Sequence[Path]
) -> Iterator[_Row]:
    _refuse_flags(values, ("task", "method", "network"), "a run of `jaxcl run`")
    model = classifier.load(folder, backbone=values.backbone)
    if values.text and model.inputs.kind != "text":
        raise InputError(f"--text is for a model of text, and this one reads {model.inputs}.")
    options = {name: values[name].value for name in ("text_column", "feature_columns", "array")}
    with caching_in(default_cache()):
        for index, row in enumerate(model.probabilities(values.text) if values.text else ()):
            yield "", index, model.classes[row.argmax()], row.max()
        yield from model.predict_files(*paths, **options)


def predict(arguments: Sequence[str]) -> None:
    """Runs `jaxcl predict` with the arguments that follow those words."""
    values = predict_flags()
    _, *names = values(["jaxcl", *arguments])
    warn_of_repeats(values)
    if len(names) < (1 if values.text else 2):
        raise InputError(
            "Name a run's folder and some files, or a classifier's folder and some files, as in "
            "`jaxcl predict MODEL photo.jpg`."
        )
    if values.output and not values.output.lower().endswith(".csv"):
        raise InputError(f"--output must end in .csv, got {values.output!r}.")
    output = values.output and expand("--output", values.output)
    folder, *paths = (expand("A file", name) for name in names)
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}.")
        if output and output.exists() and output.samefile(path):
            raise InputError(f"--output would replace the input {path}.")
    if values.array and not any(path.suffix.lower() == ".npz" for path in paths):
        raise InputError("--array is for .npz files, and none is given.")

    read = _from_classifier if (folder / FILE_NAME).exists() else _from_run
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_HEADER)
    for file, index, label, probability in read(values, folder, paths):
        # A negative number is no formula.
        is_text = isinstance(label, str) and not re.fullmatch(r"-[0-9]+", label)
        shown = spreadsheet_text(str(label)) if is_text else label
        writer.writerow([spreadsheet_text(file), index, shown, round(float(probability), 6)])
    if output:
        write_text(output, text.getvalue())
        print(f"Predictions: {output}")
    else:
        sys.stdout.write(text.getvalue())
