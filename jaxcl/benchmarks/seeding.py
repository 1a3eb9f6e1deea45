"""Turns a seed and a protocol into the keys, the schedule and the tasks of a run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from jaxcl._data.dataset import Dataset
from jaxcl._utils.checks import check_choice, check_count
from jaxcl.benchmarks.protocols import SCENARIOS, find_benchmark
from jaxcl.benchmarks.scenario import Keys, Stream
from jaxcl.training.schedule import Schedule


def check_seed(seed: int) -> None:
    """Raises unless both JAX and NumPy accept the seed."""
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be between 0 and 2**32 - 1, got {seed}.")


def run_keys(seed: int) -> tuple[Keys, Array]:
    """Returns the random keys for a run's stream, and the key for its training."""
    check_seed(seed)
    data_key, init_key, train_key = jax.random.split(jax.random.key(seed), 3)
    return Keys(seed, data_key, init_key), train_key


def split_protocol(protocol: Mapping[str, Any]) -> tuple[Schedule, dict[str, Any]]:
    """Splits a protocol into a `Schedule` and the settings for building its stream."""
    check_count("tasks", protocol["tasks"])
    check_choice("evaluate_on", protocol["evaluate_on"], ("test", "validation"))
    scheduled = {field.name for field in dataclasses.fields(Schedule)} & protocol.keys()
    schedule = Schedule(**{name: protocol[name] for name in scheduled})
    return schedule, {name: value for name, value in protocol.items() if name not in scheduled}


def make_stream(
    dataset: Dataset, *, scenario: str = "split", tasks: int = 5, seed: int = 0, **settings: Any
) -> Stream:
    """Builds the initial parameters and the tasks that `jaxcl run --dataset` trains on.

    Args:
        dataset: The data, from `make_dataset` or `read_dataset`.
        scenario: "split" gives each task its own classes, and "permute" its own order of inputs.
        tasks: The number of tasks.
        seed: The seed of the parameters, the permutations and the validation split.
        **settings: `width` and `evaluate_on`; for "split" also `network`, `validation_share` and
            `max_images`.
    """
    check_choice("scenario", scenario, SCENARIOS)
    benchmark = find_benchmark(SCENARIOS[scenario])
    protocol = benchmark.protocol("full", "finetune")
    for name in settings:
        check_choice("setting", name, split_protocol(protocol)[1])
    _, settings = split_protocol({**protocol, **settings, "tasks": tasks})
    return benchmark.stream(run_keys(seed)[0], [dataset], **settings)
