"""The records from which the training loop can resume."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import MethodState, Task
from jaxcl.training.schedule import Plateau


class TaskData(NamedTuple):
    """One task's examples for training, for measuring accuracy, and for a schedule's `patience`."""

    train: Task
    evaluation: Task
    validation: Task | None = None


class Position(NamedTuple):
    """A position within a task. Stages, epochs and steps count from zero.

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
