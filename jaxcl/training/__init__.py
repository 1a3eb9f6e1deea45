"""The training loop that serves every method."""

from jaxcl.training.loop import Outcome, Schedule, TaskData, learn_tasks

__all__ = ["Outcome", "Schedule", "TaskData", "learn_tasks"]
