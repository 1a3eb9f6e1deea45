"""Turns the stored scores, times and sizes into tables."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean

from experiments.language.runs import Scores, compare
from experiments.language.settings import COMPARISONS, Protocol
from experiments.store import Results, read_json
from jaxcl.reporting.cells import Cell, Mean, Table

_TITLES = {"distilgpt2": "distilgpt2", "smollm2": "SmolLM2"}


def _cells(results: Results) -> list[Cell]:
    accuracy = " / ".join(f"{x['accuracy']:.1f}" for x in (results, results.get("later")) if x)
    return [Mean(results["loss"], digits=2), accuracy, Mean(results["kl"], digits=3)]


def comparison_table(models: Mapping[str, Scores]) -> Table:
    """Returns each method's test scores, with the models side by side."""
    header = [x for model in models for x in (f"{_TITLES[model]}: loss", "intents", "KL")]
    rows: list[list[Cell]] = [
        [name, *(cell for scores in models.values() for cell in _cells(scores.test[name]))]
        for name in next(iter(models.values())).test
    ]
    return Table(["Method", *header], rows)


def tuning_table(models: Mapping[str, Scores]) -> Table:
    """Returns the validation scores of every run."""
    rows: list[list[Cell]] = [
        [_TITLES[model], name, f"{run.rate:.0e}", *_cells(results)]
        for model, scores in models.items()
        for name, runs in scores.validation.items()
        for run, results in runs
    ]
    return Table(["Model", "Method", "Rate", "Loss", "Intents", "KL"], rows)


def timing_table(times: Results) -> Table:
    """Returns the mean seconds of each kind of step, and those before a tune's first."""
    ours = fmean(times["jaxcl"])
    rows: list[list[Cell]] = [
        ["jaxcl, before the first step", Mean(times["start"], digits=0), None],
        ["jaxcl, the first step, with compiling", Mean(times["first"], digits=0), None],
        ["jaxcl, a later step, measuring included", Mean(ours), None],
    ]
    for name, seconds in times["pytorch"].items():
        rows.append(
            [f"PyTorch, a plain step of {name}", Mean(fmean(seconds)), Mean(ours / fmean(seconds))]
        )
    return Table(["Work", "Seconds", "jaxcl's step, as a multiple"], rows)


def memory_table(results: Results) -> Table:
    """Returns the gigabytes on each device that `experiments.language.large_step` found."""
    rows: list[list[Cell]] = [
        [kind, *(Mean(size / 1e9, digits=1) for size in sizes.values())]
        for kind, sizes in results["bytes"].items()
    ]
    return Table(["Step", "Arguments, GB", "Temporary, GB"], rows)


def everything_in(workdir: Path) -> Iterator[tuple[str, Table]]:
    """Yields the name and content of each table of the language models."""
    models = {name: compare(runs, Protocol(), workdir / name) for name, runs in COMPARISONS.items()}
    yield "language/comparison", comparison_table(models)
    yield "language/tuning", tuning_table(models)
    yield "language/timing", timing_table(read_json(workdir / "timing.json"))
    yield "language/memory", memory_table(read_json(workdir / "large_step.json"))
