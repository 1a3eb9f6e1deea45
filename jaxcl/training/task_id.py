"""Finds out whether scoring knows each example's task, and refuses that where it may not."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxcl._utils.devices import replicated
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods import METHODS, Method, Task


def as_scored(seen: Sequence[Task]) -> list[Task]:
    """Gives all tasks the newest model if it needs no id, since an old one reveals its task."""
    if seen and seen[-1].needs_task_id is False:
        return [task.replace(apply_fn=seen[-1].apply_fn) for task in seen]
    return list(seen)


@jax.jit
def _first_outputs(params: PyTree, batch: Task) -> list[jax.Array]:
    outputs = jax.tree.leaves(batch.apply_fn(params, batch.inputs))
    return replicated([part[0] for part in outputs if part.shape[:1] == (batch.size,)])


def depends_on_batch(params: PyTree, task: Task) -> bool:
    """Returns whether the first example's outputs differ between two batches that hold it."""
    if task.is_per_example or task.size < 2:
        return False
    batches = np.arange(4) % task.size, np.array([0, 0, 0, task.size - 1])
    first, second = (jax.device_get(_first_outputs(params, task.take(rows))) for rows in batches)
    return not all(
        np.allclose(np.float64(a), np.float64(b), rtol=1e-4, atol=1e-6, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def check_task_id(
    method: Method, seen: Sequence[Task], *, params: PyTree, allow: bool | None
) -> bool:
    """Returns whether the method or the model knows the task of an example that it is scored on.

    Args:
        method: The method.
        seen: The evaluation examples of the tasks so far.
        params: The parameters with which to test whether a batch reveals its task. None skips that.
        allow: Whether the task may be known. By default it may, unless the tasks say otherwise.

    Raises:
        InputError: If it does, and may not.
    """
    advice = "Choose another"
    if method.needs_task_id:
        cause = "This method must be told the task"
        advice += f" ({', '.join(n for n, make in METHODS.items() if not make().needs_task_id)})"
    elif any(t.needs_task_id or t.apply_fn != seen[-1].apply_fn for t in as_scored(seen)):
        cause = "This model must be told the task"
    elif params is not None and depends_on_batch(params, seen[-1]):
        cause = "This model's outputs depend on the other examples in a batch, and so on the task"
        advice = "Use running statistics or layer norm"
    else:
        return False
    if not (seen[-1].needs_task_id is not False if allow is None else allow):
        raise InputError(
            f"{cause} of each test example, and there is no task id here. {advice}, or give "
            "--allow_task_id (in Python, allow_task_id=True), which the results then show."
        )
    return True
