"""Finds results files, and groups them into rows to average and sections to compare."""

import json
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxcl.benchmarks.presets import PRESETS
from jaxcl.benchmarks.protocols import SCALES
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.methods import METHODS
from jaxcl.reporting.tables import Results, Rows, is_as_published, metric_of, results_table
from jaxcl.runs.factories import Factory
from jaxcl.runs.identity import completed
from jaxcl.runs.results import FILE_NAME, FROM_PYTHON, read_results
from jaxcl.runs.settings import flatten_settings, get_config

T = TypeVar("T")


class Section(NamedTuple):
    """A section of the report, with all the runs that were made on the same tasks.

    Attributes:
        title: The benchmark and its scale.
        note: A sentence on the data, and on whether published results are comparable.
        rows: The runs, grouped by their settings.
    """

    title: str
    note: str
    rows: Rows


def _read_validated(folder: Path) -> Results:
    run = read_results(folder)
    try:
        # Use every entry that the report needs, so that a bad one is blamed on its file.
        hash((_row_key(run), _section_key(run), run["seed"], *run.get("diagnostics", ())))
        float(run["acc"])
        results_table({"": [run]})
        lengths = [len(np.asarray(row, float)) for row in run["accuracy"]]
        if len(lengths) > 1 and lengths != list(range(1, len(lengths) + 1)):
            raise InputError("its accuracy matrix is not lower-triangular")
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{folder / FILE_NAME} is incomplete or damaged: {error!r}.") from error
    return run


def find_results(paths: Iterable[Path]) -> dict[Path, Results]:
    """Reads all the results files at or below the paths.

    Raises:
        InputError: If a path has none, or one cannot be read. No run is left out silently.
    """
    found: dict[Path, Results] = {}
    for path in paths:
        walked = os.walk(path, followlinks=True)
        files = sorted(Path(folder, FILE_NAME) for folder, _, names in walked if FILE_NAME in names)
        files = [path] if path.name == FILE_NAME and path.is_file() else files
        if not files:
            raise InputError(f"There is no {FILE_NAME} in {path}.")
        found |= {file.resolve(): _read_validated(file.parent) for file in files}
    return found


def _settings_as_text(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns {"group.name": value as text}. A list of one value is written as that value."""

    def shown(value: Any) -> str:
        value = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
        return value if isinstance(value, str) else json.dumps(value, sort_keys=True)

    return {name: shown(value) for name, value in flatten_settings(config).items()}


def _preset(run: Results, preset: str, scale: str) -> dict[str, str]:
    """Returns the current settings of a preset, or {} if the run is not of jaxcl's benchmarks."""
    if run.get("data_source") == FROM_PYTHON:
        return {}
    # The user's code is never imported here, so its options have no known defaults.
    unknown = Factory(str(run["method"]), lambda: None)
    method = run["method"] if run["method"] in METHODS else unknown
    network = unknown if "network" in run else None
    try:
        config = get_config(run["benchmark"], method, preset=preset, scale=scale, network=network)
    except ValueError:
        return {}
    return _settings_as_text(config)


def _settings(run: Results) -> dict[str, str]:
    """Returns a run's settings as text, with those that it does not state, and the user's code."""
    run = run if run.get("data_source") == FROM_PYTHON else completed(run)
    network = {"run.network": str(run["network"])} if "network" in run else {}
    code = {f"{part}.{part} code": str(v) for part, v in run.get("code_checksum", {}).items()}
    return network | _settings_as_text(run["config"]) | code


def _row_key(run: Results) -> Hashable:
    return str(run["method"]), run["needs_task_id"], *sorted(_settings(run).items())


def _section_key(run: Results) -> Hashable:
    return (
        str(run["benchmark"]),
        run["scale"],
        run["config"]["protocol"]["evaluate_on"],
        len(run["accuracy"][-1]),
        run.get("data_checksum"),
        metric_of([run]),
    )


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _row_name(run: Results, others: Sequence[Results]) -> str:
    """Names a row by its method and its differences from the nearest preset.

    A setting that no preset has is named if it differs between rows that have it.
    """
    own, choices = _settings(run), []

    def varies(name: str) -> bool:
        part = "network" if name.startswith("network.") else "method"
        peers = (_settings(other) for other in others if other.get(part) == run.get(part))
        return name == "run.network" or any(peer.get(name) != own[name] for peer in peers)

    for preset in PRESETS:
        for scale in SCALES:
            base = _preset(run, preset, scale)
            changed = [
                f"{name.partition('.')[2]}={value}"
                for name, value in own.items()
                if name not in ("protocol.evaluate_on", "protocol.tasks")  # The section says these.
                and (base[name] != value if name in base else varies(name))
            ]
            marks = [preset] * (preset != "tuned")
            marks += [scale] * (scale != "full" and run["scale"] == "custom")
            choices.append((len(changed), marks + changed))
    _, notes = min(choices, key=lambda choice: choice[0])
    return f"{run['method']} ({', '.join(notes)})" if notes else str(run["method"])


def _section(runs: Sequence[Results]) -> Section:
    first, places = runs[0], {name: place for place, name in enumerate(METHODS)}
    groups = _grouped(runs, _row_key)
    named = [(_row_name(group[0], [other[0] for other in groups]), group) for group in groups]
    named.sort(key=lambda pair: (places.get(pair[1][0]["method"], -1), pair[0]))
    rows: dict[str, Sequence[Results]] = {}
    for name, group in named:
        if name in rows:  # The short names are ambiguous, so everything is spelt out.
            everything = {**_settings(group[0]), "needs_task_id": group[0]["needs_task_id"]}
            settings = (f"{key}={value}" for key, value in everything.items())
            name = f"{group[0]['method']} ({', '.join(settings)})"
        rows[name] = group
    split, scale = first["config"]["protocol"]["evaluate_on"], first["scale"]
    source = next((run["data_source"] for run in runs if "data_source" in run), "unknown")
    note = f"{len(first['accuracy'][-1])} tasks, {split} {metric_of(runs)}. Data: {source}."
    if not any(map(is_as_published, runs)):
        note += " This is not a published protocol, so no published figure is shown."
    return Section(f"{first['benchmark']}, {scale} scale", note, rows)


def _place(section: Section) -> tuple[bool, int, str]:
    """Sorts published protocols first, and then the sections with more rows."""
    is_published = any(is_as_published(runs[0]) for runs in section.rows.values())
    return not is_published, -len(section.rows), section.title


def sort_results(found: Mapping[Path, Results]) -> list[Section]:
    """Groups runs by their tasks, and into rows by their settings. A repeated run counts once."""

    def identity(path: Path) -> Hashable:
        return _section_key(found[path]), _row_key(found[path]), found[path]["seed"]

    runs = []
    for first, *repeats in _grouped(found, identity):
        runs.append(found[first])
        for path in repeats:
            JaxclWarning.emit(f"{path} repeats the run in {first}, and is left out.")
    return sorted(map(_section, _grouped(runs, _section_key)), key=_place)
