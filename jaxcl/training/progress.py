"""The records of how far a run has got: what the loop resumes from, and what it reports.

Tasks, stages, epochs and steps count from zero.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from flax import struct
from jax import Array

from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import MethodState
from jaxcl.training.schedule import Plateau


class Position(NamedTuple):
    """A position within a task.

    Attributes:
        stage: The stage.
        epoch: Its epoch.
        step: The steps that the epoch has taken.
        loss: Their loss, summed over examples.
        plateau: The record of the validation loss in this stage.
        trained: {path: value}, from `Problem.saved_arrays`.
    """

    stage: int
    epoch: int = 0
    step: int = 0
    loss: np.float32 | Array = np.float32(0)
    plateau: Plateau = Plateau()
    trained: Mapping[str, Any] | None = None


class Progress(NamedTuple):
    """The state of a run. It holds no random key, since each is derived from the position.

    Attributes:
        params: The shared parameters. Within a task, those from which the optimizer last started.
        state: The method's state at the same moment.
        tasks: The number of finished tasks.
        position: The position within the next task, if it has begun.
        accuracy: The rows of the accuracy matrix.
        steps: The number of optimizer steps.
        seconds: {phase: time}.
    """

    params: PyTree
    state: MethodState = MethodState()
    tasks: int = 0
    position: Position | None = None
    accuracy: tuple[list[float], ...] = ()
    steps: int = 0
    seconds: Mapping[str, float] = {}


class EpochEnd(NamedTuple):
    """The end of an epoch, as `on_progress` receives it.

    Attributes:
        task: The task's index. A joint method has only task 0.
        stage: The stage within the task.
        epoch: The epoch within the stage.
        steps: The optimizer steps of the whole run so far.
        learning_rate: The learning rate of the weights in this epoch.
        loss: The mean training loss.
        validation_loss: The mean validation loss, if the schedule has `patience`.
        seconds: The time of the whole run so far.
    """

    task: int
    stage: int
    epoch: int
    steps: int
    learning_rate: float
    loss: float
    validation_loss: float | None
    seconds: float


class TaskEnd(NamedTuple):
    """The end of a task, as `on_progress` receives it.

    Attributes:
        task: The task's index. A joint method has only task 0.
        steps: The optimizer steps of the whole run so far.
        accuracy: The accuracy in percent, or the metric, on each task so far.
        seconds: The time of the whole run so far.
    """

    task: int
    steps: int
    accuracy: list[float]
    seconds: float


Event: TypeAlias = EpochEnd | TaskEnd


class Outcome(struct.PyTreeNode):
    """The result of `learn_tasks`.

    Attributes:
        params: The shared parameters. `method.task_params(state, params, i)` gives task i's.
        state: The method's state.
        accuracy: Row i lists the accuracy in percent, or the metric, on tasks 0..i after task i. A
            joint method has one row, of all tasks.
        steps: The number of optimizer steps.
        seconds: The time for "train", "boundary", "evaluate", "compile" and so on, and the "total".
        needs_task_id: Whether examples were scored with knowledge of their task: by the method, or
            by a model that differs between tasks or uses its batch's statistics.
        metric: The name of what `accuracy` holds.
    """

    params: PyTree
    state: MethodState
    accuracy: list[list[float]]
    steps: int
    seconds: dict[str, float]
    needs_task_id: bool = struct.field(pytree_node=False, default=False)
    metric: str = struct.field(pytree_node=False, default="accuracy")
