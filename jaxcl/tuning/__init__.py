"""Fine-tunes a language model within a measured limit on forgetting. See docs/tuning.md."""

from jaxcl.tuning.job import tune
from jaxcl.tuning.options import Options
from jaxcl.tuning.report import Change, Drift, Report

__all__ = ["Change", "Drift", "Options", "Report", "tune"]
