"""Runs the collectors on a random sample of the current task, for the methods' hooks."""

from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.core import FrozenDict
from jax import Array

from jaxcl._protection.collectors import collect_moments, collect_samples
from jaxcl._protection.protected_spaces import Subspaces, grow_subspaces
from jaxcl._protection.statistics import Moments, Samples, check_finite
from jaxcl._tracing.gradients import LayerGradients, layer_gradients
from jaxcl._tracing.layer_inputs import read_layer_inputs
from jaxcl._tracing.layout import Layout
from jaxcl._tracing.model import trace_model
from jaxcl._utils.checks import PerLayer, option_values
from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.eager import is_traced
from jaxcl._utils.pytrees import PyTree
from jaxcl._utils.shuffling import permutation
from jaxcl.methods.base import Task

T = TypeVar("T")
Statistics = TypeVar("Statistics", Moments, Samples)

_LOOKUP_BATCH = 256


class Probe(struct.PyTreeNode):
    """A random batch of a task. What it measures is compiled once, and reused for later tasks.

    Attributes:
        batch: The examples.
        counts: How many of them each layer reads.
    """

    batch: Task
    counts: PerLayer[int] = struct.field(pytree_node=False)

    @classmethod
    def draw(cls, key: Array, task: Task, samples: PerLayer[int]) -> Self:
        """Draws as many examples as any layer needs, or all if the task has fewer."""
        values = tuple(option_values(samples))
        batch = task.take(permutation(key, task.size)[: max(values)])
        return cls(batch, FrozenDict(samples) if isinstance(samples, Mapping) else values)

    @jax.jit
    def moments(self, params: PyTree) -> Moments:
        """Returns the second moment of each layer's inputs."""
        batches = [sharded(self.batch.inputs)]
        return collect_moments(self.batch.apply_fn, params, batches, max_examples=self.counts)

    @jax.jit
    def samples(self, params: PyTree) -> Samples:
        """Returns all the input rows of each layer, in the order of the examples."""
        return collect_samples(
            jax.random.key(0),  # It draws nothing, because no row is left out.
            self.batch.apply_fn,
            params,
            [sharded(self.batch.inputs)],
            max_samples=None,
            max_examples=self.counts,
        )

    def gradients(self, params: PyTree) -> LayerGradients:
        """Returns the gradients of the loss at each layer, and raises if they are not finite."""
        gradients = self._gradients(params)
        try:
            check_finite(gradients.weights, gradients.layout, what="gradients")
        except ValueError:
            self.moments(params).check_finite()  # Bad inputs are the likelier cause, so name them.
            raise
        return gradients

    @jax.jit
    def _gradients(self, params: PyTree) -> LayerGradients:
        def loss_fn(outputs: PyTree) -> Array:
            return self.batch.loss_fn(outputs, self.batch.labels)

        apply_fn, inputs = self.batch.apply_fn, sharded(self.batch.inputs)
        return replicated(
            layer_gradients(apply_fn, loss_fn, params, inputs, max_examples=self.counts)
        )


def fold_batches(add: Callable[[T | None, Array, Task], T], key: Array, task: Task, size: int) -> T:
    """Applies `total = add(total, key, batch)`, from None, to each of `task.batches(key, size)`.

    Under `jit` the full batches are one loop, so that the program does not grow with the task.
    """
    if not task.size:
        raise ValueError("The task has no examples.")
    order = permutation(key, task.size)
    total, done = add(None, jax.random.fold_in(key, 0), task.take(order[:size])), size

    def add_full_batch(index: Array, total: T) -> T:
        batch = task.take(jax.lax.dynamic_slice_in_dim(order, index * size, size))
        return add(total, jax.random.fold_in(key, index * size), batch)

    if is_traced(total) and (full := task.size // size) > 1:
        total, done = jax.lax.fori_loop(1, full, add_full_batch, total), full * size
    for start in range(done, task.size, size):
        batch = task.take(order[start : start + size])
        # Waiting keeps batches from piling up in JAX's queue.
        total = jax.block_until_ready(add(total, jax.random.fold_in(key, start), batch))
    return total


@jax.jit
def _lookups(params: PyTree, batch: Task) -> dict[str, Array]:
    return read_layer_inputs(batch.apply_fn, params, batch.inputs).lookups()


def _task_lookups(params: PyTree, task: Task, layout: Layout) -> dict[str, Array]:
    """Counts the rows of each table that the whole task reads. A sample would miss rare tokens."""
    counts = {path: jnp.zeros(leaf.table_rows) for path, leaf in layout.tables.items()}
    for start in range(0, task.size if counts else 0, _LOOKUP_BATCH):
        indices = (start + np.arange(_LOOKUP_BATCH)) % task.size
        counts = jax.tree.map(jnp.add, counts, _lookups(params, task.take(indices)))
    return counts


def with_task_lookups(statistics: Statistics, params: PyTree, task: Task) -> Statistics:
    """Makes the statistics of a sample cover every embedding row that the whole task reads."""
    return statistics.replace(lookups=_task_lookups(params, task, statistics.layout))


def task_layout(params: PyTree, task: Task, **options: PerLayer[float]) -> Layout:
    """Finds how a task uses the parameters, without computing anything.

    Raises:
        ValueError: If a layer is too wide, or the per-layer `options` do not match the layers.
    """
    layout = trace_model(task.apply_fn, params, task.inputs).layout
    layout.check_widths()
    for name, value in options.items():
        layout.per_layer(name, value)
    return layout


def freeze_all_but_layers(previous: Subspaces | None, params: PyTree, task: Task) -> Subspaces:
    """Protects a task's biases, norm layers and embedding rows, and leaves its layers free."""
    layout = task_layout(params, task)
    return grow_subspaces(previous, layout, _task_lookups(params, task, layout), lambda _, old: old)
