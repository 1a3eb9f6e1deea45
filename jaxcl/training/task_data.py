"""Makes a task's examples ready for training: checks them, joins them and moves them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._utils.checks import check_unmasked
from jaxcl._utils.devices import device_count, replicated
from jaxcl._utils.memory import device_memory
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods.base import Task

# A logit below minus this masks a class out. A loss above it may come from such a class.
MASKED = 1e20
_PART_NAMES = ("training", "evaluation", "validation")


class TaskData(NamedTuple):
    """One task's examples for training, for measuring accuracy, and for a schedule's `patience`."""

    train: Task
    evaluation: Task
    validation: Task | None = None


def move_to_device(data: TaskData, *, limit: int | None = None) -> TaskData:
    """Moves a task's data to every device if it fits, and else to the host."""
    nbytes = sum(part.nbytes for part in filter(None, data))
    if nbytes > (device_memory() // 4 if limit is None else limit):
        return jax.device_get(data)
    return jax.block_until_ready(jax.device_put(data) if device_count() == 1 else _copied(data))


_copied = jax.jit(replicated)


def join_tasks(parts: Sequence[TaskData]) -> TaskData:
    """Joins the training and validation examples of several tasks into one task."""
    if len(parts) == 1:
        return parts[0]
    examples = [(part.train, part.validation) for part in parts]
    forms = [jax.tree.map(lambda array: array.shape[1:], pair) for pair in examples]
    if any(form != forms[0] for form in forms):
        raise InputError(
            "Tasks that are learnt together need inputs of one shape, and one apply_fn, which "
            "reads any task's index from its inputs."
        )
    train, validation = jax.tree.map(lambda *arrays: np.concatenate(arrays), *examples)
    return TaskData(train, parts[0].evaluation, validation)


def check_task(params: PyTree, data: TaskData, *, index: int, has_metric: bool = False) -> None:
    """Raises unless each part of the task has examples with usable labels and values."""
    name = f"Task {index + 1}"
    for part, task in zip(_PART_NAMES, data, strict=True):
        if task is not None:
            if not task.size:
                raise InputError(f"{name} has no {part} examples.")
            check_unmasked(name, jax.tree.leaves(task))
            _check_labels(params, task, name=name, part=part, has_metric=has_metric)
            # Training fails loudly on such a value, but a score would only be wrong.
            if part != "training" and (row := find_not_finite(params, task)) is not None:
                raise InputError(f"{name} has NaN or an infinity in {part} example {row}.")


def _check_labels(params: PyTree, task: Task, *, name: str, part: str, has_metric: bool) -> None:
    example = jax.eval_shape(Task.take, task, np.arange(1))
    outputs = jax.eval_shape(task.apply_fn, params, example.inputs)
    shape, labels = tuple(getattr(outputs, "shape", ())), task.labels
    has_logits = len(shape) == 2 and shape[1] > 1 and labels.ndim == 1
    if has_metric and not (has_logits and jnp.issubdtype(labels.dtype, jnp.integer)):
        return
    if not has_logits:
        raise InputError(
            f"{name} needs logits (n, classes) and integer labels (n,) to measure accuracy, but "
            f"one {part} example has outputs {shape[1:]} and a label {labels.shape[1:]}. For "
            "regression or a single logit, give learn_tasks a metric=."
        )
    # JAX does not check indices, so such a label would be learnt as another, or as NaN.
    if (outside := np.setdiff1d(labels, np.arange(shape[1]))).size:
        raise InputError(
            f"{name} has the label {outside[0]}, but its classes are 0 to {shape[1] - 1}. It is "
            f"among the {part} examples."
        )


def find_not_finite(params: PyTree, task: Task) -> int | None:
    """Returns the index of an example whose NaN or infinity spoils the loss, if there is one."""
    for leaf in jax.tree.leaves(task):
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            is_finite = np.isfinite(np.asarray(leaf)).reshape(task.size, -1).all(axis=1)
            rows = np.flatnonzero(~is_finite)[:1]
            # A model may expect such values, as in a mask or for missing data.
            if rows.size and not np.isfinite(task.take(rows).loss(params)):
                return int(rows[0])
    return None


def check_labels_unmasked(params: PyTree, task: Task, *, name: str) -> None:
    """Raises if a label's logit is masked out, as in a task that is narrower than its head."""
    if task.labels.ndim != 1 or not jnp.issubdtype(task.labels.dtype, jnp.integer):
        return
    labels, rows = np.unique(task.labels, return_index=True)
    inputs = task.take(rows).inputs
    shape = tuple(getattr(jax.eval_shape(task.apply_fn, params, inputs), "shape", ()))
    if len(shape) == 2 and labels[0] >= 0 and labels[-1] < shape[1]:
        own = np.asarray(task.apply_fn(params, inputs))[np.arange(len(rows)), labels]
        if (masked := labels[own < -MASKED]).size:
            raise InputError(f"{name} has the label {masked[0]}, whose logit the model masks out.")
