"""Runs the collectors on a random sample of the current task, for the methods' hooks."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from flax.core import FrozenDict
from jax import Array

from jaxcl._protection.collect.collectors import collect_moments, collect_samples
from jaxcl._protection.collect.statistics import (
    Moments,
    Reservoir,
    Samples,
    check_finite,
    layer_keys,
)
from jaxcl._protection.projection.spaces import Subspaces, protect_task
from jaxcl._tracing.batch_norm import normalizes_by_batch
from jaxcl._tracing.gradients import LayerGradients, layer_gradients
from jaxcl._tracing.layer_inputs import read_layer_inputs
from jaxcl._tracing.layout import Layout
from jaxcl._tracing.model import trace_model
from jaxcl._utils.checks import PerLayer, option_values
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.eager import is_traced
from jaxcl._utils.pytrees import PyTree
from jaxcl._utils.shuffling import permutation
from jaxcl.errors import InputError
from jaxcl.methods.base import Task

T = TypeVar("T")
U = TypeVar("U")
Statistics = TypeVar("Statistics", Moments, Samples)

# A method's step decides on running statistics, and the papers' AlexNet predicts with its batch's.
ANY_BATCH_NORM = "batch"
_LOOKUP_BATCH = 256
# A sample whose activations would take more than this is measured in several parts.
_PART_BYTES = 2**28


def unmarked(statistics: Statistics) -> Statistics:
    """Drops the marks. A method may collect at other weights than it trains, such as TRGP's W̃."""
    return statistics.replace(marks=None)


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

    def _in_parts(self, params: PyTree) -> tuple[Task, PerLayer[int]]:
        """Splits the batch along a new first axis, so that a part's activations fit in memory.

        Returns the parts, and how many examples of each part a layer reads. A model that
        normalises by its batch must see it whole.
        """
        size, inputs = self.batch.size, self.batch.inputs
        program = trace_model(self.batch.apply_fn, params, inputs).program
        least = min(
            size, math.ceil(program.activation_bytes(len(jax.tree.leaves(params))) / _PART_BYTES)
        )
        if least > 1 and normalizes_by_batch(program, params, inputs):
            least = 1
        parts = next(count for count in range(max(least, 1), size + 1) if size % count == 0)
        stacked = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), self.batch)
        counts = jax.tree.map(lambda count: math.ceil(count / parts), self.counts)
        return stacked, counts

    @jax.jit
    def moments(self, params: PyTree) -> Moments:
        """Returns the second moment of each layer's inputs."""
        parts, counts = self._in_parts(params)

        def measure(part: Task) -> tuple[Moments, None]:
            batches = [sharded(part.inputs)]
            moments = collect_moments(
                part.apply_fn, params, batches, batch_norm=ANY_BATCH_NORM, max_examples=counts
            )
            return unmarked(moments), None

        return _sum_and_stack(measure, parts)[0]

    @jax.jit
    def samples(self, params: PyTree) -> Samples:
        """Returns all the input rows of each layer, in the order of the examples."""
        parts, counts = self._in_parts(params)

        def measure(part: Task) -> tuple[dict[str, Array], Samples]:
            samples = collect_samples(
                jax.random.key(0),  # It draws nothing, because no row is left out.
                part.apply_fn,
                params,
                [sharded(part.inputs)],
                max_samples=None,
                batch_norm=ANY_BATCH_NORM,
                max_examples=counts,
            )
            return samples.lookups, unmarked(samples).replace(lookups={})

        lookups, samples = _sum_and_stack(measure, parts)
        leaves = samples.layout.layers
        distinct = {
            path: jax.tree.map(functools.partial(_joined, axis=len(leaves[path].stack)), reservoir)
            for path, reservoir in samples.distinct.items()
        }
        return samples.replace(distinct=distinct, lookups=lookups)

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
        parts, counts = self._in_parts(params)

        def measure(part: Task) -> tuple[dict[str, Array], LayerGradients]:
            def loss_fn(outputs: PyTree) -> Array:
                return part.loss_fn(outputs, part.labels) / parts.size

            inputs = sharded(part.inputs)
            found = layer_gradients(part.apply_fn, loss_fn, params, inputs, max_examples=counts)
            return found.weights, found._replace(weights={})

        weights, found = _sum_and_stack(measure, parts)
        return replicated(
            LayerGradients(weights, jax.tree.map(_joined, found.outputs), found.layout)
        )


def _sum_and_stack(measure: Callable[[Task], tuple[T, U]], parts: Task) -> tuple[T, U]:
    """Measures one part at a time. Sums the first results, and stacks the second."""
    first = jax.tree.map(lambda array: array[0], parts)
    if parts.size == 1:
        total, rest = measure(first)
        return total, jax.tree.map(lambda array: array[None], rest)

    def add(total: T, part: Task) -> tuple[T, U]:
        more, rest = measure(part)
        return optax.tree.add(total, more), rest

    return jax.lax.scan(add, optax.tree.zeros_like(jax.eval_shape(measure, first)[0]), parts)


def _joined(stack: Array, axis: int = 0) -> Array:
    """Concatenates the parts on the first axis of `stack`, along their own `axis`."""
    return jax.lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2)


def draw_rows(
    key: Array, samples: Samples, deltas: dict[str, Array], *, count: int | None
) -> tuple[Samples, dict[str, Array]]:
    """Keeps `count` random rows of each layer that has more, and the same rows of its `deltas`."""
    samples.check_finite()  # The rows that are kept may all be finite.
    return (samples, deltas) if count is None else _draw_rows(key, samples, deltas, count=count)


@functools.partial(quick_jit, static_argnames="count")
def _draw_rows(
    key: Array, samples: Samples, deltas: dict[str, Array], *, count: int
) -> tuple[Samples, dict[str, Array]]:
    def draw(key: Array, reservoir: Reservoir) -> tuple[Reservoir, Array]:
        # Rows of zeros, which padding leaves, come last.
        scores = jax.random.uniform(key, reservoir.priorities.shape) + reservoir.rows.any(axis=1)
        _, kept = jax.lax.top_k(scores, count)
        return jax.tree.map(lambda array: array[kept], reservoir), kept

    keys, distinct, kept = layer_keys(key, samples.layout), dict(samples.distinct), {}
    for path, reservoir in samples.distinct.items():
        if reservoir.priorities.shape[-1] > count:
            draw_groups = samples.layout.layers[path].over_groups(draw)
            distinct[path], kept[path] = draw_groups(keys[path], reservoir)
    deltas = {path: rows[kept.get(samples.sources[path], ...)] for path, rows in deltas.items()}
    return samples.replace(distinct=distinct), deltas


def fold_batches(
    add: Callable[[T, Array, Task], T], total: Any, key: Array, task: Task, size: int
) -> T:
    """Applies `total = add(total, key, batch)` to each of `task.batches(key, size)`.

    Under `jit` the full batches are one loop, so that the program does not grow with the task. The
    first batch comes before the loop, so `total` may start as None.
    """
    if not task.size:
        raise InputError("The task has no examples.")
    order = permutation(key, task.size)
    total, done = add(total, jax.random.fold_in(key, 0), task.take(order[:size])), size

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
        InputError: If a layer is too wide, or the per-layer `options` do not match the layers.
    """
    layout = trace_model(task.apply_fn, params, task.inputs).layout
    layout.check_widths()
    for name, value in options.items():
        layout.per_layer(name, value)
    return layout


def freeze_all_but_layers(previous: Subspaces | None, params: PyTree, task: Task) -> Subspaces:
    """Protects a task's biases, norm layers and embedding rows, and leaves its layers free."""
    layout = task_layout(params, task)
    return protect_task(previous, layout, _task_lookups(params, task, layout), lambda _, old: old)
