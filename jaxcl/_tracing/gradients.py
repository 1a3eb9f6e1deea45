"""What passes through each layer on one batch: its inputs, and the gradient at its outputs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._tracing.layer_inputs import Batch
from jaxcl._tracing.layout import Layout
from jaxcl._tracing.model import ApplyFn, trace_model
from jaxcl._tracing.sites import Site
from jaxcl._utils.checks import PerLayer
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.subspaces.linalg import matmul


class Signals(struct.PyTreeNode):
    """Each layer's rows on one batch, and what the loss asks of it.

    Attributes:
        rows: {path: (*stack, n, width)}, the inputs. A convolution has a row for every patch.
        deltas: {path: (n, outputs)}, the gradient of the loss at the outputs of the plain layers.
        gradients: {path: (*stack, width, outputs)}, the gradient of the weights, where it is not
            the product of `rows` and `deltas`.
        layout: The policy of every parameter.
    """

    rows: dict[str, Array]
    deltas: dict[str, Array]
    gradients: dict[str, Array]
    layout: Layout

    def gradient(self, path: str) -> Array:
        """The gradient of a layer's weight, as a matrix."""
        if path in self.gradients:
            return self.gradients[path]
        return matmul(self.rows[path].T, self.deltas[path])


def layer_signals(
    apply_fn: ApplyFn,
    loss_fn: Callable[[PyTree], Array],
    params: PyTree,
    inputs: PyTree,
    *,
    examples: PerLayer[int] | None = None,
) -> Signals:
    """One forward and one backward pass of `loss_fn(apply_fn(params, inputs))`.

    A plain layer whose rows start with the batch's axis keeps only its first `examples`. Its
    gradient is the whole batch's all the same: under batch norm, a part's points elsewhere.
    """
    model = trace_model(apply_fn, params, inputs)
    limits, size = model.layout.per_layer("samples", examples), len(jax.tree.leaves(inputs)[0])

    def joined(path: str, parts: list[Array]) -> Array:
        def first(site: Site, part: Array) -> Array:
            is_by_example = site.product.shape[len(site.product.groups) :][:1] == (size,)
            return (
                part[: limits[path] * len(part) // size] if limits[path] and is_by_example else part
            )

        return jnp.concatenate(list(map(first, model.sites[path], parts)))

    leaves, weights = model.layout.layers, leaves_by_path(params)
    plain = {path: model.sites[path] for path in model.plain_layers}
    others = {path: weights[path] for path in leaves if path not in plain}

    def perturbed_loss(
        perturbations: dict[str, list[Array]], others: dict[str, Array]
    ) -> tuple[Array, dict[str, list[Array]]]:
        rows: dict[str, list[Array]] = {path: [] for path in plain}

        def perturb(site: Site, site_rows: Array) -> Array:
            path = site.leaf.path
            perturbation = perturbations[path][len(rows[path])]
            rows[path].append(site_rows)
            return matmul(site_rows, site.leaf.to_matrix(weights[path])) + perturbation

        return loss_fn(model.run(replace_leaves(params, others), inputs, perturb)), rows

    zeros = {
        path: [jnp.zeros((site.row_count, site.leaf.outputs), jnp.float32) for site in sites]
        for path, sites in plain.items()
    }
    (deltas, gradients), plain_rows = jax.grad(perturbed_loss, (0, 1), has_aux=True)(zeros, others)
    rows = {path: joined(path, parts) for path, parts in plain_rows.items()}
    if others:
        batch = Batch(model, model.record(params, inputs), masks=())
        rows |= {path: batch.rows(path) for path in others}
    gradients = {p: leaves[p].to_matrix(gradients[p]).astype(jnp.float32) for p in others}
    for path, parts in plain_rows.items():
        if len(rows[path]) < sum(map(len, parts)):
            gradients[path] = matmul(jnp.concatenate(parts).T, jnp.concatenate(deltas[path]))
    deltas = {path: joined(path, parts) for path, parts in deltas.items()}
    return Signals(rows, deltas, gradients, model.layout)
