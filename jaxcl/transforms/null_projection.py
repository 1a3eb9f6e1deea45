"""Projects gradients onto the null space of the old tasks' inputs, as an optax transformation."""

import functools
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._protection.overrides import resolve_policies
from jaxcl._protection.projection.null_rule import NullSpaces, protected_part
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.selectors import Selector
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.transforms.gradient_projection import CALLED_DIRECTLY, make_projection
from jaxcl.transforms.state import ProjectToNullSpaceState


def _normalize(
    protected: Subspaces, updates: PyTree, *, free: Selector, frozen: Selector
) -> PyTree:
    """Divides each projected layer's update by √κ, where κ is the size of its null space."""
    policies = resolve_policies(protected.layout, updates, free=free, frozen=frozen)
    leaves, scaled = leaves_by_path(updates), {}
    for path, leaf in protected.layout.layers.items():
        if policies.get(path) == Policy.PROJECTED:
            divide, rank = functools.partial(_divide, leaf), protected.layers[path].rank
            scaled[path] = with_auto_axes(divide, leaves[path], rank, like=leaves[path])
    return replace_leaves(updates, scaled)


def _divide(leaf: Leaf, update: Array, rank: Array) -> Array:
    size = jnp.maximum(leaf.width - rank, 1)[..., None, None]
    return leaf.from_matrix(leaf.to_matrix(update) / jnp.sqrt(size)).astype(update.dtype)


def project_to_null_space(
    null: NullSpaces | Subspaces,
    *,
    free: Selector = None,
    frozen: Selector = None,
    normalize: bool = False,
    stateless: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Keeps the part of each gradient that lies in the null space of the old tasks' covariance.

    A layer's gradient G becomes N Nᵀ G, with N a basis of the null space. For the covariance C this
    gives LRFR's two conditions: stability, C ΔW ≈ 0, and plasticity, ⟨N Nᵀ G, G⟩ ≥ 0. All else is
    as in `project_gradients`.

    Args:
        null: From `null_spaces`. Its `protected` part is enough, and leaves out the moments.
        free: Parameters to leave unprotected, as in `project_gradients`.
        frozen: Parameters to freeze, given in the same way.
        normalize: Whether to divide by the root of the null space's size, as Adam-NSCL's code does.
            That is no projection, so `constrain` refuses it: chain it after the optimizer.
        stateless: Whether to keep nothing in the optimizer's state, as in `project_gradients`.
    """
    protected = protected_part("null", null)
    state_type = None if stateless else ProjectToNullSpaceState
    projection = make_projection(protected, state_type, free=free, frozen=frozen)
    if not normalize:
        return projection

    def update(
        updates: PyTree, state: Any, params: PyTree = CALLED_DIRECTLY, **_: Any
    ) -> tuple[PyTree, Any]:
        updates, state = projection.update(updates, state, params)
        current = protected if stateless else state.subspaces
        return _normalize(current, updates, free=free, frozen=frozen), state

    return optax.GradientTransformationExtraArgs(projection.init, update)
