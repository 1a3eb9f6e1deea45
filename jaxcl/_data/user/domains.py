"""Gives several data sets the same classes and the same form, so that one network serves all."""

import math
from collections.abc import Sequence

import numpy as np

from jaxcl._data.dataset import Dataset, Examples
from jaxcl._data.forms import Form, convert_inputs
from jaxcl._data.labels import Label
from jaxcl.errors import DataWarning, InputError


def _name(datasets: Sequence[Dataset], index: int) -> str:
    return f"domain {index + 1} ({datasets[index].source})"


def _common_classes(datasets: Sequence[Dataset]) -> tuple[Label, ...]:
    """Returns the classes of the domain that has most. The label 3 equals a folder named 3."""
    fullest = max(range(len(datasets)), key=lambda index: len(datasets[index].classes))
    classes = datasets[fullest].classes
    for index, dataset in enumerate(datasets):
        own, every = (set(map(str, labels)) for labels in (dataset.classes, classes))
        if unknown := [label for label in dataset.classes if str(label) not in every]:
            raise InputError(
                f"Domains must share their classes, but {_name(datasets, index)} has "
                f"{unknown[0]!r}, and {_name(datasets, fullest)} does not. Give them the same "
                "labels."
            )
        if missing := [label for label in classes if str(label) not in own]:
            DataWarning.emit(f"The classes {missing} are not in {_name(datasets, index)}.")
    return classes


def _common_form(datasets: Sequence[Dataset]) -> Form:
    """Returns the form of the largest images, in colour if any domain is."""
    forms = [dataset.input_form for dataset in datasets]
    first = forms[0]
    for index, form in enumerate(forms):
        names = f"{_name(datasets, 0)} and {_name(datasets, index)}"
        channels = {form.shape[2:], first.shape[2:]}
        can_resize = channels == {(1,), (3,)} or (len(channels) == 1 and len(form.shape) > 1)
        if form.shape != first.shape and not can_resize:
            raise InputError(f"The examples of {names} are {first.shape} and {form.shape}.")
        if form.scale != first.scale and not (form.is_pixels and first.is_pixels):
            raise InputError(f"Only one of {names} holds pixels. Put both on the same scale.")
    size = max((form.shape[:2] for form in forms), key=math.prod)
    scalings = {(form.kind, form.scale) for form in forms}
    if len(scalings) > 1 and all(form.is_pixels for form in forms):
        # Pixels of another kind than the form's are judged by their dtype and range. That is right
        # for every domain, unless it keeps bytes in 16 bits.
        first = first._replace(kind="uint16" if ("uint16", 1) in scalings else "integer", scale=1.0)
    return first._replace(
        shape=(*size, *max(form.shape[2:] for form in forms)),
        is_pixels=all(form.is_pixels for form in forms),
        largest=max(form.largest for form in forms),
        typical=min(form.typical for form in forms),
    )


def align_domains(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Returns the data sets with one list of classes and one input form.

    Raises:
        InputError: If their classes, kinds of example or scales differ.
    """
    classes, form = _common_classes(datasets), _common_form(datasets)
    places = {str(label): place for place, label in enumerate(classes)}

    def aligned(index: int, examples: Examples) -> Examples:
        # The examples have been scaled already, so their scale is only compared with the first's.
        kind = "float" if examples.images.dtype.kind == "f" else "integer"
        scaled = datasets[0].input_form._replace(
            shape=form.shape, kind=kind, scale=1.0, channels="last"
        )
        images = convert_inputs(f"The data of {_name(datasets, index)}", examples.images, scaled)
        labels = np.array([places[str(label)] for label in datasets[index].classes], np.int32)
        return Examples(images, labels[examples.labels])

    return [
        Dataset(aligned(index, d.train), aligned(index, d.test), d.source, classes, form)
        for index, d in enumerate(datasets)
    ]
