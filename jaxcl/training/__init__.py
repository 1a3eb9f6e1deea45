"""The training loop that serves every method."""

from jaxcl.training.loop import Outcome, TaskData, learn_tasks
from jaxcl.training.schedule import Schedule

__all__ = ["Outcome", "Schedule", "TaskData", "learn_tasks"]
