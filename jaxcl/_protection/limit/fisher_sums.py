"""The sums from which a task's Fisher matrix is estimated, and how one batch adds to them."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._protection.limit.curvature import diagonal_paths, join_uses
from jaxcl._protection.limit.likelihoods import LIKELIHOODS
from jaxcl._protection.limit.predictions import evidence_of_probabilities, real_predictions
from jaxcl._tracing.layer_inputs import LayerInputs
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.model import TracedModel
from jaxcl._tracing.output_gradients import (
    OutputGradients,
    gradient_energies,
    read_output_gradients,
)
from jaxcl._tracing.roles import Role
from jaxcl._tracing.sites import Site
from jaxcl._utils.devices import replicated
from jaxcl._utils.memory import check_fits
from jaxcl._utils.pytrees import PyTree
from jaxcl.subspaces.linalg import divide_or_zero
from jaxcl.subspaces.moments import AnyMoment, zero_moment

# A sketch finds its leading eigenvectors well only if it has several columns for each.
_OVERSAMPLING = 4
# The sums, the next batch's, the eigenvectors and the workspace of `eigh`.
_WORKING_COPIES = 4

LayerSums = tuple[AnyMoment, AnyMoment]


class FisherSums(struct.PyTreeNode):
    """Sums over the batches of one task.

    Attributes:
        layers: {path: (Σ xxᵀ, Σ δδᵀ)}, of each layer's inputs and of its outputs' gradients.
        energies: {path: (Σ ‖G‖², what K-FAC predicts for that)}, for the gradients G of the layers
            that read several rows of one example.
        squares: {path: Σ g²}, of each batch's gradient, for the diagonal Fisher matrices.
        lookups: {path: (rows,)}, how often each row of an embedding was read.
        predictions: The number of predictions, which are examples or tokens.
        batches: The number of batches.
        evidence: The `evidence_of_probabilities` of the outputs.
        depth: The number of times that the task applies a layer.
        layout: The policy of every parameter.
    """

    layers: dict[str, LayerSums]
    energies: dict[str, tuple[Array, Array]]
    squares: dict[str, Array]
    lookups: dict[str, Array]
    predictions: Array
    batches: Array
    evidence: Array
    depth: Array
    layout: Layout = struct.field(pytree_node=False)

    def joined(self, other: Self) -> Self:
        """Returns the sums over both sets of batches."""
        layout = join_uses(self.layout, other.layout)
        return self.replace(
            layers=add_by_path(layout.layers, self.layers, other.layers),
            energies=add_by_path(
                (self.energies | other.energies).keys(), self.energies, other.energies
            ),
            squares=add_by_path(diagonal_paths(layout), self.squares, other.squares),
            lookups=add_by_path(layout.tables, self.lookups, other.lookups),
            predictions=self.predictions + other.predictions,
            batches=self.batches + other.batches,
            evidence=self.evidence + other.evidence,
            depth=jnp.maximum(self.depth, other.depth),
            layout=layout,
        )


def add_by_path(paths: Collection[str], *parts: Mapping[str, Any]) -> dict[str, Any]:
    """Adds up the entries that the parts have for each path. Flags add as a logical or."""

    def add(first: Array, *others: Array) -> Array:
        return sum(others, first)

    return {p: jax.tree.map(add, *(part[p] for part in parts if p in part)) for p in paths}


def _with_forms(model: TracedModel, diagonal: Collection[str]) -> TracedModel:
    """Marks the parameters with a diagonal Fisher matrix, and freezes other tied embeddings."""

    def with_form(leaf: Leaf) -> Leaf:
        if leaf.path in diagonal and leaf.policy != Policy.FREE:
            return Leaf(leaf.path, leaf.shape, Policy.PROJECTED, Role.DIAGONAL)
        # The Fisher matrices of its two uses have no eigenvectors in common.
        is_tied = leaf.input_axes is not None and leaf.lookup_axis is not None
        return leaf.frozen(Role.TIED) if is_tied else leaf

    layout = Layout(tuple(map(with_form, model.layout.leaves)))
    return dataclasses.replace(
        model,
        layout=layout,
        sites={path: model.sites[path] for path in layout.layers},
        lookups=[lookup for lookup in model.lookups if lookup.leaf.path in layout.tables],
    )


def _depth(sites: Sequence[Site]) -> int:
    """Counts how often a weight is applied. The effects of its uses add up, as layers' do."""
    return sum(math.prod(site.operand.loop_shape) for site in sites)


def _columns(size: int, rank: int | None) -> int:
    return size if rank is None else min(size, _OVERSAMPLING * rank)


def _check_memory(layout: Layout, rank: int | None) -> None:
    numbers = sum(
        leaf.groups * size * _columns(size, rank)
        for leaf in layout.layers.values()
        for size in (leaf.width, leaf.outputs)
    )
    check_fits(
        f"The Kronecker factors of {len(layout.layers)} layer(s), with rank={rank},",
        _WORKING_COPIES * 4 * numbers,
        on_device=True,
        advice="Pass a lower rank, or fewer layers with layers=, which freezes the others.",
    )


def _layer_moments(
    leaf: Leaf, batch: LayerInputs, gradients: OutputGradients, rank: int | None
) -> LayerSums:
    def zero(size: int) -> AnyMoment:
        return zero_moment(size, _columns(size, rank), stack=leaf.stack)

    def add_inputs(moment: AnyMoment, rows: Array, is_real: Array) -> AnyMoment:
        return moment.add(rows).replace(count=moment.count + jnp.sum(is_real, dtype=jnp.float32))

    inputs = batch.fold(leaf.path, add_inputs, zero(leaf.width))
    outputs = gradients.fold(leaf.path, lambda total, rows: total.add(rows), zero(leaf.outputs))
    if leaf.path not in gradients.weights:
        return inputs, outputs.replace(count=inputs.count)
    # The scores of different predictions are independent, so GᵀG has the mean Σ ‖x‖² δδᵀ.
    scale = divide_or_zero(inputs.count, inputs.trace)
    outputs = jax.tree.map(lambda total: (total.T * scale).T, outputs)
    return inputs, outputs.replace(count=jnp.minimum(inputs.count, leaf.width))


def kfac_energy(inputs: AnyMoment, outputs: AnyMoment) -> Array:
    """Returns the mean of ‖G‖² for a layer's gradient G, if its rows are independent."""
    return divide_or_zero(inputs.trace, inputs.count) * outputs.trace


def measure_batch(
    key: Array,
    batch: LayerInputs,
    params: PyTree,
    inputs: PyTree,
    *,
    likelihood: str,
    rank: int | None,
    diagonal: Collection[str],
    draws: int | Array,
) -> FisherSums:
    """Returns the sums of one batch, which was read from a model `with_predictions`.

    `draws` is the number of gradients that it adds to `energies`. If traced, it is 0 or 1.
    """
    model = _with_forms(batch.model, diagonal)
    batch, layout = dataclasses.replace(batch, model=model), model.layout
    _check_memory(layout, rank)
    masks, diagonal = real_predictions(model.program, batch.masks), diagonal_paths(layout)

    def scores(key: Array, outputs: list[Array]) -> list[Array]:
        def score(key: Array, output: Array, is_real: Array) -> Array:
            signs = jax.random.rademacher(key, output.shape, jnp.float32)
            return jnp.where(is_real[..., None], LIKELIHOODS[likelihood].score(output, signs), 0)

        return list(map(score, jax.random.split(key, len(outputs)), outputs, masks))

    outputs, gradients = read_output_gradients(
        model, params, inputs, functools.partial(scores, key), others=diagonal
    )
    layers = {p: _layer_moments(leaf, batch, gradients, rank) for p, leaf in layout.layers.items()}
    # K-FAC takes the rows of one example to be independent, which pooled tokens are far from.
    examples = min((len(x) for x in jax.tree.leaves(inputs) if jnp.size(x) > 1), default=1)
    pooled = [p for p in layers if batch.row_count(p) > examples and p not in gradients.weights]
    keys = jax.random.split(key, draws if isinstance(draws, int) else 1)
    # The factor L allows for the uses of a shared layer already.
    uses = {p: max(_depth(model.sites[p]) // layout.by_path[p].groups, 1) for p in pooled}
    expected = {path: uses[path] * kfac_energy(*layers[path]) for path in pooled}
    measure = functools.partial(gradient_energies, keys, model, params, inputs, scores, pooled)
    found = jax.lax.cond(draws > 0, measure, lambda: expected) if pooled else {}
    sums = FisherSums(
        layers=layers,
        energies={path: (draws * found[path], draws * expected[path]) for path in pooled},
        squares={},
        lookups=batch.lookups(),
        predictions=sum((jnp.sum(mask, dtype=jnp.float32) for mask in masks), jnp.float32(0)),
        batches=jnp.float32(1),
        evidence=evidence_of_probabilities(outputs, masks),
        depth=jnp.int32(sum(map(_depth, model.sites.values())) + len(diagonal)),
        layout=layout,
    )
    squares = {path: jnp.square(gradients.weights[path].astype(jnp.float32)) for path in diagonal}
    return replicated(sums).replace(squares=squares)
