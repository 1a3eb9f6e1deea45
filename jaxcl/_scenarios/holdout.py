"""Divides each task's examples between training and validation, without losing a class."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxcl._data.dataset import Dataset
from jaxcl._scenarios.scenario import Keys, Scenario, Stream, initial_params
from jaxcl._utils.checks import check_count, check_interval
from jaxcl.errors import DataWarning, InputError
from jaxcl.training.task_data import TaskData


def split_rows(
    order: np.ndarray, labels: np.ndarray, *, held_out: int, limit: int = 0, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows for validation and for training.

    Args:
        order: All rows, shuffled. The first are held out, unless a class would then not be trained.
        labels: The label of each row.
        held_out: The number of rows for validation.
        limit: If positive, the most rows to use in all.
        name: The task's name, for the message if there are too few rows.
    """
    kept = order[: limit or None]
    classes, firsts = np.unique(labels[order], return_index=True)
    if len(kept) < held_out + len(classes):
        message = (
            f"{name} has too few examples: {len(kept)}, to hold out {held_out} for validation and "
            f"train on all of its {len(classes)} classes. "
            + ("Raise max_images." if len(kept) < len(order) else "Give it more examples.")
        )
        if len(kept) <= held_out or len(kept) == len(order):  # Only a limit may leave a class out.
            raise InputError(message)
        DataWarning.emit(message)
    elif len(np.unique(labels[kept[held_out:]])) < len(classes):
        kept = np.append(np.delete(order, firsts)[: len(kept) - len(firsts)], order[firsts])
    return kept[:held_out], kept[held_out:]


def validation_size(validation_share: float, count: int) -> int:
    """Returns how many of `count` examples to hold out. A positive share gives at least one."""
    return max(int(validation_share * count), 1) if validation_share else 0


def stream_with_holdout(
    keys: Keys,
    datasets: Sequence[Dataset],
    scenario: Scenario,
    *,
    validation_share: float,
    evaluate_on: str,
    max_images: int,
) -> Stream:
    """Builds one task from each data set.

    Args:
        keys: The key for the initial parameters, and the seed that picks the validation images.
        datasets: Each task's images and labels.
        scenario: The network and the preprocessing.
        validation_share: The share of the training images that is held out.
        evaluate_on: The split on which accuracy is measured, "test" or "validation".
        max_images: If positive, the limit on a task's training images, and on its test images.
    """
    check_interval("validation_share", validation_share, "[0, 1)")
    check_count("max_images", max_images, minimum=0)
    if evaluate_on == "validation" and not validation_share:
        raise InputError("evaluate_on=validation needs a positive validation_share.")
    rng = np.random.default_rng(keys.seed)

    def make_data(index: int, held: np.ndarray, train: np.ndarray, test: np.ndarray) -> TaskData:
        dataset, held_out = datasets[index], datasets[index].train.take(held)
        scored = held_out if evaluate_on == "validation" else dataset.test.take(test)
        return TaskData(
            scenario.task(index, dataset.train.take(train)),
            scenario.evaluation_task(index, scored),
            scenario.task(index, held_out) if len(held) else None,
        )

    makers = []
    for index, (train, test, *_) in enumerate(datasets):
        order, test_order = (rng.permutation(len(part.labels)) for part in (train, test))
        size = validation_size(validation_share, len(order[: max_images or None]))
        name = f"Task {index + 1}"
        rows = split_rows(order, train.labels, held_out=size, limit=max_images, name=name)
        makers.append(functools.partial(make_data, index, *rows, test_order[: max_images or None]))
    return Stream(initial_params(scenario, keys.init), makers, scenario)
