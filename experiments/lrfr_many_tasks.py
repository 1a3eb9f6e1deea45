"""Tests LRFR's claim about a null space that runs out, on all 20 tasks of `cifar100_20`.

Run it with `--scale=small`. It reduces that protocol further, so that a run takes minutes.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from experiments import lrfr_accuracy
from experiments.command import Experiment, Shown, run
from experiments.comparison import with_column
from experiments.rows import Row
from jaxcl.reporting.cells import Mean, Table, mean_of
from jaxcl.reporting.figures import rank_figure
from jaxcl.reporting.tables import Results, Rows, results_table

# Batches of 25 divide a task's images, with or without a fifth of them held out.
PROTOCOL = {"tasks": 20, "width": 8, "epochs": 3, "milestones": (2,), "batch_size": 25}
# No layer is wider than this, so it limits nothing. It lets all tasks share their compiled steps.
_MAX_RANK = 576
# The slides' constraint C ΔW = 0, in place of the threshold relative to λ_min.
EXACT: Mapping[str, Any] = {"factor": None, "energy": 1.0}
# The best for the ranking by norm scales in `lrfr_sparsity`.
_SPARSITY = 1e-3
_SHOWN_TASKS = (1, 2, 5, 10, 20)


def reduced(name: str, protocol: Mapping[str, Any] = PROTOCOL, **settings: Any) -> Row:
    """Returns a row of `lrfr_accuracy` under the reduced protocol, with some settings changed."""
    row = lrfr_accuracy.ROWS[name]
    return row._replace(
        settings={**row.settings, "max_rank": _MAX_RANK, **settings},
        protocol={**row.protocol, **protocol},
    )


ROWS = {
    **{name: reduced(name) for name in ("adam_nscl", "adns", "control")},
    "lrfr": reduced("lrfr", sparsity=_SPARSITY),
    "control-unnormalized": reduced("control", normalize=False),
    "control-exact": reduced("control", **EXACT),
    "lrfr-exact": reduced("lrfr", sparsity=_SPARSITY, **EXACT),
}


def _when_learnt(runs: Sequence[Results], first: int, last: int) -> Mean | None:
    scores = ([row[-1] for row in run["accuracy"][first - 1 : last]] for run in runs)
    return mean_of(map(statistics.mean, scores), digits=1)


def scores_table(results: Rows, *spans: tuple[int, int]) -> Table:
    """Returns ACC, BWT and the mean accuracy of each span of tasks just after they are learnt."""
    table = results_table(results, ("Seeds", "ACC", "BWT"))
    for first, last in spans:
        cells = {name: _when_learnt(runs, first, last) for name, runs in results.items()}
        table = with_column(table, f"{first} to {last}" if first < last else f"Task {first}", cells)
    return table


def share_of_inputs(runs: Sequence[Results], name: str, task: int) -> Mean | None:
    """Returns a dimension after a task, as a percentage of all layers' inputs."""
    shares = (
        100 * sum(sizes[task - 1] for sizes in found[name].values()) / sum(found["widths"].values())
        for found in (run["diagnostics"] for run in runs)
    )
    return mean_of(shares, digits=0, spread=False)


def _shares(results: Rows) -> Table:
    lines = [
        [title, name, *(share_of_inputs(runs, key, task) for task in _SHOWN_TASKS)]
        for key, title in (("covariance_ranks", "Covariance rank"), ("null_sizes", "Null space"))
        for name, runs in results.items()
    ]
    header = [f"After task {_SHOWN_TASKS[0]}", *map(str, _SHOWN_TASKS[1:])]
    return Table(["Percent of all inputs", "Method", *header], lines)


def show(results: Rows) -> Shown:
    """Returns the scores with those of early and late tasks when learnt, and the ranks."""
    return {
        "lrfr_many_tasks": scores_table(results, (1, 1), (2, 10), (11, 20)),
        "lrfr_many_ranks": _shares(results),
        "lrfr_many_figure": rank_figure(results),
    }


EXPERIMENT = Experiment(("cifar100_20",), lambda benchmark: ROWS, show, seeds=(0, 1))

if __name__ == "__main__":
    run(EXPERIMENT)
