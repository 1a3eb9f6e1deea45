"""Turns the results of the comparisons and the measured times into tables and a figure."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from experiments.command import Shown
from experiments.language.comparisons import COMPARISONS
from experiments.language.runs import PRETRAINED, read_results
from experiments.store import Results, read_json
from jaxcl.reporting.cells import Cell, Mean, Table
from jaxcl.reporting.figures import style_axes

Methods = Mapping[str, Sequence[Results]]

_INTERPOLATION = "Interpolation"


def _lines(methods: Methods) -> Iterator[tuple[str, Sequence[Results]]]:
    """Yields each method's runs, and after them the interpolations of each run that has any."""
    for name, runs in methods.items():
        yield name, runs
        for results in runs:
            if interpolations := results.get("interpolations"):
                yield _INTERPOLATION, [{"run": results["run"], **one} for one in interpolations]


def _setting(results: Results) -> str | None:
    if not (run := results["run"]):
        return None
    protection = run["protection"] or {}
    options = {
        "share {:g}": results.get("share"),
        "max_kl {:g}": protection.get("max_kl"),
        "sketch_rank {}": protection.get("sketch_rank"),
        "max_rank {}": protection.get("max_rank"),
    }
    named = (text.format(value) for text, value in options.items() if value)
    return ", ".join([f"{run['rate']:.0e}", *named])


def _scores(results: Results, split: str = "test") -> list[Cell]:
    return [Mean(results[split][name], digits=3) for name in ("new_loss", "old_loss", "old_kl")]


def _megabytes(results: Results, name: str) -> Cell:
    return Mean(results[name] / 1e6, digits=0) if name in results else None


def trade_off_table(methods: Methods) -> Table:
    """Returns the test scores of every run, and the memory that its protection takes."""
    rows = [
        [name, _setting(results), *_scores(results), _megabytes(results, "protection_bytes")]
        for name, runs in _lines(methods)
        for results in runs
    ]
    return Table(["Method", "Rate and setting", "New loss", "Old loss", "Old KL", "MB"], rows)


def headline_table(methods: Methods) -> Table:
    """Returns the test scores of each method's run with the lowest loss on the new text."""
    rows: list[list[Cell]] = [
        [name, *_scores(min(runs, key=lambda results: results["test"]["new_loss"]))]
        for name, runs in methods.items()
    ]
    return Table(["Method", "New loss", "Old loss", "Old KL"], rows)


def trade_off_figure(methods: Methods) -> Figure:
    """Plots the new loss against the loss and against the KL divergence on old text."""
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    by_loss, by_kl = figure.subplots(1, 2, sharey=True)
    trained = {name: runs for name, runs in methods.items() if name != PRETRAINED}
    colors = {name: f"C{index}" for index, name in enumerate(trained)}
    for name, runs in _lines(trained):
        style = {"color": colors.get(name, "silver"), "zorder": 1 + (name in colors)}
        marker = "s" if runs[0]["run"]["lora_rank"] else "o"
        for axes, old in ((by_loss, "old_loss"), (by_kl, "old_kl")):
            x, y = ([results["test"][score] for results in runs] for score in (old, "new_loss"))
            axes.plot(x, y, marker=marker, markersize=5, label=name, **style)
    start = methods[PRETRAINED][0]["test"]["old_loss"]
    by_loss.axvline(start, color="black", linestyle=":", label=PRETRAINED)
    by_loss.set(xlabel="Loss on held-out old text", ylabel="Loss on held-out new text")
    by_kl.set(xlabel="KL divergence on held-out old text", xscale="log")
    for axes in (by_loss, by_kl):
        style_axes(axes)
    handles = {line.get_label(): line for line in by_loss.lines}
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    return figure


def sketch_table(methods: Methods) -> Table:
    """Returns validation and test scores, and the memory as a share of the model's."""
    model_bytes = methods[PRETRAINED][0]["model_bytes"]

    def row(name: str, results: Results) -> list[Cell]:
        new_loss, _, old_kl = _scores(results, "validation")
        shares = (
            f"{results[size] / model_bytes:.1%}" if size in results else None
            for size in ("statistics_bytes", "protection_bytes")
        )
        return [name, _setting(results), f"{new_loss} / {old_kl}", *_scores(results), *shares]

    scores = ["Validation", "New loss", "Old loss", "Old KL"]
    rows = [row(name, results) for name, runs in _lines(methods) for results in runs]
    return Table(["Method", "Rate and setting", *scores, "Sketches", "Bases"], rows)


def timing_table(times: Results) -> Table:
    """Returns the seconds of each decomposition, and the median seconds of each kind of step."""

    def row(name: str, steps: Mapping[str, Sequence[float]]) -> list[Cell]:
        plain, protected = median(steps["plain"]), median(steps["protected"])
        return [name, Mean(plain), Mean(protected), Mean(protected / plain)]

    smollm2, step = times["smollm2"], f"step of {times['tokens']} tokens"
    first, second = smollm2["decomposition"]
    rows: list[list[Cell]] = [
        ["SmolLM2, decomposing the sketches, with compilation", None, Mean(first), None],
        ["SmolLM2, decomposing them again", None, Mean(second), None],
        row(f"SmolLM2, {step}, projection", smollm2["full"]),
        row(f"SmolLM2, {step}, LoRA with projection", smollm2["lora"]),
        row(f"distilgpt2, {step}, limit", times["distilgpt2"]),
    ]
    return Table(["Work", "Plain, seconds", "Protected, seconds", "Ratio"], rows)


def memory_table(results: Results) -> Table:
    """Returns the gigabytes on each device that `experiments.language.large_step` found."""
    rows: list[list[Cell]] = [
        [kind, *(Mean(size / 1e9, digits=1) for size in sizes.values())]
        for kind, sizes in results["bytes"].items()
    ]
    return Table(["Step", "Arguments, GB", "Temporary, GB"], rows)


def show(model: str, methods: Methods) -> Shown:
    """Returns the tables and figures of one model's comparison."""
    if model == "smollm2":
        return {"table": sketch_table(methods)}
    return {
        "table": trade_off_table(methods),
        "headline": headline_table(methods),
        "figure": trade_off_figure(methods),
    }


def everything_in(workdir: Path) -> Iterator[tuple[str, Table | Figure | str | None]]:
    """Yields the name and content of each table and figure of the language models."""
    for model, comparison in COMPARISONS.items():
        for name, item in show(model, read_results(comparison, workdir / model)).items():
            yield f"{model}/{name}", item
    yield "language/memory", memory_table(read_json(workdir / "large_step.json"))
    times = read_json(workdir / "timing.json")
    yield "language/timing", timing_table(times) if times else "No times are stored."
