"""Results as pictures."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxcl.reporting.tables import Results


def save_accuracy_figure(runs: Sequence[Results], path: Path) -> None:
    """Draws, for runs on one benchmark, how the first task and the mean fare as tasks are added."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    first, mean = figure.subplots(1, 2, sharey=True)
    for run in runs:
        learnt = range(1, len(run["accuracy"]) + 1)
        first.plot(learnt, [row[0] for row in run["accuracy"]], "o-", label=run["method"])
        mean.plot(learnt, [fmean(row) for row in run["accuracy"]], "o-", label=run["method"])
    for axes, title in ((first, "The first task"), (mean, "Mean over the tasks so far")):
        axes.set(title=title, xlabel="Tasks learnt")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    split = runs[0]["config"]["protocol"]["evaluate_on"]
    first.set_ylabel(f"{split.capitalize()} accuracy on {runs[0]['benchmark']} (%)")
    first.legend(frameon=False)
    figure.savefig(path, dpi=150)
