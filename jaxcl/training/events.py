"""The events that the training loop reports. Tasks, stages and epochs count from zero."""

from typing import NamedTuple, TypeAlias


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
