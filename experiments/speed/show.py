"""The benchmark's measurements as tables and figures."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxcl.reporting.cells import markdown_table
from jaxcl.reporting.figures import style_axes

_WAYS = {"altmin": "AltMin, 25 anchors", "svd": "Thin SVD", "eigh": "Gram and eigh"}


def growth_exponent(sizes: Sequence[float], times: Sequence[float]) -> float:
    """The slope of a line through their logarithms."""
    return float(np.polyfit(np.log(sizes), np.log(times), 1)[0])


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _steps(cases: Mapping[str, Mapping[str, float]]) -> str:
    header = ["Case", "PyTorch ms", "jaxcl ms", "Times as fast", "Unprojected ms"]
    rows = [
        [
            name,
            _rounded(ms["baseline"]),
            _rounded(ms["ours"]),
            f"{ms['baseline'] / ms['ours']:.2f}",
            _rounded(ms["unprojected"]),
        ]
        for name, ms in cases.items()
    ]
    return markdown_table(header, rows)


def _cost(measured: Mapping[str, float]) -> str:
    return f"{_rounded(measured['seconds'])} s, {measured['megabytes']:,.0f} MB"


def widths_table(lines: Sequence[Mapping[str, Any]]) -> str:
    """Lays out the cost of each way to a basis, and how its time grows with the width."""
    rows = [
        [
            str(line["width"]),
            *(_cost(line[way]) for way in _WAYS),
            f"{line['svd']['seconds'] / line['altmin']['seconds']:.2f}",
        ]
        for line in lines
    ]
    for part in (lines, lines[-3:]) if len(lines) > 3 else (lines,):
        widths = [line["width"] for line in part]
        columns = ([line[way]["seconds"] for line in part] for way in _WAYS)
        exponents = (f"{growth_exponent(widths, column):.2f}" for column in columns)
        rows.append([f"Exponent from {widths[0]}", *exponents, ""])
    return markdown_table(["Width", *_WAYS.values(), "SVD / AltMin"], rows)


def _bases(bases: Mapping[str, Any]) -> str:
    lines = bases["by_width"]
    counts, times = zip(*((a["anchors"], a["seconds"]) for a in bases["by_anchors"]), strict=True)
    return (
        f"{widths_table(lines)}\n\n"
        f"At width {lines[-2]['width']}, AltMin's objective is at most "
        f"{bases['excess_objective']:.2%} above the optimum.\nIt takes "
        f"{_cost(bases['by_anchors'][0])} for {counts[0]} and {_cost(bases['by_anchors'][-1])} for "
        f"{counts[-1]} anchors, an exponent of {growth_exponent(counts, times):.2f}."
    )


def _numpy(times: Mapping[str, float]) -> str:
    return (
        f"At width {times['width']}, NumPy's thin SVD takes {_rounded(times['svd'])} s and AltMin "
        f"{_rounded(times['altmin'])} s: {times['svd'] / times['altmin']:.1f} times as fast."
    )


def _tasks(methods: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    """Times are medians of the five tasks up to the one that is named."""
    rows = [
        [
            method,
            str(end),
            *(
                _rounded(statistics.median(task[key] for task in tasks[:end][-5:]))
                for key in ("step_ms", "boundary_seconds")
            ),
            *(_rounded(tasks[end - 1][key]) for key in ("stored_megabytes", "process_megabytes")),
        ]
        for method, tasks in methods.items()
        for end in sorted({min(10, len(tasks)), -(-len(tasks) // 2), len(tasks)})
    ]
    header = ["Method", "Task", "Step ms", "Boundary s", "Stored MB", "Process MB"]
    return markdown_table(header, rows)


def _whole(methods: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
    phases = {"total": "Total", "train": "Steps", "boundary": "Boundaries", "compile": "Compiling"}
    rows = [
        [
            method,
            str(run["epochs"]),
            f"{run['acc']:.2f}",
            *(f"{run['seconds'][phase]:.1f}" for phase in phases),
        ]
        for method, runs in methods.items()
        for run in runs
    ]
    return markdown_table(["Method", "Epochs", "ACC", *phases.values()], rows)


TABLES: Mapping[str, Callable[[Any], str]] = {
    "steps": _steps,
    "bases": _bases,
    "numpy": _numpy,
    "tasks": _tasks,
    "whole": _whole,
}


def whole_figure(methods: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """Plots each method's ACC against the seconds of a whole run, with its epochs at each point."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for method, runs in methods.items():
        points = [(run["seconds"]["total"], run["acc"]) for run in runs]
        axes.plot(*zip(*points, strict=True), "o-", label=method)
        for run, point in zip(runs, points, strict=True):
            axes.annotate(str(run["epochs"]), point, xytext=(4, -11), textcoords="offset points")
    axes.set(xlabel="Seconds of a whole run (numbers are epochs a task)", ylabel="ACC (%)")
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    style_axes(axes)
    return figure


def bases_figure(bases: Mapping[str, Any]) -> Figure:
    """Plots time and memory against the width, and time against the number of anchors."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    time, memory, anchors = figure.subplots(1, 3)
    lines, counts = bases["by_width"], [line["anchors"] for line in bases["by_anchors"]]
    widths = [line["width"] for line in lines]
    for index, (way, label) in enumerate(_WAYS.items()):
        time.plot(widths, [line[way]["seconds"] for line in lines], "o-", label=label)
        memory.plot(widths, [line[way]["megabytes"] for line in lines], "o-")
        if way != "altmin":
            anchors.axhline(lines[-2][way]["seconds"], color=f"C{index}")
    anchors.plot(counts, [line["seconds"] for line in bases["by_anchors"]], "o-")
    for axes, ticks, across, up in (
        (time, widths, "Width of a square matrix", "Seconds"),
        (memory, widths, "Width of a square matrix", "Peak MB beside the matrix"),
        (anchors, counts, f"Anchors, at width {widths[-2]}", "Seconds"),
    ):
        axes.set(xscale="log", yscale="log", xlabel=across, ylabel=up)
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        style_axes(axes)
    time.legend(frameon=False)
    return figure
