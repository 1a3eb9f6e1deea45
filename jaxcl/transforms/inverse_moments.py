"""Multiplies gradients by the inverse moment of the layers' inputs, as in OWM.

Each layer keeps P = (I + Σ x xᵀ / α)⁻¹, where x is its mean input on each batch so far.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._tracing.layer_inputs import read_layer_inputs
from jaxcl._tracing.layout import Layout, Leaf
from jaxcl._tracing.model import ApplyFn
from jaxcl._utils.checks import PerLayer, check_interval, check_layers
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.errors import InputError
from jaxcl.subspaces.linalg import matmul


class InverseMomentsState(NamedTuple):
    """The state of `scale_by_inverse_moments`: {path: P (*stack, width, width)}."""

    inverses: dict[str, Array]


def identities(layout: Layout) -> dict[str, Array]:
    """Returns each layer's P before it has seen any input, which is the identity."""
    return {
        path: jnp.broadcast_to(jnp.eye(leaf.width), (*leaf.stack, leaf.width, leaf.width))
        for path, leaf in layout.layers.items()
    }


def _absorb_rows(inverse: Array, rows: Array, is_real: Array, *, alpha: Array | float) -> Array:
    def absorb(inverse: Array, row: Array) -> tuple[Array, None]:
        gain = matmul(inverse, row)
        # Round-off can make xᵀPx negative, and a further update would only make it more so.
        energy = matmul(row, gain)
        scaled = jnp.where(energy > 0, gain * jax.lax.rsqrt(alpha + energy), 0)
        return inverse - scaled[:, None] * scaled, None

    return jax.lax.scan(absorb, inverse, rows)[0]


def absorb_batch(
    inverses: Mapping[str, Array],
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    *,
    alpha: PerLayer[Any],
) -> tuple[dict[str, Array], Layout]:
    """Updates each P to P − k kᵀ / (α + xᵀk) with k = P x, and also returns the batch's layout."""
    batch = read_layer_inputs(apply_fn, params, inputs, batch_mean=True)
    layout, new = batch.model.layout, dict(inverses)
    if unknown := layout.layers.keys() - inverses.keys():
        raise InputError(f"The layers {sorted(unknown)} have no projector.")
    for path, own in layout.per_layer("alpha", alpha).items():
        new[path] = batch.fold(path, functools.partial(_absorb_rows, alpha=own), new[path])
    return new, layout


def multiply_layers(layout: Layout, matrices: Mapping[str, Array], updates: PyTree) -> PyTree:
    """Replaces the update G (width, outputs) of each layer by its matrix times G."""
    leaves = leaves_by_path(updates)

    def multiply(leaf: Leaf, matrix: Array, update: Array) -> Array:
        return leaf.from_matrix(matmul(matrix, leaf.to_matrix(update)))

    products = {
        path: with_auto_axes(
            functools.partial(multiply, leaf), matrices[path], leaves[path], like=leaves[path]
        )
        for path, leaf in layout.layers.items()
    }
    return optax.tree.cast_like(replace_leaves(updates, products), updates)


def scale_by_inverse_moments(
    apply_fn: ApplyFn, layout: Layout, *, alpha: PerLayer[float] = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Shrinks each layer's gradient along the inputs of all batches so far, which is OWM's rule.

    `update(..., params, inputs=batch)` adds the batch to P = (I + Σ x xᵀ / α)⁻¹ and returns P G.
    The state is all that protects the old tasks, so keep it from task to task. Parameters other
    than layers pass unchanged. Chain it once: after Adam, or on either side of SGD. From Zeng et
    al., "Continual Learning of Context-dependent Processing in Neural Networks" (2019).

    Args:
        apply_fn: The model, as in `collect_moments`.
        layout: Its layers, as in `empty_subspaces(...).layout`.
        alpha: α, for all layers or for each. A smaller one protects more.
    """
    check_layers(check_interval, "alpha", alpha, "(0, inf)")

    def update(
        updates: PyTree, state: InverseMomentsState, params: PyTree, *, inputs: PyTree, **_: Any
    ) -> tuple[PyTree, InverseMomentsState]:
        inverses, used = absorb_batch(state.inverses, apply_fn, params, inputs, alpha=alpha)
        return multiply_layers(used, inverses, updates), InverseMomentsState(inverses)

    return optax.GradientTransformationExtraArgs(
        lambda params: InverseMomentsState(identities(layout)), update
    )
