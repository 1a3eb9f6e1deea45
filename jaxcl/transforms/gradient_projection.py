"""Gradient projection as optax transformations."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._protection.policies import Selector, resolve_policies, selected, warn_of_hidden_leaves
from jaxcl._protection.protected_spaces import Subspaces, check_subspaces
from jaxcl._tracing.layout import Policy
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.transforms.state import ProjectGradientsState, ProjectionState, fingerprint


class Projection(optax.GradientTransformationExtraArgs):
    """A transformation that is idempotent and leaves its state as it is, as `constrain` needs."""


class ConstrainState(NamedTuple):
    """The state of `constrain`."""

    projection_state: optax.OptState
    inner_state: optax.OptState


def project_tree(
    subspaces: Subspaces,
    updates: PyTree,
    *,
    free: Selector = None,
    frozen: Selector = None,
    held: Mapping[str, Array] | None = None,
) -> PyTree:
    """Applies each leaf's policy to `updates`, and keeps their dtypes.

    `held` may say, in place of the layout, which of the leaves that are not projected stay still.
    """
    policies = resolve_policies(subspaces.layout, updates, free=free, frozen=frozen)
    declared = selected("free", free, updates) | selected("frozen", frozen, updates)
    traced, leaves = subspaces.layout.by_path, leaves_by_path(updates)
    _warn_of_low_precision(leaves, policies)

    def project(path: str, update: Array) -> Array:
        if policies[path] == Policy.PROJECTED:
            return subspaces.project(traced[path], update)
        if getattr(update, "dtype", None) == jax.dtypes.float0:
            return update
        if held is not None and path not in declared:
            return jnp.where(held[path], jnp.zeros_like(update), update)
        return update if policies[path] == Policy.FREE else jnp.zeros_like(update)

    return replace_leaves(updates, {path: project(path, leaves[path]) for path in leaves})


def _warn_of_low_precision(arrays: Mapping[str, Array], policies: Mapping[str, Policy]) -> None:
    projected = [path for path, policy in policies.items() if policy == Policy.PROJECTED]
    if coarse := [path for path in projected if jnp.result_type(arrays[path]).itemsize < 4]:
        warnings.warn(
            f"{len(coarse)} projected parameter(s), such as {coarse[0]!r}, or their updates are "
            f"{arrays[coarse[0]].dtype}. Rounding a projected step to so few digits moves part of "
            "it back into the protected space, so old outputs will drift. Keep parameters in "
            "float32, and cast them inside the model.",
            stacklevel=2,
        )


def project_gradients(
    subspaces: Subspaces, *, free: Selector = None, frozen: Selector = None
) -> Projection:
    """Removes from each gradient the part that would change the old tasks' outputs.

    A layer's gradient G (width, outputs) becomes G − U Uᵀ G, so that x ΔW = 0 for every x in the
    span of U. The rows of an embedding that the old tasks read get a zero gradient, and so do
    parameters that they use in another way, such as biases. Those that reach no old output, such
    as a new head, pass unchanged.

    Chained before the optimizer, this is exact for SGD, and for momentum that starts each task at
    zero. Adam, weight decay and element-wise clipping turn the step back into the protected space:
    use `constrain` with those.

    Args:
        subspaces: From `principal_subspaces` or `local_subspaces`.
        free: Parameters to leave unprotected: globs on "/"-joined paths, or an optax-style mask.
        frozen: Parameters to hold still, given in the same way.

    Returns:
        An optax transformation, whose state holds the subspaces: for each task call `init` or
        `replace_subspaces`. It raises if the state is an earlier task's, or the parameters are not
        those that were traced.
    """
    check_subspaces("subspaces", subspaces)
    return make_projection(subspaces, ProjectGradientsState, free=free, frozen=frozen)


def make_projection(
    subspaces: Subspaces, state_type: type[ProjectionState], *, free: Selector, frozen: Selector
) -> Projection:
    """The projection off `subspaces`, with a state of the given type."""
    identity = fingerprint(subspaces)

    def init(params: PyTree) -> ProjectionState:
        # `optax.tree_map_params` calls `init` on a stand-in without leaves.
        if leaves := leaves_by_path(params):
            policies = resolve_policies(subspaces.layout, params, free=free, frozen=frozen)
            warn_of_hidden_leaves(subspaces.layout, params, free=free)
            _warn_of_low_precision(leaves, policies)
        return state_type.of(subspaces)

    def update(
        updates: PyTree, state: ProjectionState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, ProjectionState]:
        state = state.checked_against(subspaces.task_count, identity)
        updates = project_tree(state.subspaces, updates, free=free, frozen=frozen, held=state.held)
        return updates, state

    return Projection(init, update)


def with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """`optax.with_extra_args_support`, which alone would drop those of `optax.MultiSteps`."""
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def init_constrained(optimizer: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    """`optimizer.init(params)`, with a warning if projecting its updates will not be enough."""

    def is_schedule_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    state = optimizer.init(params)
    if any(map(is_schedule_free, jax.tree.leaves(state, is_leaf=is_schedule_free))):
        warnings.warn(
            "A schedule-free optimizer evaluates with its own copy of the weights, which is not "
            "protected. Use optax.contrib.schedule_free(jaxcl.constrain(...), ...) instead.",
            stacklevel=3,
        )
    return state


def constrain(
    projection: optax.GradientTransformation,
    optimizer: optax.GradientTransformation,
    *,
    before: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Projects before and after any optimizer, so that the update it returns is exact.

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

    def init(params: PyTree) -> ConstrainState:
        return ConstrainState(projection.init(params), init_constrained(inner, params))

    def update(
        updates: PyTree, state: ConstrainState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ConstrainState]:
        if before:
            updates, _ = projection.update(updates, state.projection_state)
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        updates, projection_state = projection.update(updates, state.projection_state)
        return updates, ConstrainState(projection_state, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
