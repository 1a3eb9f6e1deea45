"""All the settings of a run, as one ml_collections config."""

import dataclasses
import hashlib
import inspect
import json
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxcl._checks import check_choice
from jaxcl.benchmarks.protocols import BENCHMARKS, PRESETS
from jaxcl.layers.layout import option_values
from jaxcl.methods import METHODS


def get_config(benchmark: str, method: str, *, preset: str = "tuned") -> ConfigDict:
    """The settings of a method on a benchmark: `protocol.*` and `method.*`. No key can be added."""
    check_choice("benchmark", benchmark, BENCHMARKS)
    check_choice("method", method, METHODS)
    check_choice("preset", preset, PRESETS)
    chosen = BENCHMARKS[benchmark]
    parameters = inspect.signature(METHODS[method]).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    protocol = {"tasks": chosen.tasks, **dataclasses.asdict(chosen.schedule), "evaluate_on": "test"}
    options = {**defaults, **chosen.presets[preset].get(method, {})}
    for name, parameter in parameters.items():
        # A config's field keeps its type, and a tuple can hold one value or one for each layer.
        if any(
            typing.get_origin(kind) is Sequence for kind in typing.get_args(parameter.annotation)
        ):
            options[name] = tuple(option_values(options[name]))
    return ConfigDict({"protocol": protocol, "method": options}).lock()


def as_json(config: ConfigDict) -> dict[str, Any]:
    """The config as it reads back from a results file."""
    return json.loads(json.dumps(config.to_dict()))


def default_workdir(root: Path, benchmark: str, method: str, config: ConfigDict, seed: int) -> Path:
    """ROOT/BENCHMARK-METHOD-HASH/seedN, where runs with the same settings share the hash."""
    digest = hashlib.sha256(json.dumps(as_json(config), sort_keys=True).encode()).hexdigest()
    return root / f"{benchmark}-{method}-{digest[:8]}" / f"seed{seed}"
