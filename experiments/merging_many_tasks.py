"""Tests merging for Adam-NSCL, where it wins on validation data, on all of `cifar100_20`.

Run it with `--scale=small`.
"""

from experiments import lrfr_many_tasks, merging
from experiments.command import Experiment, Shown, run
from jaxcl.reporting.tables import Rows, results_table

ROWS = merging.pair("adam_nscl", lrfr_many_tasks.PROTOCOL)


def show(results: Rows) -> Shown:
    """Returns the table of scores."""
    return {"merging_many_tasks": results_table(results, ("Seeds", "ACC", "BWT"))}


EXPERIMENT = Experiment(("cifar100_20",), lambda benchmark: ROWS, show, seeds=(0, 1))

if __name__ == "__main__":
    run(EXPERIMENT)
