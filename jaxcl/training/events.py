"""What the training loop reports. Tasks, stages and epochs count from zero."""

from typing import NamedTuple, TypeAlias

from flax import struct

from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import MethodState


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
