"""The LMSP paper's Table 4: training time relative to GPM's. Run it on an idle machine."""

from collections.abc import Mapping

from experiments import lmsp_accuracy
from experiments.command import Experiment, Shown, run
from experiments.comparison import column_figure, with_column
from experiments.published import RELATIVE_TIME
from experiments.rows import Row
from jaxcl.benchmarks.published_scores import LMSP_BENCHMARKS
from jaxcl.reporting.cells import Mean, Table, mean_of
from jaxcl.reporting.tables import Results, Rows

_METHODS = ("gpm", "owm", "ewc", "hat", "agem", "er", "trgp", "cuber", "lmsp", "kl_budget")


def rows(benchmark: str) -> Mapping[str, Row]:
    """Returns the paper's timed methods, and jaxcl's own. Its LMSP at rank 5 has one anchor."""
    served = lmsp_accuracy.rows(benchmark)
    small = Row("lmsp", settings={"rank": 5, "anchors": 1})
    return {**{name: served[name] for name in _METHODS if name in served}, "lmsp_rank_5": small}


def _seconds(run: Results) -> float:
    return run["seconds"]["train"] + run["seconds"]["boundary"]


def show(results: Rows) -> Shown:
    """Compares the time of steps and task boundaries, without compiling, evaluating or reading."""
    if "gpm" not in results:
        raise ValueError("Relative times need the row gpm.")
    unit = sum(map(_seconds, results["gpm"])) / len(results["gpm"])
    lines = [
        [
            name,
            mean_of((1e3 * run["seconds"]["train"] / run["steps"] for run in runs), digits=3),
            mean_of((run["seconds"]["boundary"] for run in runs), digits=1),
            mean_of(_seconds(run) / unit for run in runs),
        ]
        for name, runs in results.items()
    ]
    table = Table(["Method", "Step ms", "Boundaries s", "Time over GPM's"], lines)
    published = RELATIVE_TIME.get(results["gpm"][0]["benchmark"], {})
    cells = {name: Mean(ratio) for name, ratio in published.items()}
    return {
        "lmsp_time": with_column(table, "The paper's, at full scale", cells),
        "lmsp_time_figure": column_figure(table, "Time over GPM's"),
    }


# It has its own seed, so that it never reads a run that shared the machine with others.
EXPERIMENT = Experiment((*LMSP_BENCHMARKS, "demo"), rows, show, seeds=(10,))

if __name__ == "__main__":
    run(EXPERIMENT)
