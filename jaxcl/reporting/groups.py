"""Finds results, and sorts them into what may be averaged and what may be compared."""

import json
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxcl._driver.config import flatten_settings, get_config, method_defaults
from jaxcl._driver.results import FILE_NAME, read_results
from jaxcl.benchmarks.presets import PRESETS
from jaxcl.benchmarks.protocols import SCALES
from jaxcl.methods import METHODS
from jaxcl.reporting.tables import Results, Rows, is_as_published, results_table

T = TypeVar("T")

_LONGEST_NAME = 32


class Section(NamedTuple):
    """Runs on the same tasks.

    Attributes:
        title: The benchmark and its scale.
        note: A sentence on the data, and on whether published figures compare.
        rows: The runs, by their settings.
        footnotes: The settings of the rows that are named by a number.
    """

    title: str
    note: str
    rows: Rows
    footnotes: Sequence[str]


def _checked(folder: Path) -> Results:
    run = read_results(folder)
    try:
        hash((_row(run), _tasks(run), run["seed"], float(run["acc"]), *run.get("diagnostics", ())))
        results_table({"": [run]})
        lengths = [len(np.asarray(row, float)) for row in run["accuracy"]]
        if len(lengths) > 1 and lengths != list(range(1, len(lengths) + 1)):
            raise ValueError("its accuracy is no lower triangle")
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{folder / FILE_NAME} is not a whole results file: {error!r}.") from error
    return run


def find_results(paths: Iterable[Path]) -> dict[Path, Results]:
    """All results files at or below the paths.

    Raises:
        ValueError: If a path has none, or one cannot be read. No run is left out silently.
    """
    found: dict[Path, Results] = {}
    for path in paths:
        walked = os.walk(path, followlinks=True)
        files = sorted(Path(folder, FILE_NAME) for folder, _, names in walked if FILE_NAME in names)
        files = [path] if path.name == FILE_NAME and path.is_file() else files
        if not files:
            raise ValueError(f"There is no {FILE_NAME} in {path}.")
        found |= {file.resolve(): _checked(file.parent) for file in files}
    return found


def _flat(config: Mapping[str, Any]) -> dict[str, str]:
    """{"group.name": value}, in which one value for all layers equals a list of one."""

    def shown(value: Any) -> str:
        value = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
        return value if isinstance(value, str) else json.dumps(value, sort_keys=True)

    return {name: shown(value) for name, value in flatten_settings(config).items()}


def _preset(run: Results, preset: str, scale: str) -> dict[str, str]:
    """Today's settings, or none for a method or benchmark of the user's own."""
    try:
        return _flat(get_config(run["benchmark"], run["method"], preset=preset, scale=scale))
    except ValueError:
        return {}


def _settings(run: Results) -> dict[str, str]:
    """With the defaults of options that are newer than the run."""
    options = method_defaults(run["method"]) | run["config"]["method"]
    return _flat({**run["config"], "method": options})


def _row(run: Results) -> Hashable:
    return str(run["method"]), *sorted(_settings(run).items())


def _tasks(run: Results) -> Hashable:
    return (
        str(run["benchmark"]),
        run["scale"],
        run["config"]["protocol"]["evaluate_on"],
        len(run["accuracy"][-1]),
        run.get("data_checksum"),
    )


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _name(run: Results, others: Sequence[Results]) -> str:
    """The method, and how it differs from its nearest preset, or else from its other runs."""
    own, choices = _settings(run), []
    for preset in PRESETS:
        for scale in SCALES:
            base = _preset(run, preset, scale)
            bases = (
                [base] if base else [_settings(o) for o in others if o["method"] == run["method"]]
            )
            changed = [
                f"{name.partition('.')[2]}={value}"
                for name, value in own.items()
                if name != "protocol.evaluate_on" and any(b.get(name) != value for b in bases)
            ]
            marks = [preset] * (preset != "tuned")
            marks += [scale] * (scale != "full" and run["scale"] == "custom")
            choices.append((len(changed), marks + changed))
    _, notes = min(choices, key=lambda choice: choice[0])
    return f"{run['method']} ({', '.join(notes)})" if notes else str(run["method"])


def _section(runs: Sequence[Results]) -> Section:
    first, places = runs[0], {name: place for place, name in enumerate(METHODS)}
    groups = _grouped(runs, _row)
    named = [(_name(group[0], [other[0] for other in groups]), group) for group in groups]
    named.sort(key=lambda pair: (places.get(pair[1][0]["method"], -1), pair[0]))
    rows: dict[str, Sequence[Results]] = {}
    footnotes: list[str] = []
    for name, group in named:
        if len(name) > _LONGEST_NAME or name in rows:
            short = f"{group[0]['method']} #{len(footnotes) + 1}"
            footnotes.append(f"{short} is {name}.")
            name = short
        rows[name] = group
    split, scale = first["config"]["protocol"]["evaluate_on"], first["scale"]
    source = next((run["data_source"] for run in runs if "data_source" in run), "unknown")
    note = f"{len(first['accuracy'][-1])} tasks, {split} accuracy. Data: {source}."
    if not is_as_published(first):
        note += " This is not a published protocol, so no published figure is shown."
    return Section(f"{first['benchmark']}, {scale} scale", note, rows, footnotes)


def sort_results(found: Mapping[Path, Results]) -> list[Section]:
    """Runs share a row only if all their settings and data are equal. A seed counts once."""

    def identity(path: Path) -> Hashable:
        return _tasks(found[path]), _row(found[path]), found[path]["seed"]

    runs = []
    for first, *repeats in _grouped(found, identity):
        runs.append(found[first])
        for path in repeats:
            warnings.warn(f"{path} repeats the run in {first}, and is left out.", stacklevel=2)
    sections = map(_section, _grouped(runs, _tasks))
    return sorted(sections, key=lambda section: (-len(section.rows), section.title))
