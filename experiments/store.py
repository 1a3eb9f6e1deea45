"""Stores the results of the experiments' runs, so that each run is trained only once."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxcl._utils.files import write_text
from jaxcl.runs.results import as_json_data, describe_environment
from jaxcl.training.checkpoints.comparison import check_same_settings

Results = dict[str, Any]


def read_json(path: Path) -> Any:
    """Returns the content of a JSON file, or None if there is no such file."""
    try:
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None
    except ValueError as error:
        raise ValueError(f"{path} is not a JSON file: {error}.") from error


def write_json(path: Path, content: Any) -> None:
    """Writes a JSON file atomically, and creates its folder if that is missing."""
    write_text(path, json.dumps(content, indent=1) + "\n")


def digest(settings: Mapping[str, Any]) -> str:
    """Returns the eight characters by which a file is named after a run's settings."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """The results of one run, which may not exist yet.

    Attributes:
        path: Their JSON file. A subclass may lay it out differently, with `load` and `save`.
        settings: The entries of the results that tell this run from any other.
    """

    path: Path
    settings: Mapping[str, Any]

    def read(self) -> Results | None:
        """Returns the results if there are any, and raises if they are of other settings."""
        if (results := self.load()) is not None:
            stated = {name: results[name] for name in self.settings if name in results}
            check_same_settings(self.path, stated, as_json_data(self.settings))
        return results

    def write(self, measured: Results) -> Results:
        """Stores what a run measured with its settings and the environment, and returns it all."""
        results = {**self.settings, **measured, "environment": describe_environment()}
        self.save(results)
        return json.loads(json.dumps(results))

    def read_or_train(self, train: Callable[[], Results]) -> Results:
        """Returns the results. If there are none, it calls `train` and stores what that returns."""
        return self.read() or self.write(train())

    def load(self) -> Results | None:
        """Returns what the file holds in this run's place, without checking it."""
        return read_json(self.path)

    def save(self, results: Results) -> None:
        """Puts complete results in this run's place."""
        write_json(self.path, results)
