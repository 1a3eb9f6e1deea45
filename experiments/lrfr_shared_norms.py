"""LRFR against its control where the null space is all that a later task has, beside its head.

The norm layers are shared and frozen, and every used direction is protected. LRFR cannot share
running statistics, so the network is AlexNet, which has none.
"""

from experiments.command import Experiment, Shown, run
from experiments.comparison import with_column
from experiments.lrfr_many_tasks import EXACT, scores_table, share_of_inputs
from experiments.rows import Row
from jaxcl.reporting.tables import Rows

_SHARED = {**EXACT, "norm_layers": "frozen"}
ROWS = {
    "control": Row("adam_nscl", settings={**_SHARED, "stages": 2}),
    "lrfr": Row("lrfr", settings=_SHARED),
}


def show(results: Rows) -> Shown:
    """Returns the scores, those of tasks when learnt, and what is left of the null space."""
    table = scores_table(results, (1, 1), (2, 10))
    for task in (1, 10):
        cells = {name: share_of_inputs(runs, "null_sizes", task) for name, runs in results.items()}
        table = with_column(table, f"Null space after {task} (%)", cells)
    return {"lrfr_shared_norms": table}


EXPERIMENT = Experiment(("cifar100_quick",), lambda benchmark: ROWS, show, seeds=(0,))

if __name__ == "__main__":
    run(EXPERIMENT)
