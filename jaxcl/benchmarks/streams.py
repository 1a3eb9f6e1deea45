"""Turns a seed and a protocol into the keys, the schedule and the tasks of a run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array

from jaxcl._data.dataset import Dataset
from jaxcl._scenarios.scenario import Keys, Stream
from jaxcl._utils.checks import check_choice, check_count
from jaxcl.benchmarks.protocols import SCENARIOS, find_benchmark
from jaxcl.errors import InputError
from jaxcl.training.schedule import Schedule

_MOST_TASKS = 10_000
_DEFAULT_TASKS = 5


def check_seed(seed: int) -> None:
    """Raises unless both JAX and NumPy accept the seed."""
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be between 0 and 2**32 - 1, got {seed}.")


def run_keys(seed: int) -> tuple[Keys, Array]:
    """Returns the random keys for a run's stream, and the key for its training."""
    check_seed(seed)
    data_key, init_key, train_key = jax.random.split(jax.random.key(seed), 3)
    return Keys(seed, data_key, init_key), train_key


def split_protocol(protocol: Mapping[str, Any]) -> tuple[Schedule, dict[str, Any]]:
    """Splits a protocol into a `Schedule` and the settings for building its stream."""
    check_count("tasks", tasks := protocol.get("tasks", 1))
    if tasks > _MOST_TASKS:
        raise InputError(
            f"tasks must be at most {_MOST_TASKS:,}, since every task is tested after each later "
            f"one; got {tasks:,}."
        )
    check_choice("evaluate_on", protocol["evaluate_on"], ("test", "validation"))
    scheduled = {field.name for field in dataclasses.fields(Schedule)} & protocol.keys()
    schedule = Schedule(**{name: protocol[name] for name in scheduled})
    return schedule, {name: value for name, value in protocol.items() if name not in scheduled}


def make_stream(
    dataset: Dataset | Sequence[Dataset],
    *,
    scenario: str = "split",
    tasks: int = _DEFAULT_TASKS,
    seed: int = 0,
    **settings: Any,
) -> Stream:
    """Builds the initial parameters and the tasks that `jaxcl run --dataset` trains on.

    Args:
        dataset: The data, from `make_dataset` or `read_dataset`. For "domains", a list of them.
        scenario: "split", "classes", "domains" or "permute", as in docs/scenarios.md.
        tasks: The number of tasks. "domains" has one for each data set instead.
        seed: The seed of the parameters, the permutations, the order of shuffled classes and the
            validation split.
        **settings: The scenario's settings that `jaxcl list` shows, other than a `Schedule`'s.
            `network` may also be the factory of your own network, as in docs/own_code.md.
    """
    check_choice("scenario", scenario, SCENARIOS)
    datasets = [dataset] if isinstance(dataset, Dataset) else list(dataset)
    factory = settings.pop("network") if callable(settings.get("network")) else None
    benchmark = find_benchmark(SCENARIOS[scenario])
    protocol = benchmark.protocol("full", "finetune", own_network=factory is not None)
    for name in settings:
        check_choice("setting", name, split_protocol(protocol)[1])
    if scenario != "domains":
        settings["tasks"] = tasks
        if len(datasets) != 1:
            raise InputError(f"The scenario {scenario} takes one data set, got {len(datasets)}.")
    elif tasks not in (_DEFAULT_TASKS, len(datasets)):
        raise InputError(f"{len(datasets)} domains make {len(datasets)} tasks, not {tasks}.")
    _, settings = split_protocol({**protocol, **settings})
    return benchmark.stream(run_keys(seed)[0], datasets, factory=factory, **settings)
