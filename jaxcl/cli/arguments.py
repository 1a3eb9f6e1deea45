"""Defines and parses the flags of `jaxcl run` and `jaxcl report`."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from jaxcl._data.forms import DEFAULT_IMAGE_SIZE
from jaxcl._driver.config import flatten_settings, get_config
from jaxcl._driver.preparation import Run, prepare_run
from jaxcl._utils.checks import check_choice, check_count, check_interval
from jaxcl._utils.files import local_path
from jaxcl.benchmarks import read_dataset
from jaxcl.benchmarks.presets import PRESETS
from jaxcl.benchmarks.protocols import BENCHMARKS, SCALES, SCENARIOS
from jaxcl.benchmarks.seeding import check_seed
from jaxcl.cli.jax_setup import Cluster, default_cache
from jaxcl.methods import METHODS
from jaxcl.training.checkpoints.folder import DEFAULT_INTERVAL


@dataclasses.dataclass(frozen=True)
class Request:
    """The parsed flags of `jaxcl run`. Fields that are not described here hold their flag's value.

    Attributes:
        prepare: Takes `seed=`, reads the data, and returns that seed's run.
        seeds: The folder of each seed, or None for the default folder.
    """

    config: ConfigDict
    preset: str
    prepare: Callable[..., Run]
    seeds: Mapping[int, Path | None]
    checkpoint_interval: float
    compilation_cache: str
    parallel: bool
    cluster: Cluster | None


def _common_flags() -> flags.FlagValues:
    """Returns a new set of flags, with those that every subcommand takes."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    flags.DEFINE_bool("traceback", False, "Show the traceback of an unexpected error.", values)
    return values


def parse_common(arguments: Sequence[str]) -> tuple[bool, list[str]]:
    """Returns the value of `--traceback`, and all the other arguments."""
    values = _common_flags()
    _, *others = values(["jaxcl", *arguments], known_only=True)
    return values.traceback, others


def _run_flags() -> flags.FlagValues:
    values = _common_flags()
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    string("benchmark", "demo", "One of the benchmarks that `jaxcl list` shows.")
    string("dataset", None, "Your own data instead: an .npz file, a folder, or tfds:NAME.")
    string("scenario", "split", f"How your data is divided into tasks: {' or '.join(SCENARIOS)}.")
    string("channels", None, "Your images' channel axis, if it is ambiguous: first or last.")
    integer("image_size", DEFAULT_IMAGE_SIZE, "Your images are shrunk to at most this side.")
    string("method", "lmsp", f"One of {', '.join(METHODS)}.")
    string("preset", "tuned", f"The method's settings: {', '.join(PRESETS)}.")
    string("scale", "full", f"The protocol: {' or '.join(SCALES)}. The first is the published one.")
    integer("seed", 0, "The seed of the tasks, the initial weights and the order of batches.")
    string("seeds", None, "Several seeds instead, as in 0,1,2. Each runs in WORKDIR/seedN.")
    integer("tasks", None, "The number of tasks, if not the benchmark's.")
    integer("epochs", None, "Epochs per task, if not the benchmark's.")
    string("data_dir", "data", "The folder with the benchmark's data.")
    flags.DEFINE_bool("download", False, "Fetch missing data from its publisher.", values)
    string("workdir", None, "The run's folder, if not runs/BENCHMARK-METHOD-HASH/seedN.")
    summary = "The seconds between checkpoints within a task."
    flags.DEFINE_float("checkpoint_interval", DEFAULT_INTERVAL, summary, flag_values=values)
    summary = "The folder for compiled code, if not ~/.cache/jaxcl/compiled. Empty turns it off."
    string("compilation_cache", None, summary)
    flags.DEFINE_bool("parallel", False, "Shard batches and anchors across all devices.", values)
    string("coordinator", None, "For several hosts: the first host's HOST:PORT, or auto.")
    integer("processes", None, "The number of processes, with --coordinator=HOST:PORT.")
    integer("process_id", None, "The index of this process, from 0.")
    return values


def describe_flags() -> str:
    """Returns a line of help for each flag of `jaxcl run`."""
    values = _run_flags()
    shown = {name: "" if values[name].default is None else values[name].default for name in values}
    return "\n".join(f"  {f'--{name}={shown[name]}':<29}{values[name].help}" for name in values)


def parse_report(arguments: Sequence[str]) -> tuple[list[Path], Path]:
    """Parses the arguments after `jaxcl report` into the runs' folders and the file to write."""
    values = _common_flags()
    flags.DEFINE_string("output", "report.html", "The HTML file to write.", values)
    _, *folders = values(["jaxcl", *arguments])
    if not folders:
        raise ValueError("Name the folders that hold the runs, as in `jaxcl report runs`.")
    if not values.output.lower().endswith((".html", ".htm")):
        raise ValueError(f"--output must end in .html, got {values.output!r}.")
    return [_expand("A run's folder", folder) for folder in folders], _expand(
        "--output", values.output
    )


def _expand(name: str, path: str) -> Path:
    """Expands the "~" that a shell leaves in `--flag=~/folder`, and refuses a URL."""
    try:
        return local_path(name, path).expanduser()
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


def _seeds(values: flags.FlagValues, workdir: Path | None) -> dict[int, Path | None]:
    if values.seeds is None:
        return {values.seed: workdir}
    if values["seed"].present:
        raise ValueError("Give --seed or --seeds, not both.")
    return {seed: workdir and workdir / f"seed{seed}" for seed in parse_seeds(values.seeds)}


def parse_seeds(text: str) -> list[int]:
    """Parses a comma-separated list of seeds, such as "0,1,2"."""
    parts = [part.strip() for part in text.split(",")]
    if not all(map(str.isdecimal, parts)) or len(set(map(int, parts))) < len(parts):
        raise ValueError(f"--seeds must be different whole numbers, as in 0,1,2; got {text!r}.")
    for part in parts:
        check_seed(int(part))
    return list(map(int, parts))


def _cluster(values: flags.FlagValues) -> Cluster | None:
    cluster = Cluster(values.coordinator, values.processes, values.process_id)
    if cluster in (Cluster(), Cluster("auto")):
        return Cluster() if values.coordinator else None
    if None in cluster or not re.fullmatch(r".+:\d{1,5}", values.coordinator):
        raise ValueError(
            "Give --coordinator=auto alone, or --coordinator=HOST:PORT with --processes and "
            "--process_id."
        )
    check_count("processes", values.processes)
    check_interval("process_id", values.process_id, f"[0, {values.processes})")
    return cluster


def parse_run(arguments: Sequence[str]) -> Request:
    """Parses the arguments after `jaxcl run`. Raises `flags.Error` or `ValueError` if invalid."""
    # Which settings exist depends on the method, so the other flags are read first.
    values, argv = _run_flags(), ["jaxcl", *arguments]
    values(argv, known_only=True)
    benchmark = _benchmark(values)
    config = get_config(benchmark, values.method, preset=values.preset, scale=values.scale)
    for name in ("tasks", "epochs"):
        if values[name].value is not None:
            config.protocol[name] = values[name].value

    settings = flatten_settings(config)
    for argument in tuple(argv):
        name, _, value = argument.lstrip("-").partition("=")
        prefix, _, setting = name.partition(".")
        if argument.startswith("-") and prefix == "config" and setting not in settings:
            raise ValueError(
                f"Unknown setting --{name} for {values.method}; choose from {', '.join(settings)}."
            )
        # The flags of ml_collections can set a number, but cannot set it to None.
        if value == "None" and name.startswith("config.method."):
            config.method[name.removeprefix("config.method.")] = None
            argv.remove(argument)
    config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
    if stray := values(argv)[1:]:
        raise ValueError(f"Unexpected argument {stray[0]!r}. Flags look like --method=gpm.")
    check_interval("checkpoint_interval", values.checkpoint_interval, "[0, inf]")

    data_dir = _expand("--data_dir", values.data_dir)
    output = _expand("--workdir", values.workdir or "runs")
    folder = values.dataset and _expand("--dataset", values.dataset)
    if folder and folder.is_dir() and output.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{output} would be read as data. Give a --workdir outside --dataset.")
    read_user_data = values.dataset and functools.partial(
        read_dataset,
        values.dataset if values.dataset.startswith("tfds:") else folder,
        data_dir=data_dir,
        channels=values.channels or None,
        image_size=values.image_size,
    )
    data = {"data_dir": data_dir, "download": values.download, "read_user_data": read_user_data}
    cache = values.compilation_cache
    if cache and cache != default_cache():  # JAX's own folder may be remote.
        local_path("--compilation_cache", cache)
    return Request(
        config=values.config,
        preset=values.preset,
        prepare=functools.partial(prepare_run, benchmark, values.method, values.config, **data),
        seeds=_seeds(values, output if values.workdir else None),
        checkpoint_interval=values.checkpoint_interval,
        compilation_cache=default_cache() if cache is None else cache,
        parallel=values.parallel or values.coordinator is not None,
        cluster=_cluster(values),
    )
