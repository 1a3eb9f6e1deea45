"""Rewrites one layer under projected SGD in coordinates where no projection is needed.

Let N be an orthonormal basis of what the layer may change, with its q released directions N₃
first. Then two changes of variable keep every SGD step exactly as it is:

    W = W₀ + N Z        because the projected gradient is N Nᵀ G;
    Q = Q₀ + D Uᵀ       where U spans the columns of T = Sᵀ [W₀ | N₃], which hold the rows of ∇Q.

With x̃ = x + x S (Q₀ − I) Sᵀ and [t | t₃] = (x S) D (Uᵀ T), the layer's output is

    x W̃ = x̃ W₀ + (x̃ N) Z + t + t₃ Z[:q].

A step thus multiplies only the batch's few rows, and never forms a gradient of the size of W or
Q. The features x [W̃₀ | Ñ | S] are one product with a constant, which a first layer does in bulk.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._utils.compiling import quick_jit
from jaxcl.methods.projection.step import Release, movement_penalty, scale_weights
from jaxcl.subspaces.basis import Subspace, complete, extend, shrink_to_bucket, take_columns, widen
from jaxcl.subspaces.linalg import einsum, matmul, qr


class Coordinates(NamedTuple):
    """The trained arrays of a reduced layer, which both start at zero.

    They are stored transposed, as autodiff forms their gradients. That saves a third of a CPU step.

    Attributes:
        weights: Zᵀ, (outputs, free).
        scalings: Dᵀ, (spaces, span, rank), or (spaces, rank) for a diagonal Q. None without Q.
    """

    weights: Array
    scalings: Array | None


class ReducedLayer(struct.PyTreeNode):
    """The constants of a reduced layer, which each step reads.

    Attributes:
        to_features: [W̃₀ | Ñ | S], (width, outputs + free + spaces · rank).
        readout: Uᵀ T, (spaces, span, outputs + q). None without Q.
        held: The penalty's bases as N₃ᵀ S, (spaces, q, rank). None without regime 3.
        moved: N₃ᵀ (W₀ − W_start), (q, outputs). None without regime 3.
    """

    to_features: Array
    readout: Array | None
    held: Array | None
    moved: Array | None


class Frame(NamedTuple):
    """The arrays that convert coordinates back to W and Q: W₀, N, Q₀, and U if Q is full."""

    weights: Array
    free: Array
    scalings: Array | None
    span: Array | None


@quick_jit
def _complement(protected: Subspace, released: Subspace | None) -> Subspace:
    both = protected if released is None else extend(protected, released.basis, released.rank)
    basis = take_columns(complete(both), protected.rank + jnp.arange(protected.width))
    return Subspace(basis, protected.width - protected.rank)


def free_basis(protected: Subspace, release: Release | None, *, is_fixed: bool) -> Array:
    """Returns N, (width, free), released directions first, padded to its bucket or its width."""
    free = _complement(widen(protected), widen(release.directions) if release else None)
    return (free if is_fixed else shrink_to_bucket(free)).basis


@jax.jit
def damped_basis(protected: Subspace, importances: Array) -> Array:
    """Returns the N (width, width) of SGP, which is not orthonormal but has N Nᵀ = I − M Λ Mᵀ."""
    shrunk = protected.basis * (1 - jnp.sqrt(1 - importances))
    damped = jnp.eye(protected.width, dtype=jnp.float32) - matmul(shrunk, protected.basis.T)
    return damped * ~protected.is_closed


@quick_jit
def reduce_layer(
    weights: Array,
    free: Array,
    bases: Array | None,
    scalings: Array | None,
    release: Release | None,
    whitening: Array | None = None,
) -> tuple[ReducedLayer, Coordinates, Frame]:
    """Moves a layer to reduced coordinates.

    Args:
        weights: W₀, (width, outputs).
        free: N, from `free_basis`.
        bases: S, (spaces, width, rank), within the protected and released directions.
        scalings: Q₀.
        release: The layer's spaces in regime 3.
        whitening: K, if Q's steps have one. U then spans K T, and Q = Q₀ + D Uᵀ K.
    """
    released = free[:, : release.directions.capacity if release else 0]
    held = moved = readout = span = change = None
    if release is not None:
        held = einsum("dq,kdr->kqr", released, release.held)
        moved = matmul(released.T, weights - release.start)

    to_features = jnp.concatenate([weights, free], axis=1)
    if bases is not None and scalings is not None:
        flat_bases = jnp.moveaxis(bases, 0, 1).reshape(len(weights), -1)
        to_features = jnp.hstack([scale_weights(to_features, bases, scalings), flat_bases])
        readout = einsum("kdr,do->kro", bases, jnp.hstack([weights, released]))
        change = jnp.zeros_like(scalings)
        if scalings.ndim == 3:
            whiten = (lambda x: x) if whitening is None else functools.partial(matmul, whitening)
            span, readout = jax.vmap(qr)(whiten(readout))
            span = whiten(span)
            change = jnp.zeros_like(span.mT)

    start = Coordinates(jnp.zeros((weights.shape[1], free.shape[1]), jnp.float32), change)
    layer = ReducedLayer(to_features, readout, held, moved)
    return layer, start, Frame(weights, free, scalings, span)


def layer_outputs(
    layer: ReducedLayer, coordinates: Coordinates, features: Array, einsum: Callable[..., Array]
) -> Array:
    """Computes X W̃, (n, outputs), from `features = x @ layer.to_features`, with that `einsum`."""
    weights, change = coordinates
    outputs, free_count = weights.shape
    result, free, scaled = jnp.split(features, [outputs, outputs + free_count], axis=1)
    result += einsum("nf,of->no", free, weights)
    if change is None or layer.readout is None:
        return result
    scaled = scaled.reshape(len(features), len(change), change.shape[-1])
    scaled = scaled * change if change.ndim == 2 else einsum("nkr,ksr->nks", scaled, change)
    direct, released = jnp.split(einsum("nks,kso->no", scaled, layer.readout), [outputs], axis=1)
    return result + direct + einsum("nq,oq->no", released, weights[:, : released.shape[1]])


def layer_penalty(layer: ReducedLayer, coordinates: Coordinates) -> Array | float:
    """Computes Σ ‖Sᵀ(W − W_start)‖ over the layer's regime-3 spaces."""
    if layer.held is None or layer.moved is None:
        return 0.0
    return movement_penalty(layer.held, layer.moved + coordinates.weights[:, : len(layer.moved)].T)


@quick_jit
def restore_layer(frame: Frame, coordinates: Coordinates) -> tuple[Array, Array | None]:
    """Converts coordinates back to the weights W and the scalings Q."""
    weights = frame.weights + matmul(frame.free, coordinates.weights.T)
    change = coordinates.scalings
    if change is None or frame.scalings is None:
        return weights, None
    if frame.span is not None:
        change = einsum("ksr,kts->krt", change, frame.span)
    return weights, frame.scalings + change
