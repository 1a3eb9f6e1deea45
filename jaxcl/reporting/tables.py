"""Builds the table that compares runs, and the accuracy matrix of one run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from jaxcl.benchmarks.published_scores import SCORES, Score
from jaxcl.reporting.cells import Cell, Table, mean_of

Results = Mapping[str, Any]
# {the name of a row: its runs, which differ only in their seed}
Rows = Mapping[str, Sequence[Results]]
Column = Callable[[Sequence[Results]], Cell]


def _megabytes(part: str) -> Column:
    return lambda runs: mean_of((run["bytes"][part] / 1e6 for run in runs), spread=False)


def metric_of(runs: Sequence[Results]) -> str:
    """Returns the name of what some runs of one section measured."""
    return runs[0].get("metric", "accuracy")


def _score(key: str) -> Column:
    def column(runs: Sequence[Results]) -> Cell:
        # A mean over only those seeds that have the score would not match the row's others.
        if any(run.get(key) is None for run in runs):
            return None
        mean = mean_of(run[key] for run in runs)
        if mean is None or metric_of(runs) == "accuracy":
            return mean
        return mean._replace(digits=4, shows_small=True)

    return column


def is_as_published(run: Results) -> bool:
    """Returns whether a run has the papers' protocol and data, and so is comparable to theirs."""
    is_test = run["config"]["protocol"]["evaluate_on"] == "test"
    has_protocol = run["benchmark"] in SCORES and run["scale"] == "full" and "network" not in run
    return has_protocol and is_test and not run["unofficial_size"]


def published_score(run: Results) -> Score | None:
    """Returns the published score of a run's method, if there is one and it is comparable."""
    return SCORES.get(run["benchmark"], {}).get(run["method"]) if is_as_published(run) else None


COLUMNS: Mapping[str, Column] = {
    "Seeds": lambda runs: str(len(runs)),
    "ACC": _score("acc"),
    "BWT": _score("bwt"),
    "Published": lambda runs: (score := published_score(runs[0])) and str(score),
    "Forgetting": _score("forgetting"),
    "Task id": lambda runs: "yes" if runs[0]["needs_task_id"] else "no",
    "ACC without id": _score("acc_without_task_id"),
    "Model MB": _megabytes("model"),
    "Predict MB": _megabytes("predict"),
    "Learn MB": _megabytes("learn"),
    "Seconds": lambda runs: mean_of((r["seconds"]["total"] for r in runs), digits=0, spread=False),
}


def results_table(
    rows: Rows, columns: Sequence[str] = tuple(COLUMNS), *, title: str = "Method"
) -> Table:
    """Returns a table of the named `COLUMNS` for each row, without the columns that are empty."""
    lines = [[name, *(COLUMNS[column](runs) for column in columns)] for name, runs in rows.items()]
    metric = next(map(metric_of, rows.values()), "accuracy")
    header = [metric if name == "ACC" and metric != "accuracy" else name for name in columns]
    return Table([title, *header], lines).without_empty_columns()


def accuracy_matrix(results: Results) -> str:
    """Formats the accuracy on each task after each task as a lower-triangular table."""
    accuracy, split = results["accuracy"], results["config"]["protocol"]["evaluate_on"]
    label = "" if results["scale"] == "full" else f" ({results['scale']} scale)"
    title = f"{results['method']} on {results['benchmark']}{label}"
    rows = [[f"after task {len(row)}", *row] for row in accuracy]
    header = ["", *map(str, range(1, len(accuracy[-1]) + 1))]
    matrix = tabulate(rows, header, tablefmt="plain", floatfmt=".2f")
    return f"{title}: {split} accuracy (%) on each task\n{matrix}"
