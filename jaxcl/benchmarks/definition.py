"""The record that defines a benchmark: its data, its network and its training settings."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jaxcl._scenarios.scenario import Stream
from jaxcl._utils.checks import check_choice
from jaxcl.benchmarks.presets import Presets, Settings
from jaxcl.errors import InputError

# Every protocol has these settings, with these values unless it states others.
OPTIMIZER_DEFAULTS: Settings = {"optimizer": "sgd", "weight_decay": 0.0}
# The settings of jaxcl's networks, which a network of the user's own does not have.
_NETWORK_SETTINGS = ("network", "width", "shortcut")


def chosen_datasets(names: Sequence[str], *, tasks: int | None, without: str = "") -> list[str]:
    """Returns the first `tasks` data sets, less those that `without` lists between commas."""
    left_out = [name.strip() for name in without.split(",") if name.strip()]
    for name in left_out:
        check_choice("data set", name, names)
    chosen = [name for name in names[:tasks] if name not in left_out]
    if left_out and not chosen:
        raise InputError(f"without={without} leaves none of the first {tasks} data sets.")
    return chosen


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A benchmark's data sets, network and training protocol.

    Attributes:
        summary: One line for `jaxcl list`.
        datasets: The names of its data sets.
        stream: Builds the parameters and tasks, from the settings that `Schedule` does not take.
        full: The published settings.
        small: The settings that differ at the small scale.
        presets: The methods' settings.
        test_statistics: Batch norm's statistics at test time: "batch", "running" or "none".
        by_method: {method: settings}, where a method's authors changed the protocol.
        small_by_method: {method: settings}, where those changes differ at the small scale.
        small_options: {method: options}, where its presets differ at the small scale.
        optional: Further settings with their defaults, at which they change nothing.
        gives_task_id: Whether a method may be told the task of each test example.
    """

    summary: str
    datasets: tuple[str, ...]
    stream: Callable[..., Stream]
    full: Settings
    small: Settings
    presets: Presets
    test_statistics: str = "none"
    by_method: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    small_by_method: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    small_options: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    optional: Settings = dataclasses.field(default_factory=dict)
    gives_task_id: bool = True

    @property
    def defaults(self) -> Settings:
        """The settings that the published protocol does not state."""
        defaults = {**OPTIMIZER_DEFAULTS, **self.optional}
        return {name: value for name, value in defaults.items() if name not in self.full}

    def options(self, preset: str, scale: str, method: str) -> Settings:
        """Returns those options of a method that differ from its defaults."""
        small = self.small_options.get(method, {}) if scale == "small" else {}
        return {**self.presets[preset].get(method, {}), **small}

    def protocol(self, scale: str, method: str, *, own_network: bool = False) -> Settings:
        """Returns all the settings of a run other than the method's own options."""
        changes = self.by_method.get(method, {})
        if scale == "small":
            changes = {**self.small, **changes, **self.small_by_method.get(method, {})}
        settings = {**self.defaults, **self.full, **changes, "evaluate_on": "test"}
        unused = _NETWORK_SETTINGS if own_network else ()
        return {name: value for name, value in settings.items() if name not in unused}
