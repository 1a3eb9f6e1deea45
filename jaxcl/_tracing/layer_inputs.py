"""One batch, as a model's layers and tables see it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._tracing.model import ApplyFn, TracedModel, trace_model
from jaxcl._tracing.padding import MaskFn, TokenMask, follow_masks
from jaxcl._tracing.program import Operand
from jaxcl._tracing.sites import Lookup, Site
from jaxcl._tracing.traceable import traceable_inputs, traceable_model, with_options
from jaxcl._utils.pytrees import PyTree

State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class Batch:
    """A traced model, with what each site and lookup reads and the masks of real tokens.

    If it `is_averaged`, `fold` gives only the rows of the batch's mean.
    """

    model: TracedModel
    values: Mapping[Site | Lookup, Array]
    masks: Sequence[TokenMask]
    is_averaged: bool = False

    def _is_real(
        self, operand: Operand, origins: Sequence[int | None], shape: Sequence[int]
    ) -> Array:
        spread = (mask.spread(operand, origins, shape) for mask in self.masks)
        everything = jnp.ones((*operand.loop_shape, *shape), bool)
        return functools.reduce(jnp.logical_and, (m for m in spread if m is not None), everything)

    def row_count(self, path: str) -> int:
        """The most rows that a group of the layer has, padding included."""
        counts = np.zeros(self.model.layout.by_path[path].groups, int)
        for site in self.model.sites[path]:
            counts[list(site.groups)] += site.row_count
        return int(counts.max())

    def fold(self, path: str, add: Callable[[State, Array, Array], State], state: State) -> State:
        """Feeds all rows of a layer to `add(state, rows, is_real)`, a bounded number at a time.

        `add` works on one group, with rows (n, width) that are zero where the mask (n,) is False.
        Each array of `state` starts with the layer's `stack` shape.
        """
        leaf = self.model.layout.by_path[path]
        for site in self.model.sites[path]:

            def add_groups(state: State, rows: Array, is_real: Array, site: Site = site) -> State:
                if not leaf.stack:
                    return add(state, rows[0], is_real[0])
                groups = np.array(site.groups)
                new = jax.vmap(add)(jax.tree.map(lambda all: all[groups], state), rows, is_real)
                return jax.tree.map(lambda all, part: all.at[groups].set(part), state, new)

            is_real = self._is_real(site.operand, site.product.origins, site.product.shape)
            if site.row_count and self.is_averaged:
                rows = site.mean_rows(self.values[site])
                state = add_groups(state, rows, jnp.ones(rows.shape[:2], bool))
            elif site.row_count:
                state = site.fold(add_groups, state, self.values[site], is_real)
        return state

    def rows(self, path: str) -> Array:
        """All rows (*stack, n, width) of a layer at once. A group with fewer ends in zeros."""
        leaf = self.model.layout.by_path[path]
        rows = jnp.zeros((leaf.groups, self.row_count(path), leaf.width), jnp.float32)
        filled = np.zeros(leaf.groups, int)
        for site in self.model.sites[path]:
            groups = np.array(site.groups)
            places = filled[groups, None] + np.arange(site.row_count)
            rows = rows.at[groups[:, None], places].set(site.rows(self.values[site]))
            filled[groups] += site.row_count
        return rows.reshape(*leaf.stack, *rows.shape[1:])

    def lookups(self) -> dict[str, Array]:
        """{path: how often each row is read}, for each table."""
        counts: dict[str, Array] = {}
        for lookup in self.model.lookups:
            indices, path = self.values[lookup], lookup.leaf.path
            shape = indices.shape[len(lookup.operand.loop_shape) :]
            is_real = self._is_real(lookup.operand, range(len(shape)), shape)
            counts[path] = counts.get(path, 0) + lookup.counts(indices, is_real)
        return counts


def read_batch(
    apply_fn: ApplyFn, params: PyTree, inputs: PyTree, *, input_mask: MaskFn | None = None
) -> Batch:
    """Traces and evaluates `apply_fn(params, inputs)`."""
    (apply_fn, params), inputs = traceable_model(apply_fn, params), traceable_inputs(inputs)
    model = trace_model(apply_fn, params, inputs)
    masks = []
    if input_mask is not None:
        masks = follow_masks(model.program, params, inputs, input_mask(with_options(inputs)))
    return Batch(model, model.record(params, inputs), masks)
