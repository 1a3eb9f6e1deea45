"""The record that defines a benchmark: its data, its network and its training settings."""

import dataclasses
from collections.abc import Callable, Mapping

from jaxcl.benchmarks.presets import Presets, Settings
from jaxcl.benchmarks.scenario import Stream

# Every protocol has these settings, with these values unless it states others.
OPTIMIZER_DEFAULTS: Settings = {"optimizer": "sgd", "weight_decay": 0.0}
# The settings of jaxcl's networks, which a network of the user's own does not have.
_NETWORK_SETTINGS = ("network", "width", "shortcut")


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
    gives_task_id: bool = True

    def protocol(self, scale: str, method: str, *, own_network: bool = False) -> Settings:
        """Returns all the settings of a run other than the method's own options."""
        changes = {**(self.small if scale == "small" else {}), **self.by_method.get(method, {})}
        settings = {**OPTIMIZER_DEFAULTS, **self.full, **changes, "evaluate_on": "test"}
        unused = _NETWORK_SETTINGS if own_network else ()
        return {name: value for name, value in settings.items() if name not in unused}
