"""The flags of `jaxcl run`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from jaxcl.benchmarks.config import default_workdir, get_config
from jaxcl.benchmarks.presets import PRESETS
from jaxcl.benchmarks.protocols import SCALES
from jaxcl.methods import METHODS


@dataclasses.dataclass(frozen=True)
class Request:
    """One run, as it was asked for."""

    benchmark: str
    method: str
    config: ConfigDict
    seed: int
    data_dir: Path
    download: bool
    workdir: Path


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt()
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    string("benchmark", "demo", "One of those in `jaxcl list`.")
    string("method", "lmsp", f"One of {', '.join(METHODS)}.")
    string("preset", "tuned", f"The method's settings: {' or '.join(PRESETS)}.")
    string("scale", "full", f"The protocol: {' or '.join(SCALES)}. The first is the published one.")
    integer("seed", 0, "Draws the tasks, the weights and the batches.")
    integer("tasks", None, "The number of tasks, if not the benchmark's.")
    integer("epochs", None, "Epochs per task, if not the benchmark's.")
    string("data_dir", "data", "The folder with the benchmark's data.")
    flags.DEFINE_bool("download", False, "Fetch missing data from its publisher.", values)
    string("workdir", None, "The folder for results, if not runs/BENCHMARK-METHOD-HASH/seedN.")
    return values


def describe_flags() -> str:
    """One line for each flag."""
    values = _define_flags()
    shown = {name: "" if values[name].default is None else values[name].default for name in values}
    return "\n".join(f"  {f'--{name}={shown[name]}':<19}{values[name].help}" for name in values)


def flatten_config(config: ConfigDict) -> Mapping[str, Any]:
    """{flag name: value} for every setting."""
    return {
        f"config.{group}.{name}": value
        for group, settings in config.items()
        for name, value in settings.items()
    }


def parse_run(arguments: Sequence[str]) -> Request:
    """Reads the arguments after `jaxcl run`.

    Raises:
        ValueError: For an unknown flag or name, or a value of the wrong type.
    """
    try:
        return _parse_run(["jaxcl", *arguments])
    except flags.Error as error:
        raise ValueError(str(error)) from error


def _expand(path: str | Path) -> Path:
    """Expands the "~" that a shell leaves in `--flag=~/folder`."""
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise ValueError(f"The home folder in {path} is unknown.") from error


def _parse_run(argv: list[str]) -> Request:
    # Which settings exist depends on the method, so the other flags are read first.
    values = _define_flags()
    values(argv, known_only=True)
    config = get_config(values.benchmark, values.method, preset=values.preset, scale=values.scale)
    for name in ("tasks", "epochs"):
        if values[name].value is not None:
            config.protocol[name] = values[name].value

    settings = flatten_config(config)
    for argument in argv:
        name = argument.lstrip("-").partition("=")[0]
        if argument.startswith("-") and name.split(".")[0] == "config" and name not in settings:
            raise ValueError(
                f"Unknown setting --{name} for {values.method}; choose from "
                f"{', '.join(setting.removeprefix('config.') for setting in settings)}."
            )
    config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
    if stray := values(argv)[1:]:
        raise ValueError(f"Unexpected argument {stray[0]!r}. Flags look like --method=gpm.")

    run = values.benchmark, values.method, values.config, values.seed
    workdir = Path(values.workdir) if values.workdir else default_workdir(Path("runs"), *run)
    return Request(*run, _expand(values.data_dir), values.download, _expand(workdir))
