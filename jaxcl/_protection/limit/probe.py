"""Held-out old inputs with their old predictions, on which the real KL divergence is measured."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._protection.collect.batch_loop import collect
from jaxcl._protection.limit.likelihoods import LIKELIHOODS
from jaxcl._protection.limit.predictions import (
    Predictions,
    check_logits,
    read_predictions,
    with_predictions,
)
from jaxcl._tracing.layer_inputs import read_layer_inputs
from jaxcl._tracing.layout import Layout
from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.padding import MaskFn
from jaxcl._tracing.rewrites import at_full_precision
from jaxcl._tracing.traceable import traceable_model
from jaxcl._utils.checks import check_choice
from jaxcl._utils.eager import eager_check
from jaxcl._utils.pytrees import PyTree, replace_leaves
from jaxcl.errors import InputError


class Probe(struct.PyTreeNode):
    """Old inputs and the model's predictions on them. It comes from `collect_probe`.

    It holds your data, so jaxcl never puts it in a file or in an optimizer's state. JAX's
    persistent compilation cache would store it with a step that holds it as a constant.

    Attributes:
        stacks: For each shape of batch, the inputs and their predictions, stacked over the batches.
        params: The model's arrays. They stand in for those that an optimizer does not see.
        lookups: {path: (rows,)}, the rows of each embedding that the inputs read.
        apply_fn: The model, as a function of `params`.
        layout: How it uses each parameter.
        likelihood: How its outputs are read, or None for the curvature's way.
    """

    stacks: list[tuple[PyTree, Predictions]] = struct.field(repr=False)
    params: PyTree = struct.field(repr=False)
    lookups: dict[str, Array] = struct.field(repr=False)
    apply_fn: ApplyFn = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)
    likelihood: str | None = struct.field(pytree_node=False)

    def divergence(self, weights: Mapping[str, Array]) -> Array:
        """Returns the mean KL(old ‖ new), with the new values {path: θ} of some parameters."""
        likelihood = str(self.likelihood)
        predict = with_predictions(self.apply_fn, likelihood)
        params = replace_leaves(self.params, weights)

        def measure(batch: tuple[PyTree, Predictions]) -> tuple[Array, Array]:
            inputs, old = batch
            return old.divergences(at_full_precision(lambda: predict(params, inputs)), likelihood)

        totals, counts = zip(*(jax.lax.map(measure, stack) for stack in self.stacks), strict=True)
        return jnp.asarray(sum(map(jnp.sum, totals)) / sum(map(jnp.sum, counts)))

    def check_logits(self) -> None:
        """Raises if its outputs look like probabilities, where its likelihood expects logits."""
        evidence = jnp.concatenate([old.evidence for _, old in self.stacks])
        check_logits(evidence.sum(axis=0), self.likelihood)


def collect_probe(
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    input_mask: MaskFn | None = None,
    batch_norm: str | None = None,
    likelihood: str | None = None,
) -> Probe:
    """Records a model's predictions on old inputs, so that a limit can measure how far they move.

    It needs no labels. The result holds the inputs, their outputs in float32 and a copy of the
    parameters, and each measurement runs the model on all of it. Some hundred examples or a
    thousand tokens are enough.

    Args:
        apply_fn: The model in evaluation mode, as for `collect_curvature`. After
            `extend_protection`, it is the changed model.
        params: Its parameters. Their predictions are the ones to keep.
        batches: An iterable of old `inputs` that the curvature was not collected on.
        input_mask: Leaves out the predictions at padding, as in `collect_curvature`.
        batch_norm: How you handle batch norm, as in `collect_moments`.
        likelihood: How the outputs are read. The default is the curvature's.

    Raises:
        InputError: If there is no data, or the outputs are NaN or are not predictions.
    """
    if likelihood is not None:
        check_choice("likelihood", likelihood, LIKELIHOODS)
    apply_fn, params = traceable_model(apply_fn, params, may_train=batch_norm == "batch")
    predict = with_predictions(apply_fn, likelihood)
    by_shape, lookups = collections.defaultdict(list), dict[str, Array]()

    def read(key: None, index: int, total: None, params: PyTree, inputs: PyTree) -> Any:
        counts = read_layer_inputs(predict, params, inputs, input_mask=input_mask).lookups()
        return (inputs, read_predictions(predict, params, inputs, input_mask)), counts

    results: list[Any] = []
    _, model = collect(
        read,
        None,
        predict,
        params,
        batches,
        input_mask=input_mask,
        batch_norm=batch_norm,
        kept=results,
    )
    for batch, counts in results:
        _check_finite(batch[1])
        by_shape[jax.tree.structure(batch), *map(jnp.shape, jax.tree.leaves(batch))].append(batch)
        lookups |= {path: (count > 0) | lookups.get(path, False) for path, count in counts.items()}
    stacks = [jax.tree.map(lambda *arrays: jnp.stack(arrays), *same) for same in by_shape.values()]
    # A copy, in case the user's step donates the weights.
    return Probe(
        stacks, jax.tree.map(jnp.copy, params), lookups, apply_fn, model.layout, likelihood
    )


@eager_check
def _check_finite(predictions: Predictions) -> None:
    if not jnp.isfinite(predictions.divergences(predictions.outputs, "categorical")[0]).all():
        raise InputError("The model's outputs on these inputs are NaN or infinite.")
