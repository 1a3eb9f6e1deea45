"""What passes through each layer on one batch: its inputs, and the gradient at its outputs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl.layers.layout import Layout, PyTree, leaves_by_path
from jaxcl.layers.tracing import ApplyFn, Site, trace_model
from jaxcl.subspaces.linalg import matmul


class Signals(struct.PyTreeNode):
    """Each layer's rows on one batch. Its weight's gradient, as a matrix, is `rowsᵀ @ deltas`.

    Attributes:
        rows: {path: (n, width)}, the inputs. A convolution has a row for every patch.
        deltas: {path: (n, outputs)}, the gradient of the loss at the outputs.
        layout: The policy of every parameter.
    """

    rows: dict[str, Array]
    deltas: dict[str, Array]
    layout: Layout


def _join_sites(sites: list[Site], parts: list[Array]) -> dict[str, Array]:
    by_path: dict[str, list[Array]] = {}
    for site, part in zip(sites, parts, strict=True):
        by_path.setdefault(site.leaf.path, []).append(part.astype(jnp.float32))
    return {path: jnp.concatenate(parts) for path, parts in by_path.items()}


def layer_inputs(
    apply_fn: ApplyFn, params: PyTree, inputs: PyTree
) -> tuple[dict[str, Array], Layout]:
    """Returns each layer's input rows {path: (n, width)} in float32, and the model's layout."""
    model = trace_model(apply_fn, params, inputs)
    rows: list[Array] = []
    model.run(params, inputs, lambda _, site_rows: rows.append(site_rows))
    return _join_sites(list(model.sites.values()), rows), model.layout


def layer_signals(
    apply_fn: ApplyFn, loss_fn: Callable[[PyTree], Array], params: PyTree, inputs: PyTree
) -> Signals:
    """One forward and one backward pass of `loss_fn(apply_fn(params, inputs))`."""
    model = trace_model(apply_fn, params, inputs)
    sites, weights = list(model.sites.values()), leaves_by_path(params)

    def perturbed_loss(perturbations: list[Array]) -> tuple[Array, list[Array]]:
        rows: list[Array] = []

        def perturb(site: Site, site_rows: Array) -> Array:
            rows.append(site_rows)
            matrix = site.leaf.to_matrix(weights[site.leaf.path])
            return matmul(site_rows, matrix) + perturbations[sites.index(site)]

        return loss_fn(model.run(params, inputs, perturb)), rows

    zeros = [jnp.zeros((site.product.row_count, site.leaf.outputs), jnp.float32) for site in sites]
    deltas, rows = jax.grad(perturbed_loss, has_aux=True)(zeros)
    return Signals(_join_sites(sites, rows), _join_sites(sites, deltas), model.layout)
