"""LRFR's figure: the accuracy on the first three tasks as more are learnt, beside Adam-NSCL."""

from experiments import lrfr_accuracy
from experiments.command import Experiment, Shown, run
from jaxcl.benchmarks.published_scores import LRFR_BENCHMARKS
from jaxcl.reporting.cells import Table, mean_of
from jaxcl.reporting.figures import accuracy_figure
from jaxcl.reporting.tables import Rows

ROWS = {name: lrfr_accuracy.ROWS[name] for name in ("adam_nscl", "control", "lrfr")}
_TASKS = 3


def show(results: Rows) -> Shown:
    """Returns the accuracy curves, and a table of their first and last values."""
    ends = [(task, after) for task in range(_TASKS) for after in (task, -1)]
    header = [
        f"Task {task + 1} {'at the end' if after < 0 else 'when learnt'}" for task, after in ends
    ]
    lines = [
        [
            name,
            *(
                mean_of((run["accuracy"][after][task] for run in runs), digits=1)
                for task, after in ends
            ),
        ]
        for name, runs in results.items()
    ]
    return {
        "lrfr_curve_ends": Table(["Method", *header], lines),
        "lrfr_curves": accuracy_figure(results, tasks=_TASKS, mean=False),
    }


EXPERIMENT = Experiment(LRFR_BENCHMARKS, lambda benchmark: ROWS, show)

if __name__ == "__main__":
    run(EXPERIMENT)
