"""All that the loop needs to go on from where it is."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import MethodState, Task
from jaxcl.training.schedule import Plateau


class TaskData(NamedTuple):
    """One task's examples: to train on, to measure accuracy, and for a schedule's `patience`."""

    train: Task
    evaluation: Task
    validation: Task | None = None


class Position(NamedTuple):
    """A place within a task, with everything counted from zero.

    Attributes:
        stage: The stage.
        epoch: Its epoch.
        step: The steps that the epoch has taken.
        loss: Their loss, summed over examples.
        plateau: What the validation loss has done in this stage.
        trained: {path: value}, for the plan, the variables, the optimizer's state and any frames.
    """

    stage: int
    epoch: int = 0
    step: int = 0
    loss: float | Array = 0.0
    plateau: Plateau = Plateau()
    trained: Mapping[str, Any] | None = None


class Progress(NamedTuple):
    """A run so far. No key is among it, since each is derived from the place in the run.

    Attributes:
        params: The shared parameters. Within a task, those from which the optimizer last started.
        state: The method's state, likewise.
        tasks: The number of finished tasks.
        position: The place within the next one, if it has begun.
        accuracy: The rows of the accuracy matrix.
        steps: The number of optimizer steps.
        seconds: {phase: time}.
    """

    params: PyTree
    state: MethodState = MethodState()
    tasks: int = 0
    position: Position | None = None
    accuracy: tuple[list[float], ...] = ()
    steps: int = 0
    seconds: Mapping[str, float] = {}


def is_finite(tree: PyTree) -> bool:
    """Whether no floating-point leaf is NaN or infinite. It waits for the device."""
    floats = (
        leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
    )
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in floats)
