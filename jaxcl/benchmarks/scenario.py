"""What turns raw examples into tasks. It holds no data, and is saved with a run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

from jax import Array

from jaxcl._data.dataset import Examples
from jaxcl._data.forms import Form
from jaxcl._data.labels import Label
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Task
from jaxcl.training.progress import TaskData


class Colours(NamedTuple):
    """The mean and standard deviation of inputs / 255: of all, or along their last axis."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class Reading(NamedTuple):
    """How one task reads raw examples: the label of each logit, and the form of its inputs."""

    classes: tuple[Label, ...]
    form: Form


class Scenario(Protocol):
    """A network, and the way from a task's raw examples to its inputs."""

    def reading(self, index: int) -> Reading:
        """How task `index` reads its examples."""

    def with_task(self, index: int, classes: tuple[Label, ...]) -> Self:
        """The scenario in which the last task is `index`, and has examples of these classes."""

    def init(self, key: Array) -> PyTree:
        """The initial parameters."""

    def task(self, index: int, examples: Examples) -> Task:
        """Task `index`, from examples in its form that are labelled by their logit's place."""


class Keys(NamedTuple):
    """A run's seed, and the keys for its tasks and its initial parameters."""

    seed: int
    data: Array
    init: Array


@dataclasses.dataclass(frozen=True)
class Stream:
    """What a run starts from. `learn_tasks` takes the first two.

    Attributes:
        params: The initial parameters.
        tasks: One function for each task, which makes its data.
        scenario: What makes them.
        choices: Sentences on what was picked for the user's own data.
    """

    params: PyTree
    tasks: Sequence[Callable[[], TaskData]]
    scenario: Scenario
    choices: tuple[str, ...] = ()
