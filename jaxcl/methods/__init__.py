"""Whole continual-learning methods, for jaxcl's training loop or for your own."""

from collections.abc import Callable, Mapping

from jaxcl.methods._cuber import cuber
from jaxcl.methods._finetune import finetune
from jaxcl.methods._gpm import gpm
from jaxcl.methods._lmsp import lmsp
from jaxcl.methods._trgp import trgp
from jaxcl.methods.base import Method, MethodState, Report, Step, StepRule, Task, Variables

# A factory's keyword arguments are the method's settings on the command line.
METHODS: Mapping[str, Callable[..., Method]] = {
    "lmsp": lmsp,
    "gpm": gpm,
    "trgp": trgp,
    "cuber": cuber,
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
    "cuber",
    "finetune",
    "gpm",
    "lmsp",
    "trgp",
]
