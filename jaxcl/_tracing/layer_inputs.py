"""Reads the inputs of every layer, and the indices of every lookup, on one batch."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._tracing.axes import own_axes
from jaxcl._tracing.batches import BatchConverter
from jaxcl._tracing.model import ApplyFn, TracedModel, trace_model
from jaxcl._tracing.padding import MaskFn, TokenMask, follow_masks
from jaxcl._tracing.program import Operand
from jaxcl._tracing.rewrites import at_full_precision
from jaxcl._tracing.sites import Lookup, Site
from jaxcl._tracing.traceable import restore_static_leaves, traceable_model
from jaxcl._utils.checks import PerLayer, check_count, check_layers
from jaxcl._utils.pytrees import PyTree
from jaxcl._utils.selectors import Selector
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.errors import InputError

State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class LayerInputs:
    """What a model's layers and embedding tables read on one batch.

    Attributes:
        model: The traced model.
        values: The activations at each site, and the indices of each lookup.
        masks: Which tokens are real and which are padding.
        limits: For the sites that do not read the whole batch, how many examples they read.
        batch_mean: Whether `fold` gives only the rows of the batch's mean example.
    """

    model: TracedModel
    values: Mapping[Site | Lookup, Array]
    masks: Sequence[TokenMask]
    limits: Mapping[Site, int]
    batch_mean: bool

    def _is_real(
        self, operand: Operand, origins: Sequence[int | None], shape: Sequence[int]
    ) -> Array:
        spread = (mask.spread(operand, origins, shape) for mask in self.masks)
        everything = jnp.ones((*operand.loop_shape, *shape), bool)
        return functools.reduce(jnp.logical_and, (m for m in spread if m is not None), everything)

    def _read_sites(self, path: str) -> Iterator[tuple[Site, Array, Array]]:
        """Yields each site of a layer with its activations and its mask, cut to its limit."""
        for site in self.model.sites[path]:
            product, activations = site.product, self.values[site]
            is_real = self._is_real(site.operand, product.origins, product.shape)
            if count := self.limits.get(site):
                axis = len(product.groups)
                origin = product.origins[axis] or 0
                activations = jax.lax.slice_in_dim(activations, 0, count, axis=origin)
                is_real = jax.lax.slice_in_dim(is_real, 0, count, axis=axis)
                product = dataclasses.replace(product, shape=is_real.shape)
            yield dataclasses.replace(site, product=product), activations, is_real

    def signature(self, path: str) -> Hashable:
        """Returns a value that is equal for layers that have the same input rows."""
        return self.model.signature(path), *map(self.limits.get, self.model.sites[path])

    def row_count(self, path: str) -> int:
        """Returns the most rows that a group of the layer has, padding included."""
        counts = np.zeros(self.model.layout.by_path[path].groups, int)
        for site in self.model.sites[path]:
            examples = site.product.shape[len(site.product.groups)] if site in self.limits else 1
            counts[list(site.groups)] += site.row_count // examples * self.limits.get(site, 1)
        return int(counts.max())

    def fold(self, path: str, add: Callable[[State, Array, Array], State], state: State) -> State:
        """Feeds all rows of a layer to `add(state, rows, is_real)`, a bounded number at a time.

        `add` works on one group, with rows (n, width) that are zero where the mask (n,) is False.
        Each array of `state` starts with the layer's `stack` shape. `add` must close over no
        sharded array.
        """
        sites = self.model.sites[path]
        return self._with_auto_axes(sites, lambda batch, s: batch._fold(path, add, s), state)

    def _with_auto_axes(
        self, uses: Sequence[Site | Lookup], function: Callable[..., State], *arguments: PyTree
    ) -> State:
        """Calls `function(self, *arguments)`, which reads `uses`, through `with_auto_axes`."""

        def call(values: list[Array], is_real: list[Array], *arguments: PyTree) -> State:
            masks = [
                dataclasses.replace(mask, is_real=real)
                for mask, real in zip(self.masks, is_real, strict=True)
            ]
            own = dict(zip(uses, values, strict=True))
            return function(dataclasses.replace(self, values=own, masks=masks), *arguments)

        values, is_real = [self.values[use] for use in uses], [m.is_real for m in self.masks]
        return with_auto_axes(call, values, is_real, *arguments)

    def _fold(self, path: str, add: Callable[[State, Array, Array], State], state: State) -> State:
        for site, activations, is_real in self._read_sites(path):
            add_groups = functools.partial(site.add_to_groups, add)
            if site.row_count and self.batch_mean:
                rows = site.mean_rows(activations)
                state = add_groups(state, rows, jnp.ones(rows.shape[:2], bool))
            elif site.row_count:
                state = site.fold(add_groups, state, activations, is_real)
        return state

    def lookups(self) -> dict[str, Array]:
        """Returns {path: how often each row is read}, for each embedding table."""
        return self._with_auto_axes(self.model.lookups, LayerInputs._count_lookups)

    def _count_lookups(self) -> dict[str, Array]:
        counts: dict[str, Array] = {}
        for lookup in self.model.lookups:
            indices, path = self.values[lookup], lookup.leaf.path
            shape = indices.shape[len(lookup.operand.loop_shape) :]
            is_real = self._is_real(lookup.operand, range(len(shape)), shape)
            counts[path] = counts.get(path, 0) + lookup.counts(indices, is_real)
        return counts


def example_limits(
    model: TracedModel, params: PyTree, inputs: PyTree, max_examples: PerLayer[int] | None
) -> dict[Site, int]:
    """Returns how many examples each site reads, for the sites that `max_examples` limits.

    Only a plain layer whose rows start with the batch's axis can be limited. That is the first axis
    of the largest input, and it is tracked, because another axis may have the same size.
    """
    if max_examples is None:
        return {}
    limits = model.layout.per_layer("max_examples", max_examples)
    check_layers(check_count, "max_examples", max_examples)
    size = len(max(jax.tree.leaves(inputs), key=jnp.size))
    (examples,) = follow_masks(model.program, params, inputs, np.ones(size, bool))

    def starts_with_examples(site: Site) -> bool:
        axes = examples.operands[site.operand.route[-1]][site.operand.position]
        origins = site.product.origins[len(site.product.groups) :][:1]
        return tuple(axes[origin] for origin in origins if origin is not None) == own_axes((size,))

    return {
        site: limits[path]
        for path in model.plain_layers
        for site in model.sites[path]
        if limits[path] < size and starts_with_examples(site)
    }


def read_layer_inputs(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    *,
    input_mask: MaskFn | None = None,
    max_examples: PerLayer[int] | None = None,
    batch_mean: bool = False,
    layers: Selector = None,
) -> LayerInputs:
    """Traces and evaluates `apply_fn(params, inputs)`, with the options of `collect_moments`."""
    if batch_mean and input_mask is not None:
        raise InputError("batch_mean cannot be combined with input_mask.")
    apply_fn, params = traceable_model(apply_fn, params)
    inputs = BatchConverter(apply_fn, params, input_mask)(inputs)
    model = trace_model(apply_fn, params, inputs).only(layers, params)
    masks = []
    if input_mask is not None:
        masks = follow_masks(
            model.program, params, inputs, input_mask(restore_static_leaves(inputs))
        )
    limits = example_limits(model, params, inputs, max_examples)
    # An accelerator's rounding would add false directions to every later layer's inputs.
    values = at_full_precision(lambda: list(model.record(params, inputs).values()))
    return LayerInputs(model, dict(zip(model.uses, values, strict=True)), masks, limits, batch_mean)
