"""Runs one method on one benchmark, or on the user's own data."""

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
from jaxcl._driver.results import summarize
from jaxcl._networks.architectures import NETWORKS
from jaxcl._utils.checks import check_choice
from jaxcl.benchmarks.permuted import Permuted
from jaxcl.benchmarks.protocols import find_benchmark
from jaxcl.benchmarks.scenario import Colours, Reading, Scenario, Stream
from jaxcl.benchmarks.seeding import run_keys, split_protocol
from jaxcl.benchmarks.split import Classifier, Split
from jaxcl.methods import METHODS, Method
from jaxcl.training.checkpoints.encoding import encode
from jaxcl.training.checkpoints.folder import DEFAULT_INTERVAL, Checkpoints, open_checkpoints
from jaxcl.training.loop import learn_tasks
from jaxcl.training.schedule import Schedule

CHECKPOINTS = "checkpoints"
SCENARIO_RECORDS = (Permuted, Split, Classifier, Colours, Reading, Form, *NETWORKS)


def settings_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """What tells a run from any other, given its identity or its results."""
    named = {name: identity[name] for name in ("benchmark", "method", "seed", "data_checksum")}
    return {**named, "config": comparable(identity["config"])}


def defaults_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """What to take for the settings that did not exist yet when a folder was written."""
    protocol = find_benchmark(identity["benchmark"]).protocol("full", identity["method"])
    options = method_defaults(identity["method"])
    return {"config": comparable({"protocol": protocol, "method": options})}


def notes_of(identity: Mapping[str, Any], scenario: Scenario) -> dict[str, Any]:
    """What a checkpoint must carry for the model to be used without the run's data."""
    return {"identity": identity, "scenario": encode(scenario, SCENARIO_RECORDS)[0]}


@dataclasses.dataclass(frozen=True)
class Run:
    """A run whose settings and data have been checked.

    Attributes:
        identity: What `results.json` says of the run before it starts.
        key: The key for training.
        method: The method.
        stream: The initial parameters and the tasks.
        schedule: How each is trained.
    """

    identity: dict[str, Any]
    key: jax.Array
    method: Method
    stream: Stream
    schedule: Schedule

    def open_checkpoints(
        self, workdir: Path, *, interval: float = DEFAULT_INTERVAL
    ) -> contextlib.AbstractContextManager[Checkpoints]:
        """Takes the folder for this run."""
        return open_checkpoints(
            workdir / CHECKPOINTS,
            self.method,
            self.stream.params,
            settings=settings_of(self.identity),
            defaults=defaults_of(self.identity),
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
    read_own: Callable[[], Dataset] | None = None,
) -> Run:
    """Checks the settings and reads the data, so that no mistake shows only after training.

    A seed gives every method the same tasks, initial weights and order of batches. `read_own`
    gives the data of a benchmark that has none of its own.
    """
    check_choice("method", method, METHODS)
    chosen, (keys, train_key) = find_benchmark(benchmark), run_keys(seed)
    schedule, settings = split_protocol(config.protocol.to_dict())
    learner = METHODS[method](**config.method.to_dict())

    names = chosen.datasets[: settings["tasks"]]
    datasets = [load_dataset(name, data_dir, download=download) for name in names]
    if read_own is not None:
        datasets = [read_own()]
    stream = chosen.stream(keys, datasets, **settings)
    learner.init(stream.params, stream.tasks[0]().train)
    identity = {
        "benchmark": benchmark,
        "method": method,
        "seed": seed,
        "config": as_json(config),
        "scale": scale_of(benchmark, method, config),
        "needs_task_id": learner.needs_task_id or isinstance(stream.scenario, Split),
        "test_statistics": chosen.test_statistics,
        "data_source": "; ".join(dataset.source for dataset in datasets),
        "unofficial_size": any(map(_has_unofficial_size, names, datasets)),
        "data_checksum": "-".join(dataset.fingerprint for dataset in datasets),
        **({"choices": list(stream.choices)} if stream.choices else {}),
    }
    return Run(identity, train_key, learner, stream, schedule)
