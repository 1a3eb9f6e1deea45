"""Tells one run from another, in a way that no change of jaxcl's defaults can affect.

A stored run does not state the settings that were added after it. `unstated_settings.json` gives
the value that each setting has in such a run, and a folder's name leaves out those values. So add
an entry for each new setting, with the value that behaves as before, and never change one.
"""

import hashlib
import importlib.resources
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxcl._utils.pytrees import as_tuples
from jaxcl.benchmarks.definition import split_protocol
from jaxcl.benchmarks.protocols import BENCHMARKS
from jaxcl.runs.settings import comparable, from_json
from jaxcl.training.schedule import Schedule

# With fewer steps, new classes do not overtake old ones. Stored runs depend on this number.
MIN_STEPS = 300
_UNSTATED = json.loads(
    importlib.resources.files(__package__).joinpath("unstated_settings.json").read_bytes()
)


def _unstated(run: Mapping[str, Any]) -> dict[str, Any]:
    names = {"protocol": run["benchmark"], "method": run["method"]}
    return {group: _UNSTATED[group].get(name, {}) for group, name in names.items()}


def completed(run: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's identity or results with the settings that it does not state."""
    groups = {group: values | run["config"][group] for group, values in _unstated(run).items()}
    return {**run, "config": {**run["config"], **groups}}


def schedule_of(protocol: Mapping[str, Any]) -> Schedule:
    """Returns the schedule of a run's protocol."""
    settings = _UNSTATED["schedule"] | split_protocol(protocol)[0]
    settings |= {"epochs": 5, "min_steps": MIN_STEPS} if settings["epochs"] is None else {}
    return Schedule(**{name: as_tuples(value) for name, value in settings.items()})


def settings_of(run: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that distinguish a run from any other, from its identity or results."""
    names = ["benchmark", "method", "seed", "data_checksum"]
    names += [name for name in ("network", "code_checksum", "jax_settings") if name in run]
    return {**{name: run[name] for name in names}, "config": comparable(run["config"])}


def assumed_settings(run: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what to assume where a folder's `settings_of` lack something that this run's have."""
    return {"jax_settings": run.get("jax_settings"), "config": comparable(_unstated(run))}


def default_workdir(root: Path, run: Mapping[str, Any]) -> Path:
    """Returns ROOT/BENCHMARK-METHOD-HASH/seedN. The hash covers a user's own data and code too."""
    unstated = {"network": {}, **comparable(_unstated(run))}
    stated = {
        group: {name: v for name, v in settings.items() if (name, v) not in unstated[group].items()}
        for group, settings in comparable(from_json(run["config"])).items()
    }
    text = json.dumps(stated, sort_keys=True)
    text += "" if run["benchmark"] in BENCHMARKS else run["data_checksum"]
    text += json.dumps([run.get("network"), run["code_checksum"]]) if "code_checksum" in run else ""
    name = f"{run['benchmark']}-{run['method'].replace(':', '.')}"
    return root / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}" / f"seed{run['seed']}"
