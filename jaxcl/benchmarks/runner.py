"""Runs one method on one benchmark."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxcl._checks import check_choice, check_count
from jaxcl.benchmarks.config import as_json, distinctive, scale_of
from jaxcl.benchmarks.protocols import BENCHMARKS
from jaxcl.benchmarks.sources import load_dataset
from jaxcl.benchmarks.streams import ImageStream, Keys
from jaxcl.layers.layout import PyTree
from jaxcl.methods import METHODS, Method
from jaxcl.training.loop import TaskData, learn_tasks
from jaxcl.training.results import summarize
from jaxcl.training.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Run:
    """A run whose settings and data have been checked.

    Attributes:
        identity: What `results.json` says of the run before it starts.
        key: The key for training.
        method: The method.
        params: The initial parameters.
        tasks: The tasks.
        schedule: How each is trained.
    """

    identity: dict[str, Any]
    key: jax.Array
    method: Method
    params: PyTree
    tasks: Sequence[Callable[[], TaskData]]
    schedule: Schedule

    @property
    def total_epochs(self) -> int:
        """How often `execute` calls `on_epoch`, unless a plateau ends a task early."""
        return len(self.tasks) * (1 + len(self.method.later_stages)) * self.schedule.epochs

    def differences(self, results: Mapping[str, Any]) -> list[str]:
        """In what a finished run is another one than this."""
        names = ("benchmark", "method", "seed", "data_checksum")
        if changed := [name for name in names if results.get(name) != self.identity[name]]:
            return changed
        configs = [distinctive(run["method"], run["config"]) for run in (results, self.identity)]
        return ["config"] if configs[0] != configs[1] else []

    def execute(
        self, on_epoch: Callable[[int, float], None] = lambda task, loss: None
    ) -> dict[str, Any]:
        """Trains, and returns the content of `results.json`."""
        outcome = learn_tasks(
            self.key,
            self.method,
            self.params,
            self.tasks,
            schedule=self.schedule,
            on_epoch=on_epoch,
        )
        return summarize(self.identity, self.method, outcome)


def prepare_run(
    benchmark: str,
    method: str,
    config: ConfigDict,
    *,
    seed: int,
    data_dir: Path,
    download: bool = False,
) -> Run:
    """Checks the settings and reads the data, so that no mistake shows only after training.

    A seed gives every method the same tasks, initial weights and order of batches.
    """
    check_choice("benchmark", benchmark, BENCHMARKS)
    check_choice("method", method, METHODS)
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be between 0 and 2**32 - 1, got {seed}.")
    protocol = config.protocol.to_dict()
    count, evaluate_on = protocol.pop("tasks"), protocol.pop("evaluate_on")
    check_count("tasks", count)
    check_choice("evaluate_on", evaluate_on, ("test", "validation"))
    timing = {field.name for field in dataclasses.fields(Schedule)} & protocol.keys()
    schedule = Schedule(**{name: protocol.pop(name) for name in timing})
    chosen, learner = BENCHMARKS[benchmark], METHODS[method](**config.method.to_dict())

    datasets = [load_dataset(name, data_dir, download=download) for name in chosen.datasets[:count]]
    data_key, init_key, train_key = jax.random.split(jax.random.key(seed), 3)
    params, tasks = chosen.stream(
        Keys(seed, data_key, init_key), datasets, tasks=count, evaluate_on=evaluate_on, **protocol
    )
    learner.init(params, jax.eval_shape(tasks[0]).train)
    identity = {
        "benchmark": benchmark,
        "method": method,
        "seed": seed,
        "config": as_json(config),
        "scale": scale_of(benchmark, method, config),
        "needs_task_id": learner.needs_task_id or isinstance(chosen.stream, ImageStream),
        "test_statistics": chosen.test_statistics,
        "data_source": "; ".join(dataset.source for dataset in datasets),
        "data_checksum": "-".join(dataset.checksum for dataset in datasets),
    }
    return Run(identity, train_key, learner, params, tasks, schedule)
