"""Streams a task's data through a model, and keeps what the rules need of each layer's inputs."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._checks import check_count
from jaxcl.layers.layout import Layout, PyTree
from jaxcl.layers.signals import layer_inputs
from jaxcl.layers.tracing import ApplyFn, trace_model
from jaxcl.subspaces.energy import Moment, accumulate


class Moments(struct.PyTreeNode):
    """The second moment of each layer's inputs.

    Attributes:
        layers: {path: moment}, for each projected parameter.
        layout: The policy of every parameter.
    """

    layers: dict[str, Moment]
    layout: Layout


class Samples(struct.PyTreeNode):
    """A uniform sample of each layer's input rows: the transposes of LMSP's matrices R.

    Attributes:
        layers: {path: (n, width)}, for each projected parameter.
        priorities: {path: (n,)}, the random numbers by which those rows were kept.
        layout: The policy of every parameter.
    """

    layers: dict[str, Array]
    priorities: dict[str, Array]
    layout: Layout


Collected = TypeVar("Collected", Moments, Samples)


def _joint_layout(collected: Moments | Samples | None, layout: Layout) -> Layout:
    return layout if collected is None else collected.layout.tightened(layout.leaves)


def update_moments(
    moments: Moments | None, apply_fn: ApplyFn, params: PyTree, inputs: PyTree
) -> Moments:
    """Adds one batch to `moments`, or starts from None. The pure step of `collect_moments`."""
    rows, layout = layer_inputs(apply_fn, params, inputs)
    layout = _joint_layout(moments, layout)
    layers = {}
    for path, leaf in layout.layers.items():
        known = moments.layers.get(path) if moments else None
        moment = known or Moment.zero(leaf.width)
        layers[path] = accumulate(moment, rows[path]) if path in rows else moment
    return Moments(layers, layout)


def update_samples(
    key: Array,
    samples: Samples | None,
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    *,
    max_samples: int = 300,
) -> Samples:
    """Offers one batch to `samples`, or starts from None. The pure step of `collect_samples`."""
    rows, layout = layer_inputs(apply_fn, params, inputs)
    layout = _joint_layout(samples, layout)
    layers, priorities = {}, {}
    for index, (path, leaf) in enumerate(layout.layers.items()):
        pool = rows.get(path, jnp.zeros((0, leaf.width), jnp.float32))
        draws = jax.random.uniform(jax.random.fold_in(key, index), pool.shape[:1], jnp.float32)
        # A bad row always wins its place, so that it is reported and not sampled away.
        draws = jnp.where(jnp.all(jnp.isfinite(pool), axis=1), draws, jnp.inf)
        if samples is not None and path in samples.layers:
            pool = jnp.concatenate([samples.layers[path], pool])
            draws = jnp.concatenate([samples.priorities[path], draws])
        priorities[path], kept = jax.lax.top_k(draws, min(max_samples, len(draws)))
        layers[path] = pool[kept]
    return Samples(layers, priorities, layout)


def check_finite(layers: Mapping[str, PyTree], layout: Layout, *, what: str = "inputs") -> None:
    """Raises for the first layer with a NaN or an infinity. Values under `jit` are not known."""
    for path in layout.layers:
        for array in jax.tree.leaves(layers.get(path)):
            if not isinstance(array, jax.core.Tracer) and not np.isfinite(array).all():
                raise ValueError(
                    f"The {what} of layer {path!r} are NaN, infinite or too large for float32."
                )


def _collect(
    update: Callable[[int, Collected | None, PyTree, PyTree], Collected],
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
) -> Collected:
    if hasattr(batches, "shape") or isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of batches. For a single one, pass [inputs].")
    collected: Collected | None = None
    compiled = jax.jit(update)
    for index, inputs in enumerate(batches):
        sizes = [np.size(array) for array in jax.tree.leaves(inputs)]
        if any(sizes):
            if collected is None:
                trace_model(
                    apply_fn, params, inputs
                )  # Outside `jit` it can tell a closed-over leaf.
            # Waiting keeps batches from piling up in JAX's queue.
            collected = jax.block_until_ready(compiled(index, collected, params, inputs))
    if collected is None:
        raise ValueError("batches holds no data. Is it an iterator that was used up before?")
    check_finite(collected.layers, collected.layout)
    return collected


def collect_moments(apply_fn: ApplyFn, params: PyTree, batches: Iterable[PyTree]) -> Moments:
    """Finds a model's layers, and sums XᵀX over their inputs X. Memory does not grow with the data.

    Args:
        apply_fn: The model in evaluation mode, as any JAX function `apply_fn(params, inputs)`.
        params: Its parameters, in the tree that the optimizer will see.
        batches: An iterable of `inputs` from the task to protect.

    Raises:
        ValueError: If there is no data, or a layer's inputs are not finite.
    """

    def update(_: int, moments: Moments | None, params: PyTree, inputs: PyTree) -> Moments:
        return update_moments(moments, apply_fn, params, inputs)

    return _collect(update, apply_fn, params, batches)


def collect_samples(
    key: Array,
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    max_samples: int = 300,
) -> Samples:
    """Finds a model's layers, and draws a uniform sample of each one's input rows.

    Args:
        key: Draws the sample.
        apply_fn: The model in evaluation mode, as any JAX function `apply_fn(params, inputs)`.
        params: Its parameters, in the tree that the optimizer will see.
        batches: An iterable of `inputs` from the task to protect.
        max_samples: The most rows kept for a layer. In a convolution every patch is a row.

    Raises:
        ValueError: If there is no data, or a layer's inputs are not finite.
    """
    check_count("max_samples", max_samples)
    offer = functools.partial(update_samples, max_samples=max_samples)

    def update(index: int, samples: Samples | None, params: PyTree, inputs: PyTree) -> Samples:
        return offer(jax.random.fold_in(key, index), samples, apply_fn, params, inputs)

    return _collect(update, apply_fn, params, batches)
