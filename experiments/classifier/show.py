"""The stored measurements as tables."""

from pathlib import Path

from experiments.classifier.baselines import BASELINES
from experiments.classifier.settings import SETTINGS
from experiments.store import Results, StoredRun, read_json
from jaxcl.reporting.cells import Cell, Mean, Table

_OURS = "jaxcl learn"


def stored(folder: Path, name: str) -> StoredRun:
    """Returns the place of a setting's results."""
    return StoredRun(folder / f"{name}.json", {"setting": name, **SETTINGS[name]._asdict()})


def accuracy_table(folder: Path) -> Table:
    """Returns a row for each classifier, and a column for each setting that is stored."""
    runs = {name: run for name in SETTINGS if (run := stored(folder, name).read())}
    scores = [run["baselines"] | {_OURS: run["accuracy"]} for run in runs.values()]
    rows: list[list[Cell]] = [
        [k, *(Mean(s[k], digits=1) for s in scores)] for k in (*BASELINES, _OURS)
    ]
    errors = (Mean(run["calibration_error"], digits=3) for run in runs.values())
    rows.append(["Its calibration error", *errors])
    return Table(["Classifier", *(SETTINGS[name].title for name in runs)], rows)


def cost_tables(results: Results) -> dict[str, Table]:
    """Lays out what `experiments.classifier.cost` measured."""
    errors = [[name, f"{error:.1e}"] for name, error in results["differences"].items()]
    speeds = [
        [name, *(f"{value:.2f}" for value in (theirs, ours, theirs / ours))]
        for name, (ours, theirs) in results["seconds"].items()
    ]
    commands = [[name, f"{s:.1f}", f"{mb:,.0f}"] for name, (s, mb) in results["commands"].items()]
    return {
        "classifier/agreement": Table(["Model", "Largest difference"], errors),
        "classifier/speed": Table(["Inputs", "PyTorch s", "jaxcl s", "Times as fast"], speeds),
        "classifier/commands": Table(["jaxcl learn adds", "Seconds", "Peak MB"], commands),
    }


def shown(folder: Path) -> dict[str, Table]:
    """Returns every table by its name in the docs."""
    costs = cost_tables(read_json(folder / "cost.json"))
    return {"classifier/accuracy": accuracy_table(folder), **costs}
