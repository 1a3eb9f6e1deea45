"""Whole continual-learning methods, for jaxcl's training loop or for your own."""

from collections.abc import Callable, Mapping

from jaxcl.methods.base import Method, MethodState, Report, Step, StepRule, Task, Variables
from jaxcl.methods.controls import finetune, multitask, separate
from jaxcl.methods.masking.hat import hat
from jaxcl.methods.null_space.adam_nscl import adam_nscl
from jaxcl.methods.null_space.adns import adns
from jaxcl.methods.null_space.lrfr import lrfr
from jaxcl.methods.projection.gpm import gpm, sgp
from jaxcl.methods.projection.lmsp import lmsp
from jaxcl.methods.projection.owm import owm
from jaxcl.methods.projection.trgp import cuber, trgp
from jaxcl.methods.regularization.importance import ewc, mas
from jaxcl.methods.regularization.kl_budget import kl_budget
from jaxcl.methods.replay.episodic import agem, gem, mega
from jaxcl.methods.replay.er import er

# A factory's keyword arguments are the method's settings on the command line.
METHODS: Mapping[str, Callable[..., Method]] = {
    factory.__name__: factory
    for family in (
        (lmsp, lrfr, gpm, sgp, trgp, cuber, adam_nscl, adns),
        (kl_budget,),
        (owm, ewc, mas, hat),
        (gem, agem, mega, er),
        (finetune, multitask, separate),
    )
    for factory in family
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
    "adns",
    "agem",
    "cuber",
    "er",
    "ewc",
    "finetune",
    "gem",
    "gpm",
    "hat",
    "kl_budget",
    "lmsp",
    "lrfr",
    "mas",
    "mega",
    "multitask",
    "owm",
    "separate",
    "sgp",
    "trgp",
]
