"""Takes one run from its settings to its results and its trained model."""

from jaxcl.runs.from_python import save_results
from jaxcl.runs.model import TrainedModel, load

__all__ = ["TrainedModel", "load", "save_results"]
