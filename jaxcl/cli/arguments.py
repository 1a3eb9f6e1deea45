"""Parses the arguments of `jaxcl run` and `jaxcl report`."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags
from ml_collections import ConfigDict

from jaxcl._data.dataset import Dataset
from jaxcl._scenarios.scenario import check_seed
from jaxcl._utils.checks import check_choice, check_count, check_interval
from jaxcl._utils.files import local_path
from jaxcl.benchmarks import read_dataset
from jaxcl.benchmarks.protocols import BENCHMARKS, SCENARIOS, find_benchmark
from jaxcl.cli.config_files import read_config_file
from jaxcl.cli.flag_sets import common_flags, expand, report_flags, run_flags, warn_of_repeats
from jaxcl.cli.jax_setup import Cluster, default_cache
from jaxcl.cli.settings import apply_settings, parse_settings
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.reporting.documents import FORMATS, Format
from jaxcl.runs.execution import Run
from jaxcl.runs.factories import Factory, import_factory
from jaxcl.runs.logs import import_summary_writer
from jaxcl.runs.preparation import prepare_run
from jaxcl.runs.settings import get_config

# {a flag: the flags of an earlier file that it overrides besides itself}
_REPLACES = {
    "seed": ("seeds",),
    "seeds": ("seed",),
    "dataset": ("benchmark",),
    "benchmark": ("dataset", "scenario", "channels", "image_size"),
}


class Request(NamedTuple):
    """The parsed flags of `jaxcl run`.

    Attributes:
        values: The value of each flag.
        config: The settings of the protocol, the method and the network.
        prepare: Takes `seed=`, reads the data, and returns that seed's run.
        seeds: The folder of each seed, or None for the default folder.
        cluster: The processes that share the run, if there are several.
    """

    values: flags.FlagValues
    config: ConfigDict
    prepare: Callable[..., Run]
    seeds: Mapping[int, Path | None]
    cluster: Cluster | None


def parse_common(arguments: Sequence[str]) -> tuple[bool, list[str]]:
    """Returns the value of `--traceback`, and all the other arguments."""
    values = common_flags()
    _, *others = values(["jaxcl", *arguments], known_only=True)
    return values.traceback, others


def parse_report(arguments: Sequence[str]) -> tuple[list[Path], Path, Format]:
    """Parses the arguments after `jaxcl report` into the runs' folders, a file and its format."""
    values = report_flags()
    _, *folders = values(["jaxcl", *arguments])
    warn_of_repeats(values)
    if not folders:
        raise InputError("Name the folders that hold the runs, as in `jaxcl report runs`.")
    if values.format is not None:
        check_choice("format", values.format, FORMATS)
    forms = [FORMATS[values.format]] if values.format else list(FORMATS.values())
    output = f"report{forms[0].suffixes[0]}" if values.output is None else values.output
    if not (fitting := [form for form in forms if output.lower().endswith(form.suffixes)]):
        suffixes = " or ".join(form.suffixes[0] for form in forms)
        raise InputError(f"--output must end in {suffixes}, got {output!r}.")
    paths = [expand("A run's folder", folder) for folder in folders]
    return paths, expand("--output", output), fitting[0]


def _apply_config_files(values: flags.FlagValues) -> dict[str, Any]:
    """Sets the flags of each `--config=FILE` that nothing later sets. Returns their settings."""
    settings: dict[str, Any] = {}
    for file in reversed(values.config or []):
        later = [name for name in values if values[name].present]
        later += [other for name in later for other in _REPLACES.get(name, ())]
        for name, value in read_config_file(expand("--config", file), values).items():
            if name.startswith("config."):
                settings.setdefault(name, value)
            elif name not in later:
                values[name].parse(value)
    return settings


def _benchmark(values: flags.FlagValues) -> str:
    if values.dataset is None:
        for name in ("scenario", "channels", "image_size"):
            if values[name].present:
                raise InputError(f"--{name} is for your own data, and needs --dataset.")
        check_choice("benchmark", values.benchmark, BENCHMARKS)
        return values.benchmark
    if values["benchmark"].present:
        raise InputError("Give --benchmark or --dataset, not both.")
    if not all(values.dataset):
        raise InputError("--dataset is empty. Give an .npz file, a folder, or tfds:NAME.")
    check_choice("scenario", values.scenario, SCENARIOS)
    if len(values.dataset) > 1 and values.scenario != "domains":
        raise InputError(
            f"--scenario={values.scenario} takes one --dataset. To make a task of each, give "
            "--scenario=domains."
        )
    check_choice("channels", values.channels or "last", ("first", "last"))
    check_count("image_size", values.image_size)
    return SCENARIOS[values.scenario]


def _seeds(values: flags.FlagValues, workdir: Path | None) -> dict[int, Path | None]:
    if values.seeds is None:
        return {values.seed: workdir}
    if values["seed"].present:
        raise InputError("Give --seed or --seeds, not both.")
    return {seed: workdir and workdir / f"seed{seed}" for seed in parse_seeds(values.seeds)}


def parse_seeds(text: str) -> list[int]:
    """Parses a comma-separated list of seeds, such as "0,1,2"."""
    parts = [part.strip() for part in text.split(",")]
    if not all(map(str.isdecimal, parts)) or len(set(map(int, parts))) < len(parts):
        raise InputError(f"--seeds must be different whole numbers, as in 0,1,2; got {text!r}.")
    for part in parts:
        check_seed(int(part))
    return list(map(int, parts))


def _cluster(values: flags.FlagValues) -> Cluster | None:
    cluster = Cluster(values.coordinator, values.processes, values.process_id)
    if cluster in (Cluster(), Cluster("auto")):
        return Cluster() if values.coordinator else None
    if None in cluster or not re.fullmatch(r".+:\d{1,5}", values.coordinator):
        raise InputError(
            "Give --coordinator=auto alone, or --coordinator=HOST:PORT with --processes and "
            "--process_id."
        )
    check_count("processes", values.processes)
    check_interval("process_id", values.process_id, f"[0, {values.processes})")
    return cluster


def _warn_if_given(values: flags.FlagValues, name: str, reason: str) -> None:
    if values[name].present:
        JaxclWarning.emit(f"--{name} has no effect here: {reason}.")


def _warn_of_idle_flags(values: flags.FlagValues, benchmark: str) -> None:
    """Warns of each flag that is given, but that the other flags leave without an effect."""
    sources = values.dataset or []
    reads_benchmark = not sources and values.benchmark != "demo"
    if not reads_benchmark:
        _warn_if_given(values, "download", "only a benchmark's files are downloaded")
    if not (reads_benchmark or any(source.startswith("tfds:") for source in sources)):
        _warn_if_given(values, "data_dir", "it is for a benchmark's files, and for tfds:NAME")
    if ":" in values.method:
        _warn_if_given(values, "preset", "your own method has no presets")
    elif values.preset != "tuned":
        options = functools.partial(get_config, benchmark, values.method)
        if options(preset=values.preset).method == options().method:
            _warn_if_given(values, "preset", f"{values.method} has the same options by default")
    if not values.workdir:
        _warn_if_given(values, "workdir", "it is empty, so the default folder is used")


def _data_reader(
    values: flags.FlagValues, *, data_dir: Path, output: Path
) -> Callable[[], list[Dataset]] | None:
    if values.dataset is None:
        return None
    sources = [s if s.startswith("tfds:") else expand("--dataset", s) for s in values.dataset]
    for folder in (Path(source) for source in sources):
        if folder.is_dir() and output.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{output} would be read as data. Give a --workdir outside --dataset.")
    read = functools.partial(
        read_dataset,
        data_dir=data_dir,
        channels=values.channels or None,
        image_size=values.image_size,
    )

    def read_all() -> list[Dataset]:
        datasets = list(map(read, sources))
        if all(len(dataset.input_form.shape) == 1 for dataset in datasets):
            for name in ("channels", "image_size"):
                _warn_if_given(values, name, "the examples are feature vectors")
        return datasets

    return read_all


def parse_run(arguments: Sequence[str]) -> Request:
    """Parses the arguments after `jaxcl run`. Raises `flags.Error` or `InputError` if invalid."""
    values, argv = run_flags(), ["jaxcl", *arguments]
    # Which settings exist depends on the method, so the other flags are read first.
    values(argv, known_only=True)
    from_files = _apply_config_files(values)
    benchmark = _benchmark(values)
    if not values["method"].present:
        values["method"].value = find_benchmark(benchmark).default_method
    method: str | Factory = values.method
    if ":" in values.method:
        method = import_factory("--method", values.method)
    network = None if values.network is None else import_factory("--network", values.network)
    config = get_config(
        benchmark, method, preset=values.preset, scale=values.scale, network=network
    )
    own = ("network", "method") if isinstance(method, Factory) else ("network",)
    apply_settings(config, from_files | parse_settings(config, argv), method=values.method, own=own)
    check_interval("checkpoint_interval", values.checkpoint_interval, "[0, inf]")
    if values.tensorboard:
        import_summary_writer()

    data_dir = expand("--data_dir", values.data_dir)
    output = expand("--workdir", values.workdir or "runs")
    prepare = functools.partial(
        prepare_run,
        benchmark,
        method,
        config,
        data_dir=data_dir,
        download=values.download,
        read_user_data=_data_reader(values, data_dir=data_dir, output=output),
        network=network,
        allow_task_id=values.allow_task_id,
    )
    if not values["compilation_cache"].present:
        values["compilation_cache"].value = default_cache()
    elif values.compilation_cache != default_cache():  # JAX's own folder may be remote.
        local_path("--compilation_cache", values.compilation_cache)
    _warn_of_idle_flags(values, benchmark)
    seeds = _seeds(values, output if values.workdir else None)
    return Request(values, config, prepare, seeds, _cluster(values))
