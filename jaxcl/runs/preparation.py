"""Prepares a run of one method on one benchmark, or on the user's own data."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxcl._data.dataset import Dataset
from jaxcl._data.published.catalog import CATALOG
from jaxcl._data.published.loading import load_dataset
from jaxcl._networks.custom import SUPPLIED, NetworkFactory
from jaxcl._scenarios.scenario import Stream
from jaxcl._scenarios.split import Split
from jaxcl._scenarios.task_free import accuracy_without_task_id, classes_differ
from jaxcl._utils.pytrees import PyTree
from jaxcl.benchmarks.definition import chosen_datasets
from jaxcl.benchmarks.protocols import find_benchmark
from jaxcl.benchmarks.streams import run_keys, split_protocol
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.methods import METHODS, Method, Task
from jaxcl.runs.factories import Factory
from jaxcl.runs.jax_settings import current_jax_settings
from jaxcl.runs.results import FILE_NAME, summarize
from jaxcl.runs.settings import as_json, comparable, method_defaults, name_of, scale_of
from jaxcl.runs.stored_scenario import notes_of
from jaxcl.training.checkpoints.comparison import check_same_settings
from jaxcl.training.checkpoints.folder import DEFAULT_INTERVAL, Checkpoints, open_checkpoints
from jaxcl.training.events import Event
from jaxcl.training.loop import learn_tasks
from jaxcl.training.schedule import Schedule
from jaxcl.training.task_id import BATCH_REVEALS_TASK, depends_on_batch

CHECKPOINTS = "checkpoints"


def settings_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that distinguish a run from any other, from its identity or results."""
    names = ["benchmark", "method", "seed", "data_checksum"]
    names += [name for name in ("network", "code_checksum", "jax_settings") if name in identity]
    return {**{name: identity[name] for name in names}, "config": comparable(identity["config"])}


def _defaults_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values to assume for settings that did not exist when a folder was written."""
    protocol = find_benchmark(identity["benchmark"]).protocol("full", identity["method"])
    options = method_defaults(identity["method"])
    config = comparable({"protocol": protocol, "method": options})
    return {**{k: identity[k] for k in identity.keys() & {"jax_settings"}}, "config": config}


def check_same_run(workdir: Path, results: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    """Raises unless the results that were read from `workdir` are those of the given run."""
    try:
        stored = settings_of(results)
    except (KeyError, TypeError) as error:
        raise InputError(f"{workdir / FILE_NAME} is not a jaxcl results file.") from error
    check_same_settings(workdir, stored, settings_of(identity), defaults=_defaults_of(identity))


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that is ready to train, since its settings and data have been checked.

    Attributes:
        identity: The entries of `results.json` that are known before training.
        key: The random key for training.
        method: The continual-learning method.
        stream: The initial parameters and the tasks.
        schedule: How each task is trained.
    """

    identity: dict[str, Any]
    key: jax.Array
    method: Method
    stream: Stream
    schedule: Schedule

    def open_checkpoints(
        self, workdir: Path, *, interval: float = DEFAULT_INTERVAL
    ) -> contextlib.AbstractContextManager[Checkpoints]:
        """Locks and opens the run's checkpoints in `workdir`."""
        return open_checkpoints(
            workdir / CHECKPOINTS,
            self.method,
            self.stream.params,
            settings=settings_of(self.identity),
            defaults=_defaults_of(self.identity),
            interval=interval,
            notes=notes_of(self.identity, self.stream.scenario, tasks=len(self.stream.tasks)),
        )

    def execute(
        self,
        on_progress: Callable[[Event], None] = lambda event: None,
        checkpoints: Checkpoints | None = None,
    ) -> dict[str, Any]:
        """Trains, and returns the content of `results.json`."""
        outcome = learn_tasks(
            self.key,
            self.method,
            self.stream.params,
            self.stream.tasks,
            schedule=self.schedule,
            allow_task_id=True,  # `prepare_run` has checked this.
            on_progress=on_progress,
            checkpoints=checkpoints,
        )
        outcome = outcome._replace(
            needs_task_id=outcome.needs_task_id or self.identity["needs_task_id"]
        )
        results, scenario = summarize(self.identity, self.method, outcome), self.stream.scenario
        if outcome.needs_task_id and classes_differ(scenario, len(self.stream.tasks)):
            results["acc_without_task_id"] = accuracy_without_task_id(
                scenario,
                functools.partial(self.method.task_params, outcome.state, outcome.params),
                [make_data().evaluation for make_data in self.stream.tasks],
                batch_size=self.schedule.evaluation_batch_size,
            )
        return results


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
    schedule, settings = split_protocol(config.protocol.to_dict())
    name, built_method = name_of(method), build_method(method, config.method.to_dict())
    if built_method.needs_task_id and not (definition.gives_task_id or allow_task_id):
        others = ", ".join(other for other, make in METHODS.items() if not make().needs_task_id)
        raise InputError(
            f"{name} must be told the task of each test example, and this scenario has no task "
            f"id. Choose a --method that needs none ({others}), or give --allow_task_id, which "
            "the results then show."
        )
    factory = bind_network(network, config.to_dict())

    without = settings.get("without", "")
    names = chosen_datasets(definition.datasets, tasks=settings.get("tasks"), without=without)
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
    is_revealed = statistics == "batch" and len(stream.tasks) > 1
    if is_revealed and not (definition.gives_task_id or allow_task_id):
        raise InputError(
            f"{BATCH_REVEALS_TASK}, or give --allow_task_id, which the results then show."
        )
    needs_task_id = built_method.needs_task_id or is_revealed or isinstance(stream.scenario, Split)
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
