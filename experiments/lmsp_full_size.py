"""CIFAR-100 Split as published but for its epochs: the whole AlexNet, all data and ten tasks."""

from experiments.command import Experiment, Shown, run
from experiments.comparison import with_column
from experiments.rows import Row
from jaxcl.benchmarks.published_scores import SCORES
from jaxcl.reporting.tables import Rows, results_table

BENCHMARK = "cifar100_split"
# The published 200 would take many hours a run on a CPU.
ROWS = {name: Row(name, protocol={"epochs": 20}) for name in ("gpm", "lmsp")}


def show(results: Rows) -> Shown:
    """Returns the scores, beside those that were published for the longer training."""
    table = results_table(results, ("Seeds", "ACC", "BWT", "Predict MB", "Learn MB"))
    published = {name: str(SCORES[BENCHMARK][name]) for name in results}
    return {"lmsp_full_size": with_column(table, "Published, 200 epochs", published)}


EXPERIMENT = Experiment((BENCHMARK,), lambda benchmark: ROWS, show, seeds=(0,))

if __name__ == "__main__":
    run(EXPERIMENT)
