"""Results as pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib import colormaps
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


def save_rank_figure(runs: Mapping[str, Results], path: Path) -> None:
    """Plots each layer's covariance rank and null space after each task, where a run has them."""
    shown = {
        name: run["diagnostics"] for name, run in runs.items() if "null_sizes" in run["diagnostics"]
    }
    if not shown:
        raise ValueError("The figure of ranks needs a run of adam_nscl or lrfr.")
    figure = Figure(figsize=(1 + 4.5 * len(shown), 7), layout="constrained")
    grid = figure.subplots(2, len(shown), sharex="col", sharey=True, squeeze=False)
    measures = {"covariance_ranks": "Covariance rank", "null_sizes": "Null space"}
    for column, (name, diagnostics) in zip(grid.T, shown.items(), strict=True):
        widths = diagnostics["widths"]
        labels = [path.removeprefix("params/").removesuffix("/kernel") for path in widths]
        for axes, (measure, title) in zip(column, measures.items(), strict=True):
            shares = np.array([np.divide(diagnostics[measure][p], widths[p]) for p in widths]).T
            colours = colormaps["viridis"](np.linspace(0, 0.9, len(shares)))
            for task, (share, colour) in enumerate(zip(shares, colours, strict=True), start=1):
                axes.plot(labels, 100 * share, marker=".", color=colour, label=f"after task {task}")
            axes.set(title=f"{name}: {title.lower()}", ylim=(0, 102))
            axes.tick_params(axis="x", labelrotation=90, labelsize="small")
            axes.grid(alpha=0.3)
    figure.supylabel("Share of the layer's input dimensions (%)")
    grid[1, 0].legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)
