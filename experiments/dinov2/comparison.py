"""Tunes each method's learning rate, and builds the tables that compare the methods."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from experiments.dinov2.loop import Config
from experiments.store import Results
from jaxcl.reporting.cells import markdown_table, mean_of, printable

Run = Callable[[Config], Results]

_TUNING: Mapping[str, Any] = {"evaluate_on": "validation", "tasks": 3, "held_out": 20}


class Method(NamedTuple):
    """A rule and the one rate that is tuned for it. The other rates are those chosen for `base`."""

    rule: str | None
    tuned: str
    candidates: tuple[float, ...]
    base: str | None = None


# Three candidates each, and a fourth where the best of three was at an edge.
METHODS = {
    "frozen": Method(None, "head_rate", (3e-4, 1e-3, 3e-3)),
    "first-task": Method(None, "first_rate", (1e-6, 3e-6, 1e-5, 3e-5), base="frozen"),
    "finetune": Method(None, "later_rate", (1e-6, 3e-6, 1e-5, 3e-5), base="first-task"),
    "gpm": Method("principal", "later_rate", (3e-5, 1e-4, 3e-4), base="first-task"),
    "lmsp-spaces": Method("local", "later_rate", (3e-5, 1e-4, 3e-4), base="first-task"),
}


class Tuning(NamedTuple):
    """The validation run of each candidate rate, and the config for test runs with the best."""

    runs: dict[float, Results]
    chosen: Config


def tune(run: Run) -> dict[str, Tuning]:
    """Picks each method's rate by its ACC on validation images of the first tasks."""
    tunings: dict[str, Tuning] = {}
    for name, method in METHODS.items():
        base = tunings[method.base].chosen if method.base else Config()
        configs = {
            rate: Config(**{**dataclasses.asdict(base), "rule": method.rule, method.tuned: rate})
            for rate in method.candidates
        }
        runs = {rate: run(dataclasses.replace(configs[rate], **_TUNING)) for rate in configs}
        best = max(runs, key=lambda rate: runs[rate]["acc"])
        tunings[name] = Tuning(runs, configs[best])
    return tunings


def tuning_table(tunings: Mapping[str, Tuning]) -> str:
    """Returns a table of ACC / BWT at each candidate rate, with the chosen rate in bold."""

    def cell(name: str, rate: float) -> str:
        runs, chosen = tunings[name]
        if rate not in runs:
            return ""
        text = "{acc:.2f} / {bwt:z.2f}".format(**runs[rate])
        return f"**{text}**" if rate == getattr(chosen, METHODS[name].tuned) else text

    rates = sorted({rate for tuning in tunings.values() for rate in tuning.runs})
    lines = [[f"{rate:.0e}", *(cell(name, rate) for name in tunings)] for rate in rates]
    return markdown_table(["Rate", *tunings], lines)


def accuracy_table(table: Mapping[str, Sequence[Results]]) -> str:
    """Returns a table of accuracy, drift of the first task's logits, and costs, over the seeds."""
    lines = [
        [
            name,
            *(printable(mean_of(run[metric] for run in runs)) for metric in ("acc", "bwt")),
            *(f"{fmean(run['drift'][on] for run in runs):.3f}" for on in ("train", "held_out")),
            f"{fmean(run['stored_bytes'] for run in runs) / 1e6:.2f}",
            f"{fmean(run['seconds'] for run in runs):.0f}",
        ]
        for name, runs in table.items()
    ]
    header = ["Method", "ACC", "BWT", "Drift, train", "Drift, test", "Stored MB", "Seconds"]
    return markdown_table(header, lines)


def rank_table(table: Mapping[str, Sequence[Results]]) -> str:
    """Returns a table of each kind of layer's protected rank, averaged over blocks and seeds."""
    kinds = ["patches", "query", "key", "value", "out", "fc1", "fc2"]
    lines = [
        [name, *(f"{fmean(run['ranks'][kind]['mean'] for run in runs):.0f}" for kind in kinds)]
        for name, runs in table.items()
        if METHODS[name].rule
    ]
    return markdown_table(["Method", *kinds], lines)


def compare(run: Run, seeds: Sequence[int]) -> list[str]:
    """Tunes every method, runs it on test images with each seed, and returns the tables."""
    tunings = tune(run)
    table = {
        name: [run(dataclasses.replace(tuning.chosen, seed=seed)) for seed in seeds]
        for name, tuning in tunings.items()
    }
    return [accuracy_table(table), rank_table(table), tuning_table(tunings)]
