"""All the settings of a run, as one ml_collections config."""

import hashlib
import inspect
import json
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, config_dict

from jaxcl._utils.checks import check_choice, option_values
from jaxcl.benchmarks.presets import PRESETS
from jaxcl.benchmarks.protocols import SCALES, find_benchmark
from jaxcl.methods import METHODS


def get_config(
    benchmark: str, method: str, *, preset: str = "tuned", scale: str = "full"
) -> ConfigDict:
    """The settings of a method on a benchmark: `protocol.*` and `method.*`. No key can be added."""
    check_choice("method", method, METHODS)
    check_choice("preset", preset, PRESETS)
    check_choice("scale", scale, SCALES)
    chosen, options = find_benchmark(benchmark), {}
    for name, parameter in inspect.signature(METHODS[method]).parameters.items():
        value = chosen.presets[preset].get(method, {}).get(name, parameter.default)
        kinds = typing.get_args(parameter.annotation)
        # A config's field keeps its type, and a tuple can hold one value or one for each layer.
        if any(typing.get_origin(kind) is Sequence for kind in kinds):
            value = tuple(option_values(value))
        options[name] = config_dict.placeholder(kinds[0]) if value is None else value
    return ConfigDict({"protocol": dict(chosen.protocol(scale, method)), "method": options}).lock()


def as_json(config: ConfigDict) -> dict[str, Any]:
    """The config as it reads back from a results file."""
    return json.loads(json.dumps(config.to_dict()))


def method_defaults(method: str) -> dict[str, Any]:
    """A method's options where no preset sets them."""
    parameters = inspect.signature(METHODS[method]).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config as JSON, in which one value for all layers is a list of one."""
    options = {name: option_values(value) for name, value in settings["method"].items()}
    return json.loads(json.dumps({"protocol": settings["protocol"], "method": options}))


def _distinctive(method: str, config: ConfigDict) -> dict[str, Any]:
    """The config less the method's defaults, so that adding an option does not change it."""
    settings = comparable(config.to_dict())
    defaults = comparable({"protocol": {}, "method": method_defaults(method)})["method"]
    changed = {
        name: values for name, values in settings["method"].items() if values != defaults.get(name)
    }
    return {**settings, "method": changed}


def scale_of(benchmark: str, method: str, config: ConfigDict) -> str:
    """The scale whose protocol a config has, or "custom"."""
    protocol = {**config.protocol.to_dict(), "evaluate_on": "test"}
    return next(
        (s for s in SCALES if find_benchmark(benchmark).protocol(s, method) == protocol), "custom"
    )


def default_workdir(
    root: Path, benchmark: str, method: str, config: ConfigDict, seed: int, *, data: str = ""
) -> Path:
    """ROOT/BENCHMARK-METHOD-HASH/seedN, with a hash of the settings and of `data`."""
    settings = json.dumps(_distinctive(method, config), sort_keys=True)
    digest = hashlib.sha256((settings + data).encode()).hexdigest()
    return root / f"{benchmark}-{method}-{digest[:8]}" / f"seed{seed}"
