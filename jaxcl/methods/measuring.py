"""Looks at a model's layers on a random batch of the current task."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.protected_spaces import Subspaces, grow_subspaces
from jaxcl._protection.statistics import Moments, check_finite
from jaxcl._tracing.gradients import Signals, layer_signals
from jaxcl._tracing.layer_inputs import read_batch
from jaxcl._tracing.layout import Layout
from jaxcl._tracing.model import trace_model
from jaxcl._utils.checks import PerLayer, check_count, option_values
from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Task
from jaxcl.subspaces.energy import moment_of

_LOOKUP_BATCH = 256


@functools.partial(jax.jit, static_argnames="samples")
def _signals(params: PyTree, batch: Task, samples: tuple[int, ...]) -> Signals:
    signals = layer_signals(
        batch.apply_fn,
        lambda outputs: batch.loss_fn(outputs, batch.labels),
        params,
        sharded(batch.inputs),
        examples=samples,
    )
    return replicated(signals)


def check_samples(samples: PerLayer[int]) -> None:
    """Raises unless every number of samples is positive."""
    for count in option_values(samples) or [samples]:
        check_count("samples", count)


def probe(key: Array, params: PyTree, task: Task, *, samples: PerLayer[int]) -> Signals:
    """The layers' signals on `samples` examples, or on all if the task has fewer."""
    if isinstance(samples, Mapping):
        layout = task_layout(params, task)
        samples = [layout.per_layer("samples", samples)[path] for path in layout.layers]
    counts = tuple(option_values(samples))
    drawn = np.asarray(jax.random.permutation(key, task.size))[: max(counts)]
    signals = _signals(params, task.take(drawn), counts)
    check_finite(signals.rows, signals.layout)
    check_finite(signals.deltas | signals.gradients, signals.layout, what="gradients")
    return signals


@jax.jit
def _lookups(params: PyTree, batch: Task) -> dict[str, Array]:
    return read_batch(batch.apply_fn, params, batch.inputs).lookups()


def task_lookups(params: PyTree, task: Task, layout: Layout) -> dict[str, Array]:
    """Which rows of each table the whole task reads: a sample would miss its rare tokens."""
    counts = {path: jnp.zeros(leaf.table_rows) for path, leaf in layout.tables.items()}
    for start in range(0, task.size if counts else 0, _LOOKUP_BATCH):
        indices = (start + np.arange(min(_LOOKUP_BATCH, task.size))) % task.size
        counts = jax.tree.map(jnp.add, counts, _lookups(params, task.take(indices)))
    return counts


def task_layout(params: PyTree, task: Task) -> Layout:
    """How a task uses the parameters. Nothing is computed, and too wide a layer is refused."""
    layout = trace_model(task.apply_fn, params, task.inputs).layout
    layout.check_widths()
    return layout


def probe_moments(key: Array, params: PyTree, task: Task, *, samples: PerLayer[int]) -> Moments:
    """The layers' moments on `samples` examples, with the whole task's lookups."""
    signals = probe(key, params, task, samples=samples)
    layers = {path: moment_of(rows) for path, rows in signals.rows.items()}
    return Moments(layers, task_lookups(params, task, signals.layout), signals.layout)


def hold_all_but_layers(previous: Subspaces | None, params: PyTree, task: Task) -> Subspaces:
    """Protects a task's biases, norm layers and table rows, and leaves its layers free."""
    layout = task_layout(params, task)
    return grow_subspaces(previous, layout, task_lookups(params, task, layout), lambda _, old: old)
