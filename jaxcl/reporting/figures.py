"""Plots results with Matplotlib. Each figure shows rows of runs as means over their seeds."""

import io
import itertools
import math
import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from jaxcl.reporting.cells import printable
from jaxcl.reporting.tables import Results, Rows, metric_of

_MAX_COLUMNS = 6


def as_png(figure: Figure) -> bytes:
    """Returns a figure as the bytes of a PNG file."""
    figure.savefig(file := io.BytesIO(), format="png", dpi=120)
    return file.getvalue()


def _label(name: str, width: int = 40) -> str:
    """Wraps and escapes a name. Matplotlib reads "$" as mathematics, and hides a leading "_"."""
    text = textwrap.fill(printable(name), width, max_lines=3, placeholder="…").replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _score_label(rows: Rows, accuracy: str = "Accuracy (%)") -> str:
    metric = metric_of(next(iter(rows.values())))
    return accuracy if metric == "accuracy" else _label(metric)


def _layer(path: str) -> str:
    return _label(path.removeprefix("params/").removesuffix("/kernel"))


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": "os^Dv"[index // 10 % 5], "markersize": 5}


def style_axes(axes: Axes, *, counts: bool = False) -> None:
    """Applies the style that all plots share. With `counts`, the x axis has integer ticks."""
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if counts:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _panels(rows: Rows, columns: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11, max(3.6, 0.25 * len(rows))), layout="constrained")
    return figure, list(figure.subplots(1, columns, sharey=True, squeeze=False)[0])


def _add_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center", frameon=False, fontsize="small")
    return figure


def _mean_accuracy_matrix(runs: Sequence[Results]) -> np.ndarray:
    """Returns the mean accuracy matrix, indexed [after task, on task], with NaN where unknown."""
    tasks = len(runs[0]["accuracy"][-1])
    matrix = np.full((tasks, tasks), np.nan)
    for lines in zip(*(run["accuracy"] for run in runs), strict=True):
        matrix[len(lines[0]) - 1, : len(lines[0])] = np.mean(lines, axis=0)
    return matrix


def accuracy_figure(rows: Rows, *, tasks: int = 1, mean: bool = True) -> Figure:
    """Plots the accuracy on the first `tasks` tasks, and the mean accuracy, after each task."""
    tasks = min(tasks, *(len(runs[0]["accuracy"][-1]) for runs in rows.values()))
    figure, panels = _panels(rows, tasks + mean)
    for index, (name, runs) in enumerate(rows.items()):
        matrix = _mean_accuracy_matrix(runs)
        means = [line[: task + 1].mean() for task, line in enumerate(matrix)]
        for axes, curve in zip(panels, [*matrix.T[:tasks], means], strict=False):
            axes.plot(np.arange(len(matrix)) + 1, curve, label=_label(name), **_style(index))
    titles = [*(f"Task {task + 1}" for task in range(tasks)), "Mean over the tasks so far"]
    for axes, title in zip(panels, titles, strict=False):
        axes.set(title=title, xlabel="Tasks learnt")
        style_axes(axes, counts=True)
    panels[0].set_ylabel(_score_label(rows))
    return _add_legend(figure)


def memory_figure(rows: Rows) -> Figure:
    """Plots the final accuracy against the memory needed to predict, and to keep learning."""
    figure, panels = _panels(rows, 2)
    kinds = {
        "to predict": ("model", "predict"),
        "to predict and learn": ("model", "predict", "learn"),
    }
    for axes, (title, parts) in zip(panels, kinds.items(), strict=True):
        for index, (name, runs) in enumerate(rows.items()):
            size = fmean(sum(run["bytes"][part] for part in parts) / 1e6 for run in runs)
            style: dict[str, Any] = _style(index) | {"markersize": 7, "linestyle": ""}
            axes.plot(size, fmean(run["acc"] for run in runs), label=_label(name), **style)
        axes.set(xscale="log", xlabel=f"MB {title}, with the network")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        style_axes(axes)
    panels[0].set_ylabel(_score_label(rows, "ACC (%)"))
    return _add_legend(figure)


def matrices_figure(rows: Rows) -> Figure:
    """Plots each row's accuracy matrix as a heat map, with one colour scale for all."""
    matrices = {name: _mean_accuracy_matrix(runs) for name, runs in rows.items()}
    columns = min(len(rows), _MAX_COLUMNS)
    lines = math.ceil(len(rows) / columns)
    figure = Figure(figsize=(1.4 + 1.75 * columns, 0.6 + 2.1 * lines), layout="constrained")
    grid = figure.subplots(lines, columns, squeeze=False)
    # One method's collapse must not flatten the differences between the others.
    low, high = np.nanpercentile(list(matrices.values()), [10, 100])
    for axes, name in itertools.zip_longest(grid.ravel(), matrices):
        if name is None:
            axes.remove()
            continue
        edges = 0.5, len(matrices[name]) + 0.5
        image = axes.imshow(matrices[name], vmin=low, vmax=high, extent=(*edges, *edges[::-1]))
        axes.set_title(_label(name, 22), fontsize="small")
        axes.tick_params(labelsize="x-small")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    figure.colorbar(
        image, ax=figure.axes, extend="min", label=_score_label(rows), aspect=12 * lines
    )
    figure.supxlabel("On task", fontsize="medium")
    figure.supylabel("After task", fontsize="medium")
    return figure


def _diagnostic(rows: Rows, key: str) -> dict[str, list[Any]]:
    """Returns each seed's value of a diagnostic, for the rows that have it."""
    values = {name: [run.get("diagnostics", {}).get(key) for run in rows[name]] for name in rows}
    return {name: known for name in rows if (known := [value for value in values[name] if value])}


def capacity_figure(rows: Rows) -> Figure | None:
    """Plots the protected share of each layer's input dimensions, or HAT's share of used units."""
    widths = {name: seeds[0] for name, seeds in _diagnostic(rows, "widths").items()}
    shares = {}
    for name, seeds in _diagnostic(rows, "ranks").items():
        # Older files lack the widths, and so borrow those of the same protocol.
        protocol = rows[name][0]["config"]["protocol"]
        alike = (n for n in widths if rows[n][0]["config"]["protocol"] == protocol)
        sizes: Any = widths.get(name) or next((widths[other] for other in alike), {})
        if known := [path for path in seeds[0] if path in sizes]:
            shares[name] = {
                path: fmean(ranks[path] for ranks in seeds) / sizes[path] for path in known
            }
    for name, seeds in _diagnostic(rows, "units_used").items():
        shares[name] = {path: fmean(used[path] for used in seeds) for path in seeds[0]}
    if not (paths := list(dict.fromkeys(path for layers in shares.values() for path in layers))):
        return None
    table = np.array(
        [[100 * layers.get(path, np.nan) for path in paths] for layers in shares.values()]
    )
    figure = Figure(figsize=(5 + 0.35 * len(paths), 1.4 + 0.4 * len(shares)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(table, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    for (line, column), share in np.ndenumerate(table):
        if np.isfinite(share):
            colour = "white" if share > 60 else "black"
            axes.text(
                column, line, f"{share:.0f}", ha="center", va="center", color=colour, size="small"
            )
    axes.set_xticks(range(len(paths)), map(_layer, paths), rotation=45, ha="right", size="small")
    axes.set_yticks(range(len(shares)), map(_label, shares), size="small")
    return figure


def regimes_figure(rows: Rows) -> Figure | None:
    """Plots how often an old task's subspace was protected, scaled or released, in all layers."""
    counts = {
        name: np.sum([list(layers.values()) for layers in seeds], axis=(0, 1)) / len(seeds)
        for name, seeds in _diagnostic(rows, "regimes").items()
    }
    if not (counts := {name: each for name, each in counts.items() if each.sum()}):
        return None
    figure = Figure(figsize=(11, 1 + 0.45 * len(counts)), layout="constrained")
    axes, shares = figure.subplots(), np.array([100 * n / n.sum() for n in counts.values()])
    for regime, label in enumerate(("1: protected", "2: scaled", "3: released")):
        left = shares[:, :regime].sum(axis=1)
        axes.barh(range(len(counts)), shares[:, regime], left=left, label=label)
    axes.set_yticks(range(len(counts)), map(_label, counts), size="small")
    axes.set(xlim=(0, 100), xlabel="Share of the choices (%)")
    axes.invert_yaxis()
    totals = (" / ".join(f"{count:,.0f}" for count in each) for each in counts.values())
    axes.secondary_yaxis("right").set_yticks(range(len(counts)), list(totals), size="small")
    return _add_legend(figure)


def rank_figure(rows: Rows) -> Figure | None:
    """Plots each layer's covariance rank and null-space size by task, for a row's first seed."""
    if not (
        shown := {name: rows[name][0]["diagnostics"] for name in _diagnostic(rows, "null_sizes")}
    ):
        return None
    figure = Figure(figsize=(1 + 3.6 * len(shown), 7), layout="constrained")
    grid = figure.subplots(2, len(shown), sharex="col", sharey=True, squeeze=False)
    measures = {"covariance_ranks": "covariance rank", "null_sizes": "null space"}
    for column, (name, diagnostics) in zip(grid.T, shown.items(), strict=True):
        widths = diagnostics["widths"]
        labels = list(map(_layer, widths))
        for axes, (measure, title) in zip(column, measures.items(), strict=True):
            shares = np.array([np.divide(diagnostics[measure][p], widths[p]) for p in widths]).T
            colours = colormaps["viridis"](np.linspace(0, 0.9, len(shares)))
            for task, (share, colour) in enumerate(zip(shares, colours, strict=True), start=1):
                axes.plot(labels, 100 * share, marker=".", color=colour, label=f"after task {task}")
            axes.set(title=f"{_label(name, 30)}: {title}", ylim=(0, 102))
            axes.tick_params(axis="x", labelrotation=90, labelsize="small")
            style_axes(axes)
    figure.supylabel("Share of the layer's input dimensions (%)")
    grid[1, 0].legend(frameon=False, fontsize="small")
    return figure
