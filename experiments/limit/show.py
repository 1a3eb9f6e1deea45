"""Turns the sweeps of the limit on forgetting into tables, and into a plot of its accuracy."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from experiments.language.comparisons import COMPARISONS
from experiments.language.runs import read_results
from experiments.limit.sweep import read_records
from experiments.store import Results
from jaxcl.reporting.cells import Cell, Mean, Table
from jaxcl.reporting.figures import style_axes

# {a series' name: its (predicted, measured) divergences}
Series = Mapping[str, Sequence[tuple[float, float]]]

_TITLES = {
    "pmnist": "MLP on Permuted MNIST",
    "cifar100_quick": "AlexNet on CIFAR-100",
    "cifar100_20": "ResNet-18 on CIFAR-100",
}
_OPTIONS = ("max_kl", "damping", "rank")


def _binding(record: Results) -> list[tuple[float, float]]:
    """Returns (predicted, measured) for each task that ended on its limit."""
    tasks = (task for task in record["divergences"] if task["predicted"] > 0.99 * task["limit"])
    return [(task["predicted"], task["measured"]) for task in tasks]


def _option(record: Results, name: str) -> str | None:
    if (value := record["options"].get(name)) is None:
        return None
    return ", ".join(f"{part:g}" for part in (value if isinstance(value, list) else [value]))


def sweep_table(records: Sequence[Results]) -> Table:
    """Returns each run's options, its scores, and the range of its measured KL over its limit."""

    def row(record: Results) -> list[Cell]:
        ratios = [measured / predicted for predicted, measured in _binding(record)]
        ends = sorted({min(ratios), max(ratios)}) if ratios else ()
        return [
            *(_option(record, name) for name in _OPTIONS),
            Mean(record["acc"]),
            Mean(record["bwt"]),
            Mean(record["loss"], digits=3),
            Mean(record["bytes"] / 1e6),
            " to ".join(f"{ratio:.2f}" for ratio in ends) or None,
        ]

    header = [*_OPTIONS, "ACC", "BWT", "Loss", "MB", "Measured KL / limit"]
    ordered = sorted(records, key=lambda record: record["options"]["max_kl"])
    return Table(header, list(map(row, ordered))).without_empty_columns()


def sweep_series(records: Sequence[Results]) -> Series:
    """Groups the tasks of a sweep by the form of their curvature."""
    series: dict[str, list[tuple[float, float]]] = {}
    for record in records:
        options = record["options"]
        name = f"rank {options['rank']}" if options.get("rank") else "full rank"
        name += ", diagonal" if options.get("diagonal") else ""
        series.setdefault(name, []).extend(_binding(record))
    return series


def calibration_figure(models: Mapping[str, Series]) -> Figure:
    """Plots the measured against the predicted KL divergence, in one panel for each model."""
    figure = Figure(figsize=(3.7 * len(models), 3.7), layout="constrained")
    panels = figure.subplots(1, len(models), squeeze=False)[0]
    for axes, (title, series) in zip(panels, models.items(), strict=True):
        values = [value for points in series.values() for point in points for value in point]
        low, high = min(values) / 2, max(values) * 2
        bounds = [low / 3, high / 3], [3 * low, 3 * high]
        axes.fill_between([low, high], *bounds, color="0.92", label="within a factor of 3")
        axes.plot([low, high], [low, high], color="0.5", linewidth=1)
        for name, points in series.items():
            axes.loglog(*zip(*points, strict=True), "o", markersize=4, label=name)
        axes.set(title=title, xlabel="Predicted KL (nats)", xlim=(low, high), ylim=(low, high))
        axes.legend(frameon=False, fontsize="small", loc="upper left")
        style_axes(axes)
    panels[0].set_ylabel("Measured KL (nats)")
    return figure


def shown(results: Path) -> dict[str, Table | Figure]:
    """Returns the manual's tables and its figure, from the folder of all stored results."""
    sweeps = {name: read_records(results / "limit", name) for name in _TITLES}
    models = {_TITLES[name]: sweep_series(records) for name, records in sweeps.items()}
    runs = read_results(COMPARISONS["distilgpt2"], results / "language" / "distilgpt2")["Limit"]
    label = f"rank {runs[0]['run']['protection']['rank']}"
    models["distilgpt2"] = {label: [(run["predicted_kl"], run["test"]["old_kl"]) for run in runs]}
    tables = {f"limit/{name}": sweep_table(records) for name, records in sweeps.items()}
    return {**tables, "limit/figure": calibration_figure(models)}
