"""The record that defines a benchmark: its data, its network and its training settings."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxcl._data.dataset import Dataset
from jaxcl._networks.custom import NetworkFactory
from jaxcl._scenarios.builders import Design
from jaxcl._scenarios.scenario import Keys, Stream
from jaxcl._utils.checks import check_choice, check_count
from jaxcl.benchmarks.presets import Presets, Settings
from jaxcl.errors import InputError
from jaxcl.training.schedule import Schedule

# Every protocol has these settings, with these values unless it states others.
_OPTIMIZER: Settings = {"optimizer": "sgd", "weight_decay": 0.0}
# The settings of jaxcl's networks, which a network of the user's own does not have.
_NETWORK_SETTINGS = ("network", "width", "shortcut")
_MOST_TASKS = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A benchmark's data sets, network and training protocol.

    Attributes:
        summary: One line for `jaxcl list`.
        datasets: The names of its data sets.
        builder: The function that builds the parameters and the tasks of its scenario.
        design: The network and the preprocessing that a paper prescribes.
        full: The published settings.
        small: The settings that differ at the small scale.
        presets: The methods' settings.
        test_statistics: Batch norm's statistics at test time: "batch", "running" or "none".
        by_method: {method: settings}, where a method's authors changed the protocol.
        small_by_method: {method: settings}, where those changes differ at the small scale.
        tuned_by_method: {method: settings}, which replace those in every preset but "paper".
        small_options: {method: options}, where its presets differ at the small scale.
        gives_task_id: Whether a method may be told the task of each test example.
        default_method: The method that `jaxcl run` takes if it is given none.
    """

    summary: str
    datasets: tuple[str, ...] = ()
    builder: Callable[..., Stream]
    design: Design = dataclasses.field(default_factory=Design)
    full: Settings
    small: Settings
    presets: Presets
    test_statistics: str = "none"
    by_method: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    small_by_method: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    tuned_by_method: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    small_options: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    gives_task_id: bool = True
    default_method: str = "lmsp"

    def chosen_datasets(self, settings: Settings) -> list[str]:
        """Returns as many data sets as there are tasks, less those that `without` lists."""
        tasks, without = settings.get("tasks"), settings.get("without", "")
        if "without" in settings and settings["tasks"] > len(self.datasets):
            raise InputError(f"tasks must be at most {len(self.datasets)} here, got {tasks}.")
        left_out = [name.strip() for name in without.split(",") if name.strip()]
        for name in left_out:
            check_choice("data set", name, self.datasets)
        chosen = [name for name in self.datasets[:tasks] if name not in left_out]
        if left_out and not chosen:
            raise InputError(f"without={without} leaves none of the first {tasks} data sets.")
        return chosen

    def stream(
        self,
        keys: Keys,
        datasets: Sequence[Dataset],
        *,
        factory: NetworkFactory = None,
        **settings: Any,
    ) -> Stream:
        """Builds the tasks of the `chosen_datasets`, with the second part of `split_protocol`."""
        norms = dict(zip(self.datasets, self.design.normalizations, strict=True))
        chosen = tuple(norms[name] for name in self.chosen_datasets(settings))
        settings.pop("without", None)
        design = self.design._replace(normalizations=chosen, factory=factory)
        return self.builder(keys, datasets, design, **settings)

    def options(self, preset: str, scale: str, method: str) -> Settings:
        """Returns those options of a method that differ from its defaults."""
        small = self.small_options.get(method, {}) if scale == "small" else {}
        return {**self.presets[preset].get(method, {}), **small}

    def protocol(
        self, scale: str, method: str, *, preset: str = "tuned", own_network: bool = False
    ) -> Settings:
        """Returns all the settings of a run other than the method's own options."""
        tuned = {} if preset == "paper" else self.tuned_by_method.get(method, {})
        changes = {**self.by_method.get(method, {}), **tuned}
        if scale == "small":
            changes = {**self.small, **changes, **self.small_by_method.get(method, {})}
        settings = {**_OPTIMIZER, **self.full, **changes, "evaluate_on": "test"}
        unused = _NETWORK_SETTINGS if own_network else ()
        return {name: value for name, value in settings.items() if name not in unused}


def split_protocol(protocol: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a protocol into the settings of a `Schedule`, and those for building its stream."""
    check_count("tasks", tasks := protocol.get("tasks", 1))
    if tasks > _MOST_TASKS:
        raise InputError(
            f"tasks must be at most {_MOST_TASKS:,}, since every task is tested after each later "
            f"one; got {tasks:,}."
        )
    check_choice("evaluate_on", protocol["evaluate_on"], ("test", "validation"))
    scheduled = {field.name for field in dataclasses.fields(Schedule)} & protocol.keys()
    schedule = {name: protocol[name] for name in scheduled}
    return schedule, {name: value for name, value in protocol.items() if name not in scheduled}
