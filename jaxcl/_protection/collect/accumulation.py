"""The pure functions that add one batch to a task's moments or samples."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._protection.collect.marks import mark_weights
from jaxcl._protection.collect.mode import check_mode
from jaxcl._protection.collect.sharding import (
    Shardings,
    check_statistics_fit,
    layer_sharding,
    placed,
    weight_shardings,
)
from jaxcl._protection.collect.statistics import Moments, Reservoir, Samples, layer_keys
from jaxcl._tracing.batches import BatchConverter
from jaxcl._tracing.layer_inputs import LayerInputs, read_layer_inputs
from jaxcl._tracing.layout import Leaf
from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.padding import MaskFn
from jaxcl._tracing.traceable import traceable_model
from jaxcl._utils.checks import PerLayer, check_count, check_layers
from jaxcl._utils.devices import replicated
from jaxcl._utils.pytrees import PyTree
from jaxcl._utils.selectors import Selector
from jaxcl.subspaces.moments import AnyMoment, zero_moment
from jaxcl.subspaces.row_norms import NORM_BINS, norm_histogram, unit_rows


def update_moments(
    moments: Moments | None,
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    *,
    input_mask: MaskFn | None = None,
    batch_norm: str | None = None,
    batch_mean: bool = False,
    max_examples: PerLayer[int] | None = None,
    layers: Selector = None,
    sketch_rank: PerLayer[int] | None = None,
    normalize: bool = False,
) -> Moments:
    """Adds one batch to `moments`, which may be None. This is the step of `collect_moments`."""
    apply_fn, params = traceable_model(apply_fn, params, may_train=batch_norm == "batch")
    inputs = BatchConverter(apply_fn, params, input_mask)(inputs)
    batch = read_layer_inputs(
        apply_fn,
        params,
        inputs,
        input_mask=input_mask,
        max_examples=max_examples,
        batch_mean=batch_mean,
        layers=layers,
    )
    check_mode(batch.model, params, inputs, batch_norm=batch_norm)
    shardings = weight_shardings(params)
    return add_batch(
        moments, batch, params, shardings, sketch_rank=sketch_rank, normalize=normalize
    )


def add_batch(
    moments: Moments | None,
    batch: LayerInputs,
    params: PyTree,
    shardings: Shardings,
    *,
    sketch_rank: PerLayer[int] | None,
    normalize: bool,
) -> Moments:
    """Adds the layers' inputs on one batch to `moments`, sharded like the given weights."""
    layout = batch.model.layout
    columns = {path: leaf.width for path, leaf in layout.layers.items()}
    if sketch_rank is not None:
        check_layers(check_count, "sketch_rank", sketch_rank)
        ranks = layout.per_layer("sketch_rank", sketch_rank)
        columns = {path: min(width, ranks[path]) for path, width in columns.items()}

    def identify(path: str) -> Hashable:
        return batch.signature(path), columns[path]

    check_statistics_fit(layout, identify, columns=columns, shardings=shardings)

    def measure(leaf: Leaf) -> AnyMoment:
        zero = zero_moment(leaf.width, columns[leaf.path], stack=leaf.stack)
        zero = zero.replace(
            norms=jnp.zeros((*leaf.stack, NORM_BINS), jnp.float32),
            unit_sum=jnp.zeros((*leaf.stack, leaf.width), jnp.float32),
        )
        moment = batch.fold(leaf.path, functools.partial(_add_rows, normalize=normalize), zero)
        return placed(leaf, replicated(moment), layer_sharding(leaf, shardings.get(leaf.path)))

    new = Moments.of(layout, replicated(batch.lookups()), identify, measure)
    new = new.replace(is_normalized=normalize, marks=mark_weights(batch.model, params))
    return new if moments is None else moments.joined(new)


def _add_rows(moment: AnyMoment, rows: Array, is_real: Array, *, normalize: bool) -> AnyMoment:
    assert moment.norms is not None
    assert moment.unit_sum is not None
    units = unit_rows(rows)
    rows = units if normalize else rows
    return moment.add(rows).replace(
        count=moment.count + jnp.sum(is_real),
        norms=moment.norms + norm_histogram(rows),
        unit_sum=moment.unit_sum + units.sum(axis=0),
    )


def update_samples(
    key: Array,
    samples: Samples | None,
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    *,
    max_samples: int | None = 300,
    input_mask: MaskFn | None = None,
    batch_norm: str | None = None,
    max_examples: PerLayer[int] | None = None,
    layers: Selector = None,
    normalize: bool = False,
) -> Samples:
    """Adds one batch to `samples`, which may be None. This is the step of `collect_samples`."""
    if max_samples is not None:
        check_count("max_samples", max_samples)
    apply_fn, params = traceable_model(apply_fn, params, may_train=batch_norm == "batch")
    inputs = BatchConverter(apply_fn, params, input_mask)(inputs)
    batch = read_layer_inputs(
        apply_fn, params, inputs, input_mask=input_mask, max_examples=max_examples, layers=layers
    )
    check_mode(batch.model, params, inputs, batch_norm=batch_norm)
    keys = layer_keys(key, batch.model.layout)

    def add(state: tuple[Array, Reservoir], rows: Array, is_real: Array) -> tuple[Array, Reservoir]:
        (key, draw_key), kept = jax.random.split(state[0]), state[1]
        # Without a limit all rows get the same priority, and so keep their order.
        draws = jnp.zeros(is_real.shape, jnp.float32)
        if max_samples is not None:
            draws = jax.random.uniform(draw_key, is_real.shape, jnp.float32)
        draws = jnp.where(is_real, draws, -1)
        # A bad row always wins its place, so that it is reported and not sampled away.
        draws = jnp.where(jnp.all(jnp.isfinite(rows), axis=1), draws, 2)
        return key, kept.joined(
            Reservoir(unit_rows(rows) if normalize else rows, draws), len(kept.priorities)
        )

    def draw(leaf: Leaf) -> Reservoir:
        count = batch.row_count(leaf.path)
        shape = (*leaf.stack, min(count, max_samples or count))
        empty = Reservoir(jnp.zeros((*shape, leaf.width), "float32"), -jnp.ones(shape, "float32"))
        return batch.fold(leaf.path, add, (keys[leaf.path], empty))[1]

    new = replicated(Samples.of(batch.model.layout, batch.lookups(), batch.signature, draw))
    new = new.replace(marks=mark_weights(batch.model, params))
    return new if samples is None else samples.joined(new, max_samples=max_samples)
