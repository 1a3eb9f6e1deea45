"""Tunes μ, the weight of LRFR's penalty, on validation data. Run it with `--scale=small`.

The slides add μ = 0.1 times the penalty to a loss that is summed over a task's examples. jaxcl's
loss is a batch's mean, so the same objective has μ = 0.1 / n, which `--preset=paper` uses.
"""

from experiments.command import Experiment, Shown, run
from experiments.comparison import with_column
from experiments.lrfr_many_tasks import PROTOCOL, reduced
from jaxcl.reporting.cells import mean_of
from jaxcl.reporting.tables import Rows, results_table

_PROTOCOL = {**PROTOCOL, "tasks": 4, "validation_share": 0.2, "evaluate_on": "validation"}
# 0.1 for a mean, for a sum over a batch of 25, and for a sum over the task's 2,000 examples.
_COLUMNS = (0.1, 0.1 / 25, 0.1 / 2000)
_NORM_SCALES = (1e-2, 1e-3, 1e-4)
ROWS = {
    **{
        f"columns mu={mu:g}": reduced("lrfr-columns", _PROTOCOL, sparsity=mu, summed_loss=False)
        for mu in _COLUMNS
    },
    **{f"norm_scales mu={mu:g}": reduced("lrfr", _PROTOCOL, sparsity=mu) for mu in _NORM_SCALES},
    "control": reduced("control", _PROTOCOL),
    "norm_scales mu=0.001 unnormalized": reduced("lrfr", _PROTOCOL, sparsity=1e-3, normalize=False),
    "control unnormalized": reduced("control", _PROTOCOL, normalize=False),
}


def show(results: Rows) -> Shown:
    """Returns the validation scores of each setting, and how alike its tasks' masks are."""
    table = results_table(results, ("ACC", "BWT"), title="Setting")
    first = {
        name: mean_of((run["accuracy"][0][0] for run in runs), digits=1)
        for name, runs in results.items()
    }
    overlap = {
        name: mean_of([100 * sum(shares) / len(shares)], digits=0)
        for name, runs in results.items()
        if (
            shares := [
                share for run in runs for share in run["diagnostics"].get("mask_overlap", ())
            ]
        )
    }
    table = with_column(with_column(table, "Task 1", first), "Mask overlap (%)", overlap)
    return {"lrfr_sparsity": table}


EXPERIMENT = Experiment(("cifar100_20",), lambda benchmark: ROWS, show, seeds=(100,))

if __name__ == "__main__":
    run(EXPERIMENT)
