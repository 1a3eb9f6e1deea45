"""The flags of `jaxcl run`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from jaxcl._checks import check_choice, check_count, check_interval
from jaxcl.benchmarks import Dataset, read_dataset
from jaxcl.benchmarks.config import get_config
from jaxcl.benchmarks.presets import PRESETS
from jaxcl.benchmarks.protocols import BENCHMARKS, SCALES, SCENARIOS
from jaxcl.benchmarks.sources.forms import DEFAULT_IMAGE_SIZE
from jaxcl.methods import METHODS
from jaxcl.training.checkpoints import DEFAULT_INTERVAL


@dataclasses.dataclass(frozen=True)
class Request:
    """One run, as it was asked for. `read_own` reads the user's data, if they gave any."""

    benchmark: str
    method: str
    config: ConfigDict
    seed: int
    data_dir: Path
    download: bool
    read_own: Callable[[], Dataset] | None
    workdir: Path | None
    checkpoint_interval: float


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt()
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    string("benchmark", "demo", "One of those in `jaxcl list`.")
    string("dataset", None, "Your own data instead: an .npz file, a folder, or tfds:NAME.")
    string("scenario", "split", f"How tasks are made of it: {' or '.join(SCENARIOS)}.")
    string("channels", None, "Where its channels are, if that is unclear: first or last.")
    integer("image_size", DEFAULT_IMAGE_SIZE, "Its images are shrunk to at most this side.")
    string("method", "lmsp", f"One of {', '.join(METHODS)}.")
    string("preset", "tuned", f"The method's settings: {' or '.join(PRESETS)}.")
    string("scale", "full", f"The protocol: {' or '.join(SCALES)}. The first is the published one.")
    integer("seed", 0, "Draws the tasks, the weights and the batches.")
    integer("tasks", None, "The number of tasks, if not the benchmark's.")
    integer("epochs", None, "Epochs per task, if not the benchmark's.")
    string("data_dir", "data", "The folder with the benchmark's data.")
    flags.DEFINE_bool("download", False, "Fetch missing data from its publisher.", values)
    string("workdir", None, "The run's folder, if not runs/BENCHMARK-METHOD-HASH/seedN.")
    summary = "The seconds between checkpoints within a task."
    flags.DEFINE_float("checkpoint_interval", DEFAULT_INTERVAL, summary, flag_values=values)
    return values


def describe_flags() -> str:
    """One line for each flag."""
    values = _define_flags()
    shown = {name: "" if values[name].default is None else values[name].default for name in values}
    return "\n".join(f"  {f'--{name}={shown[name]}':<29}{values[name].help}" for name in values)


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


def _benchmark(values: flags.FlagValues) -> str:
    if values.dataset is None:
        for name in ("scenario", "channels", "image_size"):
            if values[name].present:
                raise ValueError(f"--{name} is for your own data, and needs --dataset.")
        check_choice("benchmark", values.benchmark, BENCHMARKS)
        return values.benchmark
    if values["benchmark"].present:
        raise ValueError("Give --benchmark or --dataset, not both.")
    if not values.dataset:
        raise ValueError("--dataset is empty. Give an .npz file, a folder, or tfds:NAME.")
    check_choice("scenario", values.scenario, SCENARIOS)
    check_choice("channels", values.channels or "last", ("first", "last"))
    check_count("image_size", values.image_size)
    return SCENARIOS[values.scenario]


def _parse_run(argv: list[str]) -> Request:
    # Which settings exist depends on the method, so the other flags are read first.
    values = _define_flags()
    values(argv, known_only=True)
    benchmark = _benchmark(values)
    config = get_config(benchmark, values.method, preset=values.preset, scale=values.scale)
    for name in ("tasks", "epochs"):
        if values[name].value is not None:
            config.protocol[name] = values[name].value

    settings = flatten_config(config)
    for argument in tuple(argv):
        name, _, value = argument.lstrip("-").partition("=")
        if argument.startswith("-") and name.split(".")[0] == "config" and name not in settings:
            raise ValueError(
                f"Unknown setting --{name} for {values.method}; choose from "
                f"{', '.join(setting.removeprefix('config.') for setting in settings)}."
            )
        # The config's own flags can set a number, but not unset one.
        if value == "None" and name.startswith("config.method."):
            config.method[name.removeprefix("config.method.")] = None
            argv.remove(argument)
    config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
    if stray := values(argv)[1:]:
        raise ValueError(f"Unexpected argument {stray[0]!r}. Flags look like --method=gpm.")
    check_interval("checkpoint_interval", values.checkpoint_interval, "[0, inf]")

    data_dir, output = _expand(values.data_dir), _expand(values.workdir or "runs")
    folder = values.dataset and _expand(values.dataset)
    if folder and folder.is_dir() and output.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{output} would be read as data. Give a --workdir outside --dataset.")
    read_own = values.dataset and functools.partial(
        read_dataset,
        values.dataset if values.dataset.startswith("tfds:") else folder,
        data_dir=data_dir,
        channels=values.channels or None,
        image_size=values.image_size,
    )
    return Request(
        benchmark=benchmark,
        method=values.method,
        config=values.config,
        seed=values.seed,
        data_dir=data_dir,
        download=values.download,
        read_own=read_own,
        workdir=output if values.workdir else None,
        checkpoint_interval=values.checkpoint_interval,
    )
