"""Predicts without a task id, from a model that has a head or parameters for each task."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxcl._data.dataset import Examples
from jaxcl._scenarios.scenario import Scenario
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Task
from jaxcl.training.evaluation import compute_outputs

# A task's index -> the parameters that predict for it.
TaskParams = Callable[[int], PyTree]


def task_logits(
    scenario: Scenario, params: PyTree, inputs: np.ndarray, *, task: int, batch_size: int
) -> np.ndarray:
    """Returns all the logits that the network gives if it is told that inputs are from `task`."""
    examples = scenario.task(task, Examples(inputs, np.zeros(len(inputs), np.int32)))
    return compute_outputs(jax.random.key(0), params, examples, batch_size=batch_size)


def classes_differ(scenario: Scenario, tasks: int) -> bool:
    """Returns whether each task has classes of its own, so that a class implies its task."""
    return all(own.stop > own.start for own in map(scenario.own_logits, range(tasks)))


def competing_logits(
    scenario: Scenario, params_of: TaskParams, inputs: np.ndarray, *, tasks: int, batch_size: int
) -> np.ndarray:
    """Returns the logits of each task's own classes, under its own parameters, side by side."""
    parts = [
        task_logits(scenario, params_of(task), inputs, task=task, batch_size=batch_size)
        for task in range(tasks)
    ]
    return np.hstack([part[:, scenario.own_logits(task)] for task, part in enumerate(parts)])


def accuracy_without_task_id(
    scenario: Scenario, params_of: TaskParams, tasks: Sequence[Task], *, batch_size: int
) -> float:
    """Returns the mean accuracy over tasks, in percent, when all tasks' classes compete."""
    # Batches mix the tasks, since a batch's statistics would otherwise reveal its task.
    inputs = np.concatenate([jax.tree.leaves(task.inputs)[0] for task in tasks])
    logits = competing_logits(scenario, params_of, inputs, tasks=len(tasks), batch_size=batch_size)
    predicted, accuracies, first_row, first_column = logits.argmax(axis=1), [], 0, 0
    for index, task in enumerate(tasks):
        own, rows = scenario.own_logits(index), slice(first_row, first_row + task.size)
        accuracies.append(np.mean(predicted[rows] - first_column == task.labels - own.start))
        first_row, first_column = rows.stop, first_column + own.stop - own.start
    return 100 * float(np.mean(accuracies))
