"""CIFAR-100 (Krizhevsky, 2009), split into tasks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcl._data.dataset import Examples
from jaxcl._data.published.loading import load_dataset

CLASSES_PER_TASK = 20


class Task(NamedTuple):
    """A task's training and evaluation examples. Its labels start at zero."""

    train: Examples
    held_out: Examples


def load_tasks(
    data_dir: Path, *, tasks: int, train: int, held_out: int, evaluate_on: str, seed: int
) -> list[Task]:
    """Splits the classes into tasks, in the order of their labels.

    Args:
        data_dir: The folder with CIFAR-100.
        tasks: The number of tasks.
        train: The number of training images of each class.
        held_out: The number of images of each class to score on.
        evaluate_on: "test", or "validation" for images of the training set that are not trained on.
        seed: Draws the images.

    Raises:
        ValueError: If a class has too few images.
    """
    rng, dataset = np.random.default_rng(seed), load_dataset("cifar100", data_dir)

    def shuffled(examples: Examples) -> Examples:
        return examples.take(rng.permutation(len(examples.labels)))

    pool = shuffled(dataset.train)
    scored, start = (pool, train) if evaluate_on == "validation" else (shuffled(dataset.test), 0)
    return [
        Task(_take(pool, task, 0, train), _take(scored, task, start, start + held_out))
        for task in range(tasks)
    ]


def _take(examples: Examples, task: int, start: int, stop: int) -> Examples:
    """Returns images `start` to `stop` of each of the task's classes."""
    first, rows = task * CLASSES_PER_TASK, []
    for label in range(first, first + CLASSES_PER_TASK):
        (members,) = np.nonzero(examples.labels == label)
        if len(members) < stop:
            raise ValueError(f"Class {label} has {len(members)} images, but {stop} are needed.")
        rows.append(members[start:stop])
    chosen = np.sort(np.concatenate(rows))
    return Examples(examples.images[chosen], examples.labels[chosen].astype(np.int32) - first)
