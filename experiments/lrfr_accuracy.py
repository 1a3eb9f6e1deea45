"""LRFR's table of accuracy and its plot of ranks, with a control that lacks only the pruning."""

from experiments.command import Experiment, Shown, run
from experiments.comparison import MAIN_COLUMNS
from experiments.rows import Row
from jaxcl.benchmarks.published_scores import LRFR_BENCHMARKS
from jaxcl.reporting.figures import memory_figure, rank_figure
from jaxcl.reporting.tables import Rows, results_table

_METHODS = ("finetune", "ewc", "mas", "gem", "agem", "mega", "owm", "gpm")
ROWS = {
    **{name: Row(name) for name in _METHODS},
    **{name: Row(name, "paper") for name in ("adam_nscl", "adns")},
    # LRFR's network, norm layers and epochs, without its pruning.
    "control": Row(
        "adam_nscl", "paper", {"norm_layers": "per_task", "stages": 2}, {"shortcut": "plain"}
    ),
    "lrfr": Row("lrfr"),
    "lrfr-columns": Row("lrfr", "paper"),
}


def show(results: Rows) -> Shown:
    """Returns the table and two figures."""
    return {
        "lrfr_accuracy": results_table(results, MAIN_COLUMNS),
        "lrfr_memory": memory_figure(results),
        "lrfr_ranks": rank_figure(results),
    }


EXPERIMENT = Experiment(LRFR_BENCHMARKS, lambda benchmark: ROWS, show)

if __name__ == "__main__":
    run(EXPERIMENT)
