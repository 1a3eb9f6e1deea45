"""Carries a run from its settings to a folder of results, and loads the model that it trained."""

from jaxcl.runs.from_python import save_results
from jaxcl.runs.model import TrainedModel, load

__all__ = ["TrainedModel", "load", "save_results"]
