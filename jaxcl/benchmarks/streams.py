"""Builds tasks from the user's own data, under the protocol of a scenario."""

from collections.abc import Sequence
from typing import Any

from jaxcl._data.dataset import Dataset
from jaxcl._scenarios.scenario import Stream, run_keys
from jaxcl._utils.checks import check_choice
from jaxcl.benchmarks.definition import split_protocol
from jaxcl.benchmarks.protocols import SCENARIOS, find_benchmark
from jaxcl.errors import InputError

_DEFAULT_TASKS = 5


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
        scenario: "split", "classes", "domains" or "permute", as in docs/data.md.
        tasks: The number of tasks. "domains" has one for each data set instead.
        seed: The seed of the parameters, the permutations, the order of shuffled classes and the
            validation split.
        **settings: The scenario's settings that `jaxcl list` shows, other than a `Schedule`'s.
            `network` may also be the factory of your own network, as in docs/command.md.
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
