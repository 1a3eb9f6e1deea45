"""Wraps any optimizer in a projection, so that its updates never enter the protected space."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._tracing.layout import Policy
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.errors import InputError
from jaxcl.transforms.gradient_projection import CALLED_DIRECTLY, Projection, is_narrow
from jaxcl.transforms.guard import has_own_copy
from jaxcl.transforms.state import ProjectionState


class ConstrainState(NamedTuple):
    """The state of `constrain`: that of the projection, and that of the optimizer inside it."""

    projection_state: optax.OptState
    inner_state: optax.OptState


class CompensatedState(NamedTuple):
    """The state of `constrain` for 16-bit weights, with what rounding has taken from each."""

    projection_state: optax.OptState
    inner_state: optax.OptState
    residuals: dict[str, Array]


def with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Lets an optimizer take extra arguments. optax's own wrapper drops those of `MultiSteps`."""
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def init_constrained(optimizer: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    """Returns `optimizer.init(params)`, and raises if projecting its updates will not protect."""
    state = optimizer.init(params)
    if has_own_copy(state):
        raise InputError(
            "A schedule-free optimizer evaluates with its own copy of the weights, which cannot be "
            "protected. Use optax.contrib.schedule_free(jaxcl.constrain(...), ...) instead."
        )
    return state


def constrain(
    projection: optax.GradientTransformation,
    optimizer: optax.GradientTransformation,
    *,
    before: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Wraps any optimizer in a projection, so that its updates never enter the protected space.

    The gradient is projected before the optimizer, and its update is projected again afterwards.
    For 16-bit weights, the state keeps in float32 what rounding has taken from them, and adds it
    to the next update. Their rounding errors then do not add up.

    Args:
        projection: From `project_gradients` or `project_to_null_space`.
        optimizer: Any optax transformation. Extra arguments of `update` are passed on to it.
        before: Whether the optimizer sees projected gradients. That lets Adam scale its steps by
            what they can really change. False gives Adam-NSCL's order.
    """
    if not isinstance(projection, Projection):
        raise TypeError(
            "constrain takes a true projection first, such as jaxcl.project_gradients(subspaces), "
            f"and the optimizer second; got {type(projection).__name__}."
        )
    # `optax.MultiSteps` has both functions, but is no `GradientTransformation`.
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be a transformation such as optax.adam(1e-3), got {optimizer!r}."
        )
    inner = with_extra_args(optimizer)
    # `optax.tree_map_params` calls `init` on a stand-in without leaves, and needs the same state.
    narrow: list[str] = []

    def init(params: PyTree) -> ConstrainState | CompensatedState:
        state = ConstrainState(projection.init(params), init_constrained(inner, params))
        weights = leaves_by_path(params)
        if weights and isinstance(state.projection_state, ProjectionState):
            leaves = state.projection_state.subspaces.layout.leaves
            frozen = {leaf.path for leaf in leaves if leaf.policy == Policy.FROZEN}
            narrow[:] = [
                p for p, weight in weights.items() if is_narrow(weight) and p not in frozen
            ]
        residuals = {path: jnp.zeros_like(weights.get(path, 0), jnp.float32) for path in narrow}
        return CompensatedState(*state, residuals) if residuals else state

    def update(
        updates: PyTree, state: Any, params: PyTree = CALLED_DIRECTLY, **extra_args: Any
    ) -> tuple[PyTree, ConstrainState | CompensatedState]:
        residuals = getattr(state, "residuals", {})
        params = None if residuals and params is CALLED_DIRECTLY else params  # They are needed.

        def project(updates: PyTree) -> tuple[PyTree, optax.OptState]:
            return projection.update(updates, state.projection_state, params, residuals=residuals)

        if before:
            updates = optax.tree.cast_like(project(updates)[0], updates)
        given = None if params is CALLED_DIRECTLY else params
        updates, inner_state = inner.update(updates, state.inner_state, given, **extra_args)
        updates, projection_state = project(updates)
        if not residuals:
            return updates, ConstrainState(projection_state, inner_state)
        updates, residuals = _compensate(updates, params, residuals)
        return updates, CompensatedState(projection_state, inner_state, residuals)

    return optax.GradientTransformationExtraArgs(init, update)


def _compensate(
    updates: PyTree, params: PyTree, residuals: Mapping[str, Array]
) -> tuple[PyTree, dict[str, Array]]:
    """Returns 16-bit updates that include the residuals, and what applying them will round away."""
    weights, exact = leaves_by_path(params), leaves_by_path(updates)
    steps, left = {}, {}
    for path, residual in residuals.items():
        weight, wanted = weights[path], exact[path] + residual
        # Without the barriers, XLA may skip a rounding that is followed by a wider type.
        steps[path] = jax.lax.optimization_barrier(wanted.astype(weight.dtype))
        new = jax.lax.optimization_barrier(weight + steps[path])
        left[path] = wanted - (new.astype(jnp.float32) - weight.astype(jnp.float32))
    return replace_leaves(updates, steps), left
