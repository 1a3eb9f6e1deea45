"""Gets the results for an experiment's rows. Each run is trained once, and then read from disk."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.store import Results, StoredRun
from jaxcl.cli.progress import finish_with_progress
from jaxcl.reporting.tables import Rows
from jaxcl.runs.execution import stored_results
from jaxcl.runs.identity import default_workdir
from jaxcl.runs.preparation import prepare_run
from jaxcl.runs.results import FILE_NAME, read_results
from jaxcl.runs.settings import as_json, get_config


class Row(NamedTuple):
    """A row of a table: a method, a preset, and changes to the method's or protocol's settings."""

    method: str
    preset: str = "tuned"
    settings: Mapping[str, Any] = {}
    protocol: Mapping[str, Any] = {}


class _Workdir(StoredRun):
    """A run in the folder that `jaxcl run` gives it, where it can be resumed from a checkpoint."""

    def read(self) -> Results | None:
        if not (self.path / FILE_NAME).exists():
            return None
        # The data is not loaded, so its checksum is taken on trust.
        return stored_results(self.path, {**read_results(self.path), **self.settings})

    def write(self, measured: Results) -> Results:
        return measured  # Training has written the folder.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runs:
    """Reads an experiment's runs from a folder, and trains those that are missing.

    Attributes:
        benchmark: The benchmark's name.
        scale: The scale of its protocol.
        seeds: The seeds of each row.
        root: The folder that holds the runs.
        data_dir: The data from which missing runs are trained, or None to leave them out.
        download: Whether missing data is fetched.
    """

    benchmark: str
    scale: str
    seeds: Sequence[int]
    root: Path
    data_dir: Path | None = None
    download: bool = False

    def _one(self, row: Row, seed: int) -> Results | None:
        config = get_config(self.benchmark, row.method, preset=row.preset, scale=self.scale)
        config.method.update(row.settings)
        config.protocol.update(row.protocol)
        names = {"benchmark": self.benchmark, "method": row.method, "seed": seed}
        settings = {**names, "config": as_json(config)}
        stored = _Workdir(default_workdir(self.root, settings), settings)
        if (data_dir := self.data_dir) is None:
            return stored.read()

        def train() -> Results:
            run = prepare_run(
                self.benchmark,
                row.method,
                config,
                seed=seed,
                data_dir=data_dir,
                download=self.download,
            )
            return finish_with_progress(run, stored.path)

        return stored.read_or_train(train)

    def of(self, rows: Mapping[str, Row]) -> Rows:
        """Returns each row's results by seed, and leaves out the rows that have none."""
        found = {name: [self._one(rows[name], seed) for seed in self.seeds] for name in rows}
        if len({run["data_checksum"] for runs in found.values() for run in runs if run}) > 1:
            raise ValueError(f"The runs in {self.root} were made on different data.")
        return {name: [*filter(None, runs)] for name, runs in found.items() if any(runs)}
