"""A classifier of photos, texts or feature vectors that grows. See docs/classifier.md."""

from jaxcl.classifier.calibration import Estimate
from jaxcl.classifier.editing import merge, remove, rename
from jaxcl.classifier.evaluation import Evaluation, evaluate
from jaxcl.classifier.files import load
from jaxcl.classifier.learning import Update, learn
from jaxcl.classifier.model import Classifier, Prediction

__all__ = [
    "Classifier",
    "Estimate",
    "Evaluation",
    "Prediction",
    "Update",
    "evaluate",
    "learn",
    "load",
    "merge",
    "remove",
    "rename",
]
