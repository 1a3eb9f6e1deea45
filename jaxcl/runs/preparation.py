"""Prepares a run of one method on one benchmark, or on the user's own data."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxcl._data.dataset import Dataset
from jaxcl._data.published.catalog import CATALOG
from jaxcl._data.published.loading import load_dataset
from jaxcl._networks.custom import SUPPLIED, NetworkFactory
from jaxcl._scenarios.scenario import run_keys
from jaxcl._utils.pytrees import PyTree
from jaxcl.benchmarks.definition import split_protocol
from jaxcl.benchmarks.protocols import find_benchmark
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.methods import METHODS, Method, Task
from jaxcl.runs.execution import Run
from jaxcl.runs.factories import Factory
from jaxcl.runs.identity import schedule_of
from jaxcl.runs.jax_settings import current_jax_settings
from jaxcl.runs.settings import as_json, name_of, scale_of
from jaxcl.training.task_id import check_task_id, depends_on_batch


def _has_unofficial_size(name: str, dataset: Dataset) -> bool:
    counts = len(dataset.train.labels), len(dataset.test.labels)
    return name in CATALOG and counts != CATALOG[name].spec.counts


def _load(name: str, data_dir: Path, *, download: bool, may_skip: bool) -> Dataset:
    try:
        return load_dataset(name, data_dir, download=download)
    except FileNotFoundError as error:
        if not may_skip:
            raise
        advice = f"To learn only the other data sets, add {name} to --config.protocol.without."
        raise FileNotFoundError(f"{error} {advice}") from error


def build_method(method: str | Factory, options: Mapping[str, Any]) -> Method:
    """Calls the factory of one of jaxcl's methods, or of the user's, with its options."""
    if isinstance(method, str):
        return METHODS[method](**options)
    if not isinstance(built := method.with_options(options, group="method")(), Method):
        raise InputError(f"{method.name} returned a {type(built).__name__}, not a methods.Method.")
    return built


def bind_network(network: Factory | None, config: Mapping[str, Any]) -> NetworkFactory:
    """Returns the factory of the user's network, if there is one, with its options bound."""
    return network and network.with_options(config["network"], group="network", supplied=SUPPLIED)


def _describe_own_code(method: str | Factory, network: Factory | None) -> dict[str, Any]:
    parts = {"method": method, "network": network}
    checksums = {name: part.checksum for name, part in parts.items() if isinstance(part, Factory)}
    named = {"network": network.name} if network else {}
    return {**named, "code_checksum": checksums} if checksums else {}


def _own_statistics(params: PyTree, task: Task) -> str:
    """Returns the statistics by which the user's network normalises at test time."""
    if depends_on_batch(params, task):
        return "batch"
    return "running" if "batch_stats" in params else "none"


def prepare_run(
    benchmark: str,
    method: str | Factory,
    config: ConfigDict,
    *,
    seed: int,
    data_dir: Path,
    download: bool = False,
    read_user_data: Callable[[], Sequence[Dataset]] | None = None,
    network: Factory | None = None,
    allow_task_id: bool = False,
) -> Run:
    """Checks the settings and reads the data, so that no mistake shows only after training.

    A seed gives every method the same tasks, initial weights and order of batches. If
    `read_user_data` is given, it supplies the data in place of the benchmark's data sets.
    """
    definition, (keys, train_key) = find_benchmark(benchmark), run_keys(seed)
    protocol = config.protocol.to_dict()
    schedule, (_, settings) = schedule_of(protocol), split_protocol(protocol)
    name, built_method = name_of(method), build_method(method, config.method.to_dict())
    allow = definition.gives_task_id or allow_task_id
    check_task_id(built_method, [], params=None, allow=allow)  # Before the data is read.
    factory = bind_network(network, config.to_dict())

    names = definition.chosen_datasets(settings)
    may_skip = "without" in settings
    datasets = [_load(each, data_dir, download=download, may_skip=may_skip) for each in names]
    if read_user_data is not None:
        datasets = list(read_user_data())
    stream = definition.stream(keys, datasets, factory=factory, **settings)
    first = stream.tasks[0]()
    built_method.init(stream.params, first.train)
    statistics = (
        _own_statistics(stream.params, first.train) if network else definition.test_statistics
    )
    tested = stream.params if len(stream.tasks) > 1 else None
    needs_task_id = check_task_id(built_method, [first.evaluation], params=tested, allow=allow)
    if allow_task_id and (definition.gives_task_id or not needs_task_id):
        reason = (
            "the scenario allows it already" if definition.gives_task_id else "nothing needs it"
        )
        JaxclWarning.emit(f"--allow_task_id has no effect here: {reason}.")
    identity = {
        "benchmark": benchmark,
        "method": name,
        **_describe_own_code(method, network),
        "seed": seed,
        "config": as_json(config),
        "scale": scale_of(benchmark, name, config),
        "needs_task_id": needs_task_id,
        "test_statistics": statistics,
        "data_source": "; ".join(dataset.source for dataset in datasets),
        "unofficial_size": any(map(_has_unofficial_size, names, datasets)),
        "data_checksum": "-".join(dataset.fingerprint for dataset in datasets),
        "jax_settings": current_jax_settings(),
        **({"choices": list(stream.choices)} if stream.choices else {}),
    }
    return Run(identity, train_key, built_method, stream, schedule)
