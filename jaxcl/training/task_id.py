"""Finds out whether scoring knows each example's task, and refuses that where it may not."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxcl._utils.devices import replicated
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods.base import Method, Task

BATCH_REVEALS_TASK = (
    "This model's outputs depend on the other examples in a batch, and a test batch holds one "
    "task, which it thus reveals. Use running statistics or layer norm"
)


def _declared_need(task: Task) -> bool | None:
    """Returns whether a task's model reads the task id, or None if the model does not say."""
    return getattr(task.apply_fn, "needs_task_id", None)


def as_scored(seen: Sequence[Task]) -> list[Task]:
    """Gives all tasks the newest model if it needs no id, since an old one reveals its task."""
    if _declared_need(seen[-1]) is False:
        return [task.replace(apply_fn=seen[-1].apply_fn) for task in seen]
    return list(seen)


@jax.jit
def _first_outputs(params: PyTree, batch: Task) -> list[jax.Array]:
    outputs = jax.tree.leaves(batch.apply_fn(params, batch.inputs))
    return replicated([part[0] for part in outputs if part.shape[:1] == (batch.size,)])


def depends_on_batch(params: PyTree, task: Task) -> bool:
    """Returns whether the first example's outputs differ between two batches that hold it."""
    if getattr(task.apply_fn, "is_per_example", False) or task.size < 2:
        return False
    batches = np.arange(4) % task.size, np.array([0, 0, 0, task.size - 1])
    first, second = (jax.device_get(_first_outputs(params, task.take(rows))) for rows in batches)
    return not all(
        np.allclose(np.float64(a), np.float64(b), rtol=1e-4, atol=1e-6, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def check_task_id(method: Method, seen: Sequence[Task], *, allow: bool | None) -> bool:
    """Returns whether the method or the model is told the task, and raises if it may not be."""
    is_told = method.needs_task_id or any(
        _declared_need(task) or task.apply_fn != seen[-1].apply_fn for task in as_scored(seen)
    )
    if is_told and not (_declared_need(seen[-1]) is not False if allow is None else allow):
        raise InputError(
            f"This {'method' if method.needs_task_id else 'model'} must be told the task of each "
            "test example. Choose another, or pass allow_task_id=True and report that it was told."
        )
    return is_told


def check_batches(params: PyTree, task: Task, *, allow: bool | None) -> bool:
    """Returns whether a model that should have no id can tell the task from its test batches.

    Raises:
        InputError: If it can, and that is not allowed.
    """
    should_have_no_id = allow is False or _declared_need(task) is False
    is_revealed = should_have_no_id and depends_on_batch(params, task)
    if is_revealed and not allow:
        raise InputError(f"{BATCH_REVEALS_TASK}, or pass allow_task_id=True and report that.")
    return is_revealed
