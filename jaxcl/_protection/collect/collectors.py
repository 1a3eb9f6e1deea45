"""Streams a task's batches through a model, and collects statistics of its layers' inputs."""

import functools
from collections.abc import Iterable

import jax
from jax import Array

from jaxcl._protection.collect.accumulation import add_batch, update_samples
from jaxcl._protection.collect.batch_loop import collect
from jaxcl._protection.collect.sharding import weight_shardings
from jaxcl._protection.collect.statistics import Moments, Samples
from jaxcl._tracing.adapters import mark_fresh_adapters
from jaxcl._tracing.layer_inputs import read_layer_inputs
from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.padding import MaskFn
from jaxcl._tracing.traceable import traceable_model
from jaxcl._utils.checks import PerLayer
from jaxcl._utils.pytrees import PyTree
from jaxcl._utils.selectors import Selector


def collect_moments(
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    input_mask: MaskFn | None = None,
    batch_norm: str | None = None,
    batch_mean: bool = False,
    max_examples: PerLayer[int] | None = None,
    layers: Selector = None,
    sketch_rank: PerLayer[int] | None = None,
    normalize: bool = False,
) -> Moments:
    """Finds a model's layers, and sums XᵀX over their inputs X. Memory does not grow with the data.

    Args:
        apply_fn: The model in evaluation mode, as any JAX function `apply_fn(params, inputs)`.
        params: Its parameters, in the tree that the optimizer will see.
        batches: An iterable of `inputs` from the task to protect. Each is any pytree.
        input_mask: Leaves out padding that the model itself ignores. It is a function of `inputs`
            that is True for real tokens, with a shape such as (batch, length), or (batch,) for
            padded examples. If several inputs start with the same (batch, length), it gives a tree
            like `inputs`, of masks or None.
        batch_norm: How you handle batch norm, which a model that has it must be told. Its running
            statistics stay "frozen" from now on, or you keep a copy "per_task". With "batch", the
            model also predicts with each batch's statistics, and only these batches are protected.
        batch_mean: Whether each layer's inputs are first averaged over the batch, as in Adam-NSCL's
            code. The result then depends on the batches, and misses inputs that cancel.
        max_examples: How many examples of each batch a layer reads, for all layers or for each,
            as in GPM's code. The model still runs on the whole batch, which matters to batch norm.
            Layers with groups, in a loop or with a custom derivative read all examples.
        layers: The only layers and embeddings to collect: globs on "/"-joined paths, or an
            optax-style mask. The others are frozen, and cost no memory.
        sketch_rank: Keeps a Nyström sketch (width, sketch_rank) and the exact trace in place of
            XᵀX, for all layers or for each. A rule finds at most that many directions in it.
        normalize: Whether every row is scaled to norm 1, so that a few huge tokens cannot take
            all the energy. Language models need it.

    Raises:
        InputError: If there is no data, the model is in training mode, a layer's inputs are not
            finite, or the moments of all layers would not fit on a device.
    """
    apply_fn, params = traceable_model(apply_fn, params, may_train=batch_norm == "batch")
    read = functools.partial(
        read_layer_inputs,
        apply_fn,
        input_mask=input_mask,
        batch_mean=batch_mean,
        max_examples=max_examples,
        layers=layers,
    )
    shardings = weight_shardings(params)  # Inside `jit`, Auto axes would not show.

    def update(
        _: None, index: int, moments: Moments | None, params: PyTree, inputs: PyTree
    ) -> Moments:
        batch = read(params, inputs)
        return add_batch(
            moments, batch, params, shardings, sketch_rank=sketch_rank, normalize=normalize
        )

    moments, model = collect(
        update,
        None,
        apply_fn,
        params,
        batches,
        input_mask=input_mask,
        batch_norm=batch_norm,
        max_examples=max_examples,
    )
    moments.check_finite()
    return moments.replace(layout=mark_fresh_adapters(moments.layout, model, params))


def collect_samples(
    key: Array,
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    max_samples: int | None = 300,
    input_mask: MaskFn | None = None,
    batch_norm: str | None = None,
    max_examples: PerLayer[int] | None = None,
    layers: Selector = None,
    normalize: bool = False,
) -> Samples:
    """Finds a model's layers, and draws a uniform sample of each one's input rows.

    Args:
        key: The random key that draws the sample.
        apply_fn: The model in evaluation mode, as any JAX function `apply_fn(params, inputs)`.
        params: Its parameters, in the tree that the optimizer will see.
        batches: An iterable of `inputs` from the task to protect. Each is any pytree.
        max_samples: The most rows kept for a layer. Every token or patch is a row. None keeps
            all rows in their order, so that memory grows with the data.
        input_mask: Leaves out padding, as in `collect_moments`.
        batch_norm: How you handle batch norm, as in `collect_moments`.
        max_examples: Limits the examples that a layer reads, as in `collect_moments`.
        layers: The only layers to collect, as in `collect_moments`.
        normalize: Whether every row is scaled to norm 1, as in `collect_moments`.

    Raises:
        InputError: If there is no data, or a layer's inputs are not finite.
    """
    apply_fn, params = traceable_model(apply_fn, params, may_train=batch_norm == "batch")
    add = functools.partial(
        update_samples,
        max_samples=max_samples,
        input_mask=input_mask,
        batch_norm=batch_norm,
        max_examples=max_examples,
        layers=layers,
        normalize=normalize,
    )

    def update(
        key: Array, index: int, samples: Samples | None, params: PyTree, inputs: PyTree
    ) -> Samples:
        return add(jax.random.fold_in(key, index), samples, apply_fn, params, inputs)

    samples, model = collect(
        update,
        key,
        apply_fn,
        params,
        batches,
        input_mask=input_mask,
        batch_norm=batch_norm,
        max_examples=max_examples,
    )
    samples.check_finite()
    return samples.replace(layout=mark_fresh_adapters(samples.layout, model, params))
