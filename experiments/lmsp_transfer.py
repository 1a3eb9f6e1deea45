"""The LMSP paper's Table 3: how much better than GPM each task is learnt."""

from experiments.command import Experiment, Shown, run
from experiments.comparison import column_figure, with_column
from experiments.published import FORWARD_TRANSFER
from experiments.rows import Row
from jaxcl import metrics
from jaxcl.benchmarks.published_scores import LMSP_BENCHMARKS
from jaxcl.reporting.cells import Mean, Table, mean_of
from jaxcl.reporting.tables import Rows, is_as_published

ROWS = {name: Row(name) for name in ("gpm", "finetune", "sgp", "trgp", "cuber", "lmsp")}


def show(results: Rows) -> Shown:
    """Returns the forward transfer of each run, relative to GPM's run with the same seed."""
    if "gpm" not in results:
        raise ValueError("Forward transfer needs the row gpm.")
    baselines, first = {run["seed"]: run["accuracy"] for run in results["gpm"]}, results["gpm"][0]
    gains = {
        name: [
            metrics.forward_transfer(run["accuracy"], baseline=baselines[run["seed"]])
            for run in runs
            if run["seed"] in baselines
        ]
        for name, runs in results.items()
        if name != "gpm"
    }
    table = Table(
        ["Method", "Seeds", "FWT"], [[n, str(len(g)), mean_of(g)] for n, g in gains.items()]
    )
    published = FORWARD_TRANSFER.get(first["benchmark"], {}) if is_as_published(first) else {}
    figure = column_figure(table, "FWT")
    table = with_column(table, "Published", {name: Mean(gain) for name, gain in published.items()})
    return {"lmsp_transfer": table, "lmsp_transfer_figure": figure}


EXPERIMENT = Experiment((*LMSP_BENCHMARKS, "demo"), lambda benchmark: ROWS, show)

if __name__ == "__main__":
    run(EXPERIMENT)
