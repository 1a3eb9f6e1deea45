"""Divides a task's examples between validation and training, without losing a class."""

import numpy as np

from jaxcl.errors import DataWarning, InputError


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
        if len(kept) <= held_out:
            raise InputError(message)
        DataWarning.emit(message)
    elif len(np.unique(labels[kept[held_out:]])) < len(classes):
        kept = np.append(np.delete(order, firsts)[: len(kept) - len(firsts)], order[firsts])
    return kept[:held_out], kept[held_out:]


def validation_size(validation_share: float, count: int) -> int:
    """Returns how many of `count` examples to hold out. A positive share gives at least one."""
    return max(int(validation_share * count), 1) if validation_share else 0
