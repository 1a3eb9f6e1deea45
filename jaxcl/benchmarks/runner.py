"""Runs one method on one benchmark."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxcl._checks import check_choice, check_count
from jaxcl.benchmarks.config import as_json
from jaxcl.benchmarks.permuted import permuted_tasks
from jaxcl.benchmarks.protocols import BENCHMARKS
from jaxcl.layers.layout import PyTree
from jaxcl.layers.tracing import ApplyFn
from jaxcl.methods import METHODS, Method
from jaxcl.training.loop import Schedule, TaskData, learn_tasks
from jaxcl.training.results import summarize


@functools.cache
def _apply_fn(network: nn.Module) -> ApplyFn:
    """One function per network, so that runs in one process share their compiled code."""
    return lambda params, inputs: network.apply({"params": params}, inputs)


@dataclasses.dataclass(frozen=True)
class Run:
    """A run whose settings and data have been checked.

    Attributes:
        identity: `benchmark`, `method`, `seed`, `config` and `data_checksum`.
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
        """How often `execute` calls `on_epoch`."""
        return len(self.tasks) * (1 + len(self.method.later_stages)) * self.schedule.epochs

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
    benchmark: str, method: str, config: ConfigDict, *, seed: int, data_dir: Path
) -> Run:
    """Checks the settings and reads the data, so that no mistake shows only after training.

    A seed gives every method the same permutations, initial weights and order of batches.
    """
    check_choice("benchmark", benchmark, BENCHMARKS)
    check_choice("method", method, METHODS)
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be between 0 and 2**32 - 1, got {seed}.")
    protocol = config.protocol.to_dict()
    count, evaluate_on = protocol.pop("tasks"), protocol.pop("evaluate_on")
    check_count("tasks", count)
    check_choice("evaluate_on", evaluate_on, ("test", "validation"))
    schedule, learner = Schedule(**protocol), METHODS[method](**config.method.to_dict())

    network, dataset = BENCHMARKS[benchmark].network, BENCHMARKS[benchmark].load(data_dir)
    data_key, init_key, train_key = jax.random.split(jax.random.key(seed), 3)
    tasks = permuted_tasks(
        data_key, dataset, _apply_fn(network), count=count, evaluate_on=evaluate_on
    )
    example = jnp.zeros((1, dataset.train.images[0].size), jnp.float32)
    params = jax.jit(network.init)(init_key, example)["params"]
    learner.init(params, jax.eval_shape(tasks[0]).train)
    identity = {
        "benchmark": benchmark,
        "method": method,
        "seed": seed,
        "config": as_json(config),
        "data_checksum": dataset.checksum,
    }
    return Run(identity, train_key, learner, params, tasks, schedule)
