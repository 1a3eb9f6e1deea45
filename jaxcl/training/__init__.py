"""Trains any method on a sequence of tasks."""

from jaxcl.training.checkpoints.folder import open_checkpoints
from jaxcl.training.checkpoints.storage import load_state, save_state
from jaxcl.training.fast_path.user_loop import FastSGD, fast_sgd
from jaxcl.training.loop import learn_tasks
from jaxcl.training.progress import EpochEnd, Outcome, TaskEnd
from jaxcl.training.schedule import Schedule
from jaxcl.training.task_data import TaskData

__all__ = [
    "EpochEnd",
    "FastSGD",
    "Outcome",
    "Schedule",
    "TaskData",
    "TaskEnd",
    "fast_sgd",
    "learn_tasks",
    "load_state",
    "open_checkpoints",
    "save_state",
]
