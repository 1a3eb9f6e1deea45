"""Turns the runs of the limit on forgetting into tables."""

from collections.abc import Sequence
from pathlib import Path

from experiments.limit import calibration, overhead
from experiments.limit.sweep import SWEEPS, read_records
from experiments.store import Results, read_json
from jaxcl.reporting.cells import Cell, Mean, Table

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


def shown(results: Path) -> dict[str, Table]:
    """Returns the manual's tables, from the folder of all stored results."""
    folder = results / "limit"
    records = calibration.read_records(folder)
    return {
        **{f"limit/{name}": sweep_table(read_records(folder, name)) for name in SWEEPS},
        "limit/calibration": calibration.calibration_table(records),
        "limit/context": calibration.context_table(records),
        "limit/overhead": overhead.overhead_table(read_json(folder / "overhead.json")),
        "limit/penalty": calibration.penalty_table(records),
    }
