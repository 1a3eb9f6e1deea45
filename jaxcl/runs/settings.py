"""Holds all the settings of a run in one ml_collections config."""

import functools
import inspect
import json
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict, config_dict

from jaxcl._networks.custom import SUPPLIED
from jaxcl._utils.checks import check_choice, option_values
from jaxcl.benchmarks.presets import PRESETS, Settings
from jaxcl.benchmarks.protocols import SCALES, find_benchmark
from jaxcl.methods import METHODS
from jaxcl.runs.factories import Factory


def name_of(method: str | Factory) -> str:
    """Returns the name under which a run records its method."""
    return method if isinstance(method, str) else method.name


def _method_options(method: str, preset: Settings) -> dict[str, Any]:
    options = {}
    for name, parameter in inspect.signature(METHODS[method]).parameters.items():
        value, kinds = preset.get(name, parameter.default), typing.get_args(parameter.annotation)
        # A config's field keeps its type, and a tuple can hold one value or one for each layer.
        if any(typing.get_origin(kind) is Sequence for kind in kinds):
            value = tuple(option_values(value))
        options[name] = config_dict.placeholder(kinds[0]) if value is None else value
    return options


def get_config(
    benchmark: str,
    method: str | Factory,
    *,
    preset: str = "tuned",
    scale: str = "full",
    network: Factory | None = None,
) -> ConfigDict:
    """Returns a locked config with `protocol.*` and `method.*`, and `network.*` for a `network`."""
    if isinstance(method, str):
        check_choice("method", method, METHODS)
    check_choice("preset", preset, PRESETS)
    check_choice("scale", scale, SCALES)
    chosen = find_benchmark(benchmark)
    settings = chosen.options(preset, scale, name_of(method))
    has_network = network is not None
    protocol = dict(chosen.protocol(scale, name_of(method), preset=preset, own_network=has_network))
    protocol["epochs"] = protocol["epochs"] or config_dict.placeholder(int)
    own = {} if network is None else {"network": network.options(supplied=SUPPLIED)}
    if network is not None:
        # A preset's values for each layer are for the benchmark's own network.
        settings = {name: v for name, v in settings.items() if not isinstance(v, tuple)}
    options = _method_options(method, settings) if isinstance(method, str) else method.options()
    return ConfigDict({"protocol": protocol, **own, "method": options}).lock()


def as_json(config: ConfigDict) -> dict[str, Any]:
    """Returns the config as JSON data, in the form in which a results file stores it."""
    # JSON has no infinity, so that becomes text.
    return json.loads(json.dumps(config.to_dict()), parse_constant=str)


def from_json(settings: Any) -> Any:
    """Returns settings from `as_json` with their infinities as numbers again."""
    return jax.tree.map(lambda v: float(v) if v in ("Infinity", "-Infinity") else v, settings)


def comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns settings as JSON data in which each option is a list, so that 3 equals (3,)."""
    options = {name: option_values(value) for name, value in settings["method"].items()}
    return json.loads(json.dumps({**settings, "method": options}))


def flatten_settings(settings: Any) -> dict[str, Any]:
    """Returns a config, or its JSON data, as {"GROUP.NAME": value}."""
    groups = [group for group in ("network", "method", "protocol") if group in settings]
    return {f"{g}.{name}": value for g in groups for name, value in settings[g].items()}


def scale_of(benchmark: str, method: str, config: ConfigDict) -> str:
    """Returns the scale whose protocol the config has, or "custom" if there is none."""
    protocol = {**config.protocol.to_dict(), "evaluate_on": "test"}
    at = functools.partial(find_benchmark(benchmark).protocol, own_network="network" in config)
    found = (s for s in SCALES for preset in PRESETS if at(s, method, preset=preset) == protocol)
    return next(found, "custom")
