"""The rows of a table: methods with their settings, each run once and then read from disk."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from absl import app, flags

from jaxcl.benchmarks.config import default_workdir, get_config
from jaxcl.benchmarks.runner import prepare_run
from jaxcl.cli.progress import finish_run
from jaxcl.reporting.tables import Results
from jaxcl.training.results import FILE_NAME, read_results


class Row(NamedTuple):
    """A method with a preset, and any settings of it or of the protocol that differ."""

    method: str
    preset: str = "tuned"
    settings: Mapping[str, Any] = {}
    protocol: Mapping[str, Any] = {}


def run_row(
    benchmark: str, row: Row, seed: int, *, data_dir: Path, root: Path, scale: str = "full"
) -> Results:
    """The results of one row and seed, from `root` if they are there."""
    config = get_config(benchmark, row.method, preset=row.preset, scale=scale)
    config.method.update(row.settings)
    config.protocol.update(row.protocol)
    workdir = default_workdir(root, benchmark, row.method, config, seed)
    if (workdir / FILE_NAME).exists():
        return read_results(workdir)
    run = prepare_run(benchmark, row.method, config, seed=seed, data_dir=data_dir)
    return finish_run(run, workdir)


class TableFlags(NamedTuple):
    """The flags that all tables have."""

    rows: flags.FlagHolder
    seeds: flags.FlagHolder
    data_dir: flags.FlagHolder
    workdir: flags.FlagHolder


def define_flags(names: Collection[str], *, seeds: int) -> TableFlags:
    """Defines the flags of a table with these rows, and by default so many seeds."""
    defined = TableFlags(
        flags.DEFINE_list("rows", list(names), "The rows of the table."),
        flags.DEFINE_list("seeds", list(map(str, range(seeds))), "The seeds to average over."),
        flags.DEFINE_string("data_dir", "data", "The folder with the data."),
        flags.DEFINE_string("workdir", "runs", "The folder that holds the runs."),
    )
    flags.register_validator(
        defined.rows,
        lambda rows: rows and set(rows) <= set(names),
        f"choose from {', '.join(names)}",
    )
    flags.register_validator(
        defined.seeds, lambda seeds: seeds and all(map(str.isdecimal, seeds)), "give whole numbers"
    )
    return defined


def run_rows(
    rows: Mapping[str, tuple[str, Row]], chosen: TableFlags, *, scale: str = "full"
) -> dict[str, list[Results]]:
    """The results of the chosen rows and seeds, from {name: (benchmark, row)}."""
    data_dir, root = Path(chosen.data_dir.value), Path(chosen.workdir.value)
    try:
        return {
            name: [
                run_row(*rows[name], int(seed), data_dir=data_dir, root=root, scale=scale)
                for seed in chosen.seeds.value
            ]
            for name in chosen.rows.value
        }
    except (ValueError, OSError) as error:
        raise app.UsageError(str(error)) from error
