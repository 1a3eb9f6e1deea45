"""Results as tables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from jaxcl.benchmarks.scores import SCORES, Score
from jaxcl.reporting.cells import Cell, Table, mean_of

Results = Mapping[str, Any]
# {the name of a row: its runs, which differ only in their seed}
Rows = Mapping[str, Sequence[Results]]
Column = Callable[[Sequence[Results]], Cell]


def _megabytes(part: str) -> Column:
    return lambda runs: mean_of((run["bytes"][part] / 1e6 for run in runs), spread=False)


def is_as_published(run: Results) -> bool:
    """Whether a run has the papers' protocol and data, so that their figures compare with it."""
    is_test = run["config"]["protocol"]["evaluate_on"] == "test"
    return run["scale"] == "full" and is_test and not run["unofficial_size"]


def published_score(run: Results) -> Score | None:
    """The published figure for a run's method, if the run compares with it."""
    return SCORES.get(run["benchmark"], {}).get(run["method"]) if is_as_published(run) else None


COLUMNS: Mapping[str, Column] = {
    "Seeds": lambda runs: str(len(runs)),
    "ACC": lambda runs: mean_of(run["acc"] for run in runs),
    "BWT": lambda runs: mean_of(run["bwt"] for run in runs),
    "Published": lambda runs: (score := published_score(runs[0])) and str(score),
    "Forgetting": lambda runs: mean_of(run["forgetting"] for run in runs),
    "Task id": lambda runs: "yes" if runs[0]["needs_task_id"] else "no",
    "Model MB": _megabytes("model"),
    "Predict MB": _megabytes("predict"),
    "Learn MB": _megabytes("learn"),
    "Seconds": lambda runs: mean_of((r["seconds"]["total"] for r in runs), digits=0, spread=False),
}


def results_table(
    rows: Rows, columns: Sequence[str] = tuple(COLUMNS), *, title: str = "Method"
) -> Table:
    """A line for each row, with those of the named `COLUMNS` that have anything to show."""
    lines = [[name, *(COLUMNS[column](runs) for column in columns)] for name, runs in rows.items()]
    return Table([title, *columns], lines).without_empty_columns()


def accuracy_matrix(results: Results) -> str:
    """The accuracy on every task after each, as a lower triangle."""
    accuracy, split = results["accuracy"], results["config"]["protocol"]["evaluate_on"]
    label = "" if results["scale"] == "full" else f" ({results['scale']} scale)"
    title = f"{results['method']} on {results['benchmark']}{label}"
    rows = [[f"after task {len(row)}", *row] for row in accuracy]
    header = ["", *map(str, range(1, len(accuracy[-1]) + 1))]
    matrix = tabulate(rows, header, tablefmt="plain", floatfmt=".2f")
    return f"{title}: {split} accuracy (%) on each task\n{matrix}"
