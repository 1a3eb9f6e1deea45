"""Whole continual-learning methods, for jaxcl's training loop or for your own."""

from collections.abc import Callable, Mapping

from jaxcl.methods._adam_nscl import adam_nscl
from jaxcl.methods._cuber import cuber
from jaxcl.methods._finetune import finetune
from jaxcl.methods._gpm import gpm
from jaxcl.methods._lmsp import lmsp
from jaxcl.methods._lrfr import lrfr
from jaxcl.methods._trgp import trgp
from jaxcl.methods.base import Method, MethodState, Report, Step, StepRule, Task, Variables

# A factory's keyword arguments are the method's settings on the command line.
METHODS: Mapping[str, Callable[..., Method]] = {
    "lmsp": lmsp,
    "lrfr": lrfr,
    "gpm": gpm,
    "trgp": trgp,
    "cuber": cuber,
    "adam_nscl": adam_nscl,
    "finetune": finetune,
}

__all__ = [
    "METHODS",
    "Method",
    "MethodState",
    "Report",
    "Step",
    "StepRule",
    "Task",
    "Variables",
    "adam_nscl",
    "cuber",
    "finetune",
    "gpm",
    "lmsp",
    "lrfr",
    "trgp",
]
