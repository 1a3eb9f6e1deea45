"""Whole continual-learning methods, for jaxcl's training loop or for your own."""

from collections.abc import Callable, Mapping

from jaxcl.methods.base import Method, MethodState, Report, Step, StepRule, Task, Variables
from jaxcl.methods.null_space.adam_nscl import adam_nscl
from jaxcl.methods.null_space.lrfr import lrfr
from jaxcl.methods.others.bounds import finetune, multitask, separate
from jaxcl.methods.others.hat import hat
from jaxcl.methods.others.importance import ewc, mas
from jaxcl.methods.others.owm import owm
from jaxcl.methods.projection.gpm import gpm, sgp
from jaxcl.methods.projection.lmsp import lmsp
from jaxcl.methods.projection.trgp import cuber, trgp
from jaxcl.methods.replay.episodic import agem, gem, mega
from jaxcl.methods.replay.er import er

# A factory's keyword arguments are the method's settings on the command line.
METHODS: Mapping[str, Callable[..., Method]] = {
    "lmsp": lmsp,
    "lrfr": lrfr,
    "gpm": gpm,
    "sgp": sgp,
    "trgp": trgp,
    "cuber": cuber,
    "adam_nscl": adam_nscl,
    "owm": owm,
    "ewc": ewc,
    "mas": mas,
    "hat": hat,
    "gem": gem,
    "agem": agem,
    "mega": mega,
    "er": er,
    "finetune": finetune,
    "multitask": multitask,
    "separate": separate,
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
    "agem",
    "cuber",
    "er",
    "ewc",
    "finetune",
    "gem",
    "gpm",
    "hat",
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
