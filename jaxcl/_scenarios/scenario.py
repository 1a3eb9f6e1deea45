"""Defines scenarios, which turn raw examples into tasks, and the streams made from them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import jax
from jax import Array

from jaxcl._data.dataset import Examples
from jaxcl._data.forms import Form
from jaxcl._data.labels import Label
from jaxcl._utils.memory import check_fits
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods.base import Task
from jaxcl.training.task_data import TaskData


class Normalization(NamedTuple):
    """The mean and standard deviation of inputs / 255, overall or along their last axis."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class TaskSpec(NamedTuple):
    """The class label of each of a task's logits, and the shape and scale of its inputs."""

    classes: tuple[Label, ...]
    form: Form


class Scenario(Protocol):
    """A network and each task's preprocessing. It holds no data, and is saved with a run."""

    def spec(self, index: int) -> TaskSpec:
        """Returns the classes and the input form of task `index`."""

    def own_logits(self, index: int) -> slice:
        """Returns the logits of the classes that task `index` brought, which may be none."""

    def with_task(self, index: int, classes: tuple[Label, ...]) -> Self:
        """Returns a scenario whose last task is `index`, and has these classes."""

    def init(self, key: Array) -> PyTree:
        """Returns the network's initial parameters."""

    def task(self, index: int, examples: Examples) -> Task:
        """Builds task `index` from examples in its input form, labelled by class index."""

    def evaluation_task(self, index: int, examples: Examples) -> Task:
        """Builds the task on which accuracy is measured, from examples as in `task`."""


class Keys(NamedTuple):
    """A run's seed, and the random keys for its data and its initial parameters."""

    seed: int
    data: Array
    init: Array


def check_seed(seed: int) -> None:
    """Raises unless both JAX and NumPy accept the seed."""
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be between 0 and 2**32 - 1, got {seed}.")


def run_keys(seed: int) -> tuple[Keys, Array]:
    """Returns the random keys for a run's stream, and the key for its training."""
    check_seed(seed)
    data_key, init_key, train_key = jax.random.split(jax.random.key(seed), 3)
    return Keys(seed, data_key, init_key), train_key


@dataclasses.dataclass(frozen=True)
class Stream:
    """The initial parameters and the sequence of tasks, as `learn_tasks` takes them.

    Attributes:
        params: The initial parameters.
        tasks: One function for each task, which builds its data when it is called.
        scenario: The network and the preprocessing from which the tasks are built.
        choices: For the user's own data, sentences that describe the tasks and the chosen network.
    """

    params: PyTree
    tasks: Sequence[Callable[[], TaskData]]
    scenario: Scenario
    choices: tuple[str, ...] = ()


def initial_params(scenario: Scenario, key: Array) -> PyTree:
    """Returns the network's initial parameters, once their shapes show that they fit in memory."""
    leaves = jax.tree.leaves(jax.eval_shape(scenario.init, key))
    nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    # A step holds the parameters, their gradients and their new values.
    advice = "Lower its width, or its spare_classes if it has any."
    check_fits("Training the network", 3 * nbytes, on_device=True, advice=advice)
    return scenario.init(key)
