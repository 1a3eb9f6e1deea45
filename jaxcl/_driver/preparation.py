"""Prepares a run of one method on one benchmark, or on the user's own data."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxcl._data.dataset import Dataset
from jaxcl._data.forms import Form
from jaxcl._data.published.catalog import CATALOG
from jaxcl._data.published.loading import load_dataset
from jaxcl._driver.config import as_json, comparable, method_defaults, scale_of
from jaxcl._driver.results import FILE_NAME, summarize
from jaxcl._networks.architectures import NETWORKS
from jaxcl.benchmarks.permuted import Permuted
from jaxcl.benchmarks.protocols import find_benchmark
from jaxcl.benchmarks.scenario import Normalization, Scenario, Stream, TaskSpec
from jaxcl.benchmarks.seeding import run_keys, split_protocol
from jaxcl.benchmarks.split import Classifier, Split
from jaxcl.methods import METHODS, Method
from jaxcl.training.checkpoints.comparison import check_same_settings
from jaxcl.training.checkpoints.encoding import encode
from jaxcl.training.checkpoints.folder import DEFAULT_INTERVAL, Checkpoints, open_checkpoints
from jaxcl.training.loop import learn_tasks
from jaxcl.training.schedule import Schedule

CHECKPOINTS = "checkpoints"
SCENARIO_RECORDS = (Permuted, Split, Classifier, Normalization, TaskSpec, Form, *NETWORKS)


def settings_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that distinguish a run from any other, from its identity or results."""
    named = {name: identity[name] for name in ("benchmark", "method", "seed", "data_checksum")}
    return {**named, "config": comparable(identity["config"])}


def _defaults_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values to assume for settings that did not exist when a folder was written."""
    protocol = find_benchmark(identity["benchmark"]).protocol("full", identity["method"])
    options = method_defaults(identity["method"])
    return {"config": comparable({"protocol": protocol, "method": options})}


def check_same_run(workdir: Path, results: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    """Raises unless the results that were read from `workdir` are those of the given run."""
    try:
        stored = settings_of(results)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{workdir / FILE_NAME} is not a jaxcl results file.") from error
    check_same_settings(workdir, stored, settings_of(identity), defaults=_defaults_of(identity))


def notes_of(identity: Mapping[str, Any], scenario: Scenario) -> dict[str, Any]:
    """Returns what a checkpoint must store so that its model can be used without the data."""
    return {"identity": identity, "scenario": encode(scenario, SCENARIO_RECORDS)[0]}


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
            notes=notes_of(self.identity, self.stream.scenario),
        )

    def execute(
        self,
        on_epoch: Callable[[int, float], None] = lambda task, loss: None,
        checkpoints: Checkpoints | None = None,
    ) -> dict[str, Any]:
        """Trains, and returns the content of `results.json`."""
        outcome = learn_tasks(
            self.key,
            self.method,
            self.stream.params,
            self.stream.tasks,
            schedule=self.schedule,
            on_epoch=on_epoch,
            checkpoints=checkpoints,
        )
        return summarize(self.identity, self.method, outcome)


def _has_unofficial_size(name: str, dataset: Dataset) -> bool:
    counts = len(dataset.train.labels), len(dataset.test.labels)
    return name in CATALOG and counts != CATALOG[name].spec.counts


def prepare_run(
    benchmark: str,
    method: str,
    config: ConfigDict,
    *,
    seed: int,
    data_dir: Path,
    download: bool = False,
    read_user_data: Callable[[], Dataset] | None = None,
) -> Run:
    """Checks the settings and reads the data, so that no mistake shows only after training.

    A seed gives every method the same tasks, initial weights and order of batches. If
    `read_user_data` is given, it supplies the data in place of the benchmark's data sets.
    """
    definition, (keys, train_key) = find_benchmark(benchmark), run_keys(seed)
    schedule, settings = split_protocol(config.protocol.to_dict())
    built_method = METHODS[method](**config.method.to_dict())

    names = definition.datasets[: settings["tasks"]]
    datasets = [load_dataset(name, data_dir, download=download) for name in names]
    if read_user_data is not None:
        datasets = [read_user_data()]
    stream = definition.stream(keys, datasets, **settings)
    built_method.init(stream.params, stream.tasks[0]().train)
    identity = {
        "benchmark": benchmark,
        "method": method,
        "seed": seed,
        "config": as_json(config),
        "scale": scale_of(benchmark, method, config),
        "needs_task_id": built_method.needs_task_id or isinstance(stream.scenario, Split),
        "test_statistics": definition.test_statistics,
        "data_source": "; ".join(dataset.source for dataset in datasets),
        "unofficial_size": any(map(_has_unofficial_size, names, datasets)),
        "data_checksum": "-".join(dataset.fingerprint for dataset in datasets),
        **({"choices": list(stream.choices)} if stream.choices else {}),
    }
    return Run(identity, train_key, built_method, stream, schedule)
