"""Counts what TRGP, CUBER and LMSP store, and how often each regime was chosen."""

from statistics import fmean

import numpy as np

from jaxcl.methods.base import MethodState, Report
from jaxcl.methods.projection.records import Choice, Columns, LearntTask, Memory

_FLOAT32_BYTES = 4


def _scaling_numbers(task: LearntTask) -> int:
    return sum(
        int(np.sum(choice.scaled.ranks ** (task.scalings[path].ndim - 1)))
        for path, choice in task.choices.items()
        if choice.scaled is not None
    )


def _candidate_bytes(task: LearntTask) -> int:
    total = 0
    for group in task.candidates.values():
        total += group.spaces.nbytes
        if (gradients := group.gradients) is not None:
            total += int(group.spaces.ranks.sum()) * gradients.shape[-1] * gradients.itemsize
    return total


def _shared_column_numbers(choices: list[Choice], width: int) -> int:
    """Counts the numbers in the protected columns that prediction refers to by index."""
    used = {
        index
        for choice in choices
        if isinstance(choice.scaled, Columns)
        for index in np.ravel(choice.scaled.array).tolist()
    }
    return width * len(used - {Columns.padding})


def report_memory(state: MethodState) -> Report:
    """Reports the stored bytes, and each layer's rank, regime counts and LMSP diagnostics."""
    memory: Memory = state.memory
    if (subspaces := memory.subspaces) is None:
        return Report(0, 0, {})
    choices = {
        path: [task.choices[path] for task in memory.tasks if path in task.choices]
        for path in subspaces.layout.layers
    }
    scaling_numbers = [_scaling_numbers(task) for task in memory.tasks]
    scaled = sum(c.scaled.nbytes for layer in choices.values() for c in layer if c.scaled)
    shared = sum(_shared_column_numbers(choices[p], subspaces.layers[p].width) for p in choices)
    candidates = sum(_candidate_bytes(task) for task in memory.tasks)

    measured: dict[str, dict[str, list[float]]] = {}
    for path in choices:
        for group in memory.candidates(path):
            for name, value in group.diagnostics.items():
                measured.setdefault(name, {}).setdefault(path, []).append(float(value))
        if ratios := [float(c.orthogonality) for c in choices[path] if c.orthogonality is not None]:
            measured.setdefault("relative_orthogonality", {})[path] = ratios
    diagnostics = {
        "ranks": subspaces.ranks,
        "widths": subspaces.widths,
        "scaling_numbers": scaling_numbers,
        "regimes": {
            path: [sum(int(np.sum(c.regimes == regime)) for c in layer) for regime in (1, 2, 3)]
            for path, layer in choices.items()
        },
        "degenerated": {
            path: sum(int(np.sum((c.regimes == 3) & ~c.released)) for c in layer)
            for path, layer in choices.items()
        },
        **{
            name: {path: fmean(layers[path]) for path in layers}
            for name, layers in measured.items()
        },
    }
    return Report(
        predict_bytes=scaled + _FLOAT32_BYTES * (sum(scaling_numbers) + shared),
        learn_bytes=subspaces.nbytes + candidates - _FLOAT32_BYTES * shared,
        diagnostics=diagnostics,
    )
