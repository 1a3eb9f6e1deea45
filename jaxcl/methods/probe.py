"""Looks at a model's layers on a random batch of the current task."""

import functools

import jax
from jax import Array

from jaxcl.layers.collect import check_finite
from jaxcl.layers.layout import Layout, PyTree
from jaxcl.layers.signals import Signals, layer_signals
from jaxcl.layers.tracing import trace_model
from jaxcl.methods.base import Task


@functools.partial(jax.jit, static_argnames="samples")
def _signals(key: Array, params: PyTree, task: Task, samples: int) -> Signals:
    batch = task.take(jax.random.permutation(key, task.size)[:samples])
    return layer_signals(
        task.apply_fn, lambda outputs: task.loss_fn(outputs, batch.labels), params, batch.inputs
    )


def probe(key: Array, params: PyTree, task: Task, *, samples: int) -> Signals:
    """The layers' signals on `samples` examples, or on all if the task has fewer."""
    signals = _signals(key, params, task, samples)
    check_finite(signals.rows, signals.layout)
    check_finite(signals.deltas, signals.layout, what="gradients")
    return signals


def task_layout(params: PyTree, task: Task) -> Layout:
    """How a task uses the parameters. Nothing is computed."""
    return trace_model(task.apply_fn, params, task.inputs).layout
