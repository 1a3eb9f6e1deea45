"""CIFAR-100 (Krizhevsky, 2009) from its binary version, split into tasks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

CLASSES_PER_TASK = 20

_RECORD = np.dtype([("coarse", np.uint8), ("fine", np.uint8), ("image", np.uint8, (3, 32, 32))])


class Examples(NamedTuple):
    """Images (n, 32, 32, 3), uint8, and their labels (n,)."""

    images: np.ndarray
    labels: np.ndarray


class Task(NamedTuple):
    """What a task is trained on, and what it is scored on. Its labels start at zero."""

    train: Examples
    held_out: Examples


def read_split(data_dir: Path, split: str) -> Examples:
    """Reads "train" or "test" from the folder cifar-100-binary, with the fine labels.

    Raises:
        ValueError: If the file is not made of whole records.
    """
    path = data_dir / f"{split}.bin"
    content = path.read_bytes()
    if not content or len(content) % _RECORD.itemsize:
        raise ValueError(f"{path} is not a CIFAR-100 binary file, or is cut short.")
    records = np.frombuffer(content, _RECORD)
    return Examples(records["image"].transpose(0, 2, 3, 1), records["fine"].astype(np.int32))


def load_tasks(
    data_dir: Path, *, tasks: int, train: int, held_out: int, evaluate_on: str, seed: int
) -> list[Task]:
    """Splits the classes into tasks, in the order of their labels.

    Args:
        data_dir: The folder cifar-100-binary.
        tasks: The number of tasks.
        train: The number of training images of each class.
        held_out: The number of images of each class to score on.
        evaluate_on: "test", or "validation" for images of the training set that are not trained on.
        seed: Draws the images.

    Raises:
        ValueError: If a class has too few images.
    """
    rng = np.random.default_rng(seed)

    def shuffled(split: str) -> Examples:
        examples = read_split(data_dir, split)
        order = rng.permutation(len(examples.labels))
        return Examples(examples.images[order], examples.labels[order])

    pool = shuffled("train")
    scored, start = (pool, train) if evaluate_on == "validation" else (shuffled("test"), 0)
    return [
        Task(_take(pool, task, 0, train), _take(scored, task, start, start + held_out))
        for task in range(tasks)
    ]


def _take(examples: Examples, task: int, start: int, stop: int) -> Examples:
    """Images `start` to `stop` of each of the task's classes."""
    first, rows = task * CLASSES_PER_TASK, []
    for label in range(first, first + CLASSES_PER_TASK):
        (members,) = np.nonzero(examples.labels == label)
        if len(members) < stop:
            raise ValueError(f"Class {label} has {len(members)} images, but {stop} are needed.")
        rows.append(members[start:stop])
    chosen = np.sort(np.concatenate(rows))
    return Examples(examples.images[chosen], examples.labels[chosen] - first)
