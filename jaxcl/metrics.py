"""Continual-learning metrics, computed from an accuracy matrix A.

Row i of the matrix lists the accuracy on tasks 0..i after learning task i. Entries to the right of
the diagonal may be present and are ignored. A single row holds all tasks, learnt at once.
Results have the unit of the matrix, such as percent.
"""

from collections.abc import Sequence
from statistics import fmean

from jaxcl.errors import InputError

__all__ = ["average_accuracy", "backward_transfer", "forgetting", "forward_transfer"]

AccuracyMatrix = Sequence[Sequence[float]]


def _lower_triangle(accuracy: AccuracyMatrix) -> list[list[float]]:
    if len(accuracy) == 0:
        raise InputError("The accuracy matrix has no rows.")
    for index, row in enumerate(accuracy):
        if len(row) <= index:
            raise InputError(f"Row {index} of the accuracy matrix needs {index + 1} entries.")
    return [[float(value) for value in row[: index + 1]] for index, row in enumerate(accuracy)]


def average_accuracy(accuracy: AccuracyMatrix) -> float:
    """Returns the final average accuracy (ACC): the mean over j of A[T, j], for the last task T."""
    rows = _lower_triangle(accuracy)
    return fmean(rows[-1] if len(rows) > 1 else accuracy[0])


def backward_transfer(accuracy: AccuracyMatrix) -> float | None:
    """Returns backward transfer (BWT): the mean over j < T of A[T, j] − A[j, j]; None if T = 0."""
    *earlier, last = _lower_triangle(accuracy)
    return fmean(last[j] - row[j] for j, row in enumerate(earlier)) if earlier else None


def forgetting(accuracy: AccuracyMatrix) -> float | None:
    """Returns the mean drop of the earlier tasks from their best accuracy, or None for one task.

    This is the mean over j < T of max_{j ≤ i < T} A[i, j] − A[T, j]. It equals −BWT only if every
    task was at its best just after it was learnt.
    """
    *earlier, last = _lower_triangle(accuracy)
    peaks = [max(row[j] for row in earlier[j:]) for j in range(len(earlier))]
    return fmean(peak - last[j] for j, peak in enumerate(peaks)) if peaks else None


def forward_transfer(accuracy: AccuracyMatrix, *, baseline: AccuracyMatrix) -> float:
    """Returns forward transfer (FWT): the mean over tasks j of A[j, j] − baseline[j, j].

    The CUBER and LMSP papers take GPM on the same tasks as the baseline.
    """
    rows, baseline_rows = _lower_triangle(accuracy), _lower_triangle(baseline)
    if len(rows) != len(baseline_rows):
        raise InputError(f"The run has {len(rows)} tasks but its baseline {len(baseline_rows)}.")
    return fmean(row[-1] - other[-1] for row, other in zip(rows, baseline_rows, strict=True))
