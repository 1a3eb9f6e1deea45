"""Computes the gradient of a loss at each layer's weights and at its outputs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._tracing.layer_inputs import example_limits
from jaxcl._tracing.layout import Layout
from jaxcl._tracing.model import ApplyFn, trace_model
from jaxcl._tracing.sites import Site
from jaxcl._utils.checks import PerLayer
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.subspaces.linalg import matmul


class LayerGradients(NamedTuple):
    """The gradients of a loss on one batch, in float32.

    Attributes:
        weights: {path: G (*stack, width, outputs)}, the gradient of each layer's weight matrix.
        outputs: {path: Δ (n, outputs)}, the gradient at the outputs of each plain layer. It has a
            row for each row of the layer's inputs X, and G = XᵀΔ unless the examples are limited.
        layout: The policy of every parameter.
    """

    weights: dict[str, Array]
    outputs: dict[str, Array]
    layout: Layout


def layer_gradients(
    apply_fn: ApplyFn,
    loss_fn: Callable[[PyTree], Array],
    params: PyTree,
    inputs: PyTree,
    *,
    max_examples: PerLayer[int] | None = None,
) -> LayerGradients:
    """Differentiates `loss_fn(apply_fn(params, inputs))` in one backward pass.

    `max_examples` limits the rows of Δ as it limits those of X in `collect_samples`. G is always
    that of the whole batch, because under batch norm the gradient of a part points elsewhere.
    """
    model = trace_model(apply_fn, params, inputs)
    leaves, limits = model.layout.layers, example_limits(model, params, inputs, max_examples)
    sites = [site for path in model.plain_layers for site in model.sites[path]]

    # The gradient at an output is the gradient of a zero that is added to it.
    def loss(matrices: dict[str, Array], offsets: list[Array]) -> Array:
        def outputs(site: Site, rows: Array) -> Array:
            return matmul(rows, matrices[site.leaf.path]) + offsets[sites.index(site)]

        changed = {p: leaves[p].from_matrix(matrices[p]).astype(weights[p].dtype) for p in leaves}
        return loss_fn(model.run(replace_leaves(params, changed), inputs, outputs))

    weights = leaves_by_path(params)
    gradients, deltas = jax.grad(loss, (0, 1))(
        {path: leaf.to_matrix(weights[path]).astype(jnp.float32) for path, leaf in leaves.items()},
        [jnp.zeros((site.row_count, site.leaf.outputs), jnp.float32) for site in sites],
    )

    def limited(site: Site) -> Array:
        rows, shape = deltas[sites.index(site)], site.product.shape[len(site.product.groups) :]
        return rows[: limits[site] * len(rows) // shape[0]] if site in limits else rows

    outputs = {p: jnp.concatenate(list(map(limited, model.sites[p]))) for p in model.plain_layers}
    return LayerGradients(gradients, outputs, model.layout)
