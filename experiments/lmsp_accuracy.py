"""The LMSP paper's Table 1: ACC and BWT of every method, with what each stores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from experiments.command import Experiment, Shown, run
from experiments.comparison import MAIN_COLUMNS
from experiments.rows import Row
from jaxcl.benchmarks.published_scores import LMSP_BENCHMARKS
from jaxcl.reporting.cells import Table
from jaxcl.reporting.figures import accuracy_figure, memory_figure
from jaxcl.reporting.tables import Results, Rows, results_table

_METHODS = ("finetune", "multitask", "separate", "owm", "ewc", "hat", "agem", "er", "gpm", "sgp")
# These store less for each task than a new network would: the first to predict, the second in all.
_SMALLER = {
    "lmsp-compact": {
        "scaling_rank": (56, 100, 100),
        "scaling_rate": (20.0, 2.0, 0.3),
        "correlation_threshold": 1.0,
    },
    "lmsp-tiny": {
        "anchors": 1,
        "rank": 32,
        "bandwidth": 2.0,
        "scaling_rank": (8, 64, 64),
        "scaling_rate": (4.0, 1.0, 0.3),
        "correlation_threshold": 1.0,
    },
}


def rows(benchmark: str) -> Mapping[str, Row]:
    """Returns every method that can run on the benchmark. HAT does not support the ResNets."""
    chosen = {name: Row(name) for name in (*_METHODS, "trgp", "cuber", "lmsp", "kl_budget")}
    chosen |= {f"lmsp-{preset}": Row("lmsp", preset) for preset in ("large", "paper")}
    if benchmark in ("demo", "pmnist"):
        chosen |= {name: Row("lmsp", "large", settings) for name, settings in _SMALLER.items()}
        published = ("finetune", "multitask", "owm", "agem", "er", "trgp")
        chosen |= {f"{name}-paper": Row(name, "paper") for name in published}
    elif benchmark == "cifar100_quick":
        chosen["gpm-paper"] = Row("gpm", "paper")
    elif benchmark != "cifar100_split":
        del chosen["hat"]
    return chosen


def _spaces(results: Rows) -> Table:
    def means(runs: Sequence[Results], key: str, read: Callable[[Any], Any]) -> str | None:
        if key not in runs[0]["diagnostics"]:
            return None
        values = np.mean([read(run["diagnostics"][key]) for run in runs], axis=0)
        return " / ".join(f"{value:,.0f}" for value in np.ravel(values))

    lines = [
        [
            name,
            means(runs, "ranks", lambda ranks: [*ranks.values()]),
            means(runs, "scaling_numbers", lambda numbers: np.mean(numbers[1:])),
            means(runs, "regimes", lambda layers: np.sum([*layers.values()], axis=0)),
        ]
        for name, runs in results.items()
        if "ranks" in runs[0]["diagnostics"]
    ]
    return Table(["Method", "Final ranks", "Numbers in Q per task", "Regime 1 / 2 / 3"], lines)


def show(results: Rows) -> Shown:
    """Returns tables of accuracy and of the protected subspaces' sizes, and two figures."""
    return {
        "lmsp_accuracy": results_table(results, MAIN_COLUMNS),
        "lmsp_spaces": _spaces(results),
        "lmsp_memory": memory_figure(results),
        "lmsp_tasks": accuracy_figure(results),
    }


EXPERIMENT = Experiment((*LMSP_BENCHMARKS, "cifar100_quick", "demo"), rows, show)

if __name__ == "__main__":
    run(EXPERIMENT)
