"""Results as text."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxcl._tables import markdown_table

Results = Mapping[str, Any]


def format_mean(values: Sequence[float | None]) -> str:
    """The mean, with the sample standard deviation if there are several values."""
    known = [value for value in values if value is not None]
    if not known:
        return "-"
    spread = f" ± {statistics.stdev(known):.2f}" if len(known) > 1 else ""
    return f"{statistics.fmean(known):z.2f}{spread}"


def format_megabytes(count: float) -> str:
    """Bytes as millions."""
    return f"{count / 1e6:.2f}"


def accuracy_matrix(results: Results) -> str:
    """The accuracy on every task after each, as a lower triangle."""
    accuracy, split = results["accuracy"], results["config"]["protocol"]["evaluate_on"]
    scale = results.get("scale", "full")
    label = "" if scale == "full" else f" ({scale} scale)"
    lines = [
        f"{results['method']} on {results['benchmark']}{label}: {split} accuracy (%) on each task",
        " " * 14 + "".join(f"{task:7d}" for task in range(1, len(accuracy) + 1)),
    ]
    for task, row in enumerate(accuracy, start=1):
        lines.append(f"after task {task:<3d}" + "".join(f"{value:7.2f}" for value in row))
    return "\n".join(lines)


def summary_table(runs: Iterable[Results]) -> str:
    """One line per run, with memory beside accuracy."""
    header = ["Method", "ACC", "BWT", "Forgetting", "Model MB", "Predict MB", "Learn MB", "Seconds"]
    rows = [
        [
            run["method"],
            *(format_mean([run[metric]]) for metric in ("acc", "bwt", "forgetting")),
            *(format_megabytes(run["bytes"][part]) for part in ("model", "predict", "learn")),
            f"{run['seconds']['total']:.0f}",
        ]
        for run in runs
    ]
    return markdown_table(header, rows)
