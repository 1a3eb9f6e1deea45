"""LRFR with different shares of its units kept. The slides report only a half."""

from experiments.command import Experiment, Shown, run
from experiments.comparison import ablation
from experiments.rows import Row
from jaxcl.benchmarks.published_scores import LRFR_BENCHMARKS
from jaxcl.reporting.cells import mean_of
from jaxcl.reporting.tables import Results, Rows

ROWS = {f"keep={keep}": Row("lrfr", settings={"keep": keep}) for keep in (0.25, 0.5, 0.75, 1.0)}


def _null_share(run: Results) -> float:
    """Returns the null space's share (%) of a layer's width after the last task, as a mean."""
    sizes, widths = run["diagnostics"]["null_sizes"], run["diagnostics"]["widths"]
    return 100 * sum(sizes[path][-1] / widths[path] for path in widths) / len(widths)


def show(results: Rows) -> Shown:
    """Returns the ablation, with the size of the null space, which pruning is meant to preserve."""
    room = {name: mean_of(map(_null_share, runs), digits=0) for name, runs in results.items()}
    return ablation("lrfr_pruning", results, {"Null space left (%)": room})


EXPERIMENT = Experiment((*LRFR_BENCHMARKS, "pmnist", "demo"), lambda benchmark: ROWS, show)

if __name__ == "__main__":
    run(EXPERIMENT)
