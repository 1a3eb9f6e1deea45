"""Projects gradients off the old tasks' subspaces, as optax transformations."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._protection.collect.sharding import weight_shardings
from jaxcl._protection.extension.adapter_warnings import check_adapters
from jaxcl._protection.overrides import (
    resolve_policies,
    warn_of_hidden_leaves,
)
from jaxcl._protection.projection.spaces import Subspaces, check_subspaces
from jaxcl._tracing.layout import Policy
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.selectors import Selector, matching_paths, selected
from jaxcl.errors import ProtectionWarning
from jaxcl.transforms.fingerprints import checksums, fingerprints
from jaxcl.transforms.guard import check_current, poison
from jaxcl.transforms.state import (
    ProjectGradientsState,
    ProjectionState,
    sharded_like_weights,
    without_bases,
)


class Projection(optax.GradientTransformationExtraArgs):
    """A transformation that is idempotent and never changes its state, as `constrain` needs."""


class ConstrainState(NamedTuple):
    """The state of `constrain`: that of the projection, and that of the optimizer inside it."""

    projection_state: optax.OptState
    inner_state: optax.OptState


def _project_tree(
    subspaces: Subspaces,
    updates: PyTree,
    is_frozen: Mapping[str, Array],
    *,
    free: Selector,
    frozen: Selector,
) -> PyTree:
    """Projects the updates of layers, zeroes those of frozen parameters, and keeps their dtypes."""
    policies = resolve_policies(subspaces.layout, updates, free=free, frozen=frozen)
    declared = selected("free", free, updates) | selected("frozen", frozen, updates)
    traced, leaves = subspaces.layout.by_path, leaves_by_path(updates)
    _warn_of_low_precision(leaves, policies)

    def project(path: str, update: Array) -> Array:
        if policies[path] == Policy.PROJECTED:
            return subspaces.project(traced[path], update)
        if getattr(update, "dtype", None) == jax.dtypes.float0:
            return update
        if path in is_frozen and path not in declared:
            leaf = traced[path]
            kept = subspaces.project(leaf, update) if leaf.old_shape else jnp.zeros_like(update)
            return jnp.where(is_frozen[path], kept, update)
        return update if policies[path] == Policy.FREE else jnp.zeros_like(update)

    return replace_leaves(updates, {path: project(path, leaves[path]) for path in leaves})


def _warn_of_low_precision(arrays: Mapping[str, Array], policies: Mapping[str, Policy]) -> None:
    projected = [path for path, policy in policies.items() if policy == Policy.PROJECTED]
    if coarse := [path for path in projected if jnp.result_type(arrays[path]).itemsize < 4]:
        ProtectionWarning.emit(
            f"{len(coarse)} projected parameter(s), such as {coarse[0]!r}, or their updates are "
            f"{arrays[coarse[0]].dtype}. Rounding a projected step to so few digits moves part of "
            "it back into the protected space, so old outputs will drift. Keep parameters in "
            "float32, and cast them inside the model."
        )


def project_gradients(
    subspaces: Subspaces, *, free: Selector = None, frozen: Selector = None, stateless: bool = False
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
        frozen: Parameters to freeze, given in the same way. The state leaves out their bases.
        stateless: Whether to read `subspaces` directly, and keep nothing in the optimizer's state.
            This suits a transformation that is built inside a jitted step, from subspaces that are
            an argument of the step. Nothing then detects that they are an earlier task's.

    Returns:
        An optax transformation, whose state holds the subspaces unless it is `stateless`. For each
        task call `init` or `replace_subspaces`. An earlier task's state, or one that was restored
        only in part, makes `update` raise, or return only NaN where the state is traced, as under
        `jit`. It also raises if the parameters are not those that were traced.
    """
    check_subspaces("subspaces", subspaces)
    return make_projection(
        subspaces, None if stateless else ProjectGradientsState, free=free, frozen=frozen
    )


def make_projection(
    subspaces: Subspaces,
    state_type: type[ProjectionState] | None,
    *,
    free: Selector,
    frozen: Selector,
) -> Projection:
    """Returns the projection off `subspaces`, with a state of the given type or with none."""
    project = functools.partial(_project_tree, free=free, frozen=frozen)
    sums = checksums(subspaces) if state_type else None
    # `optax.tree_map_params` calls `init` on a stand-in without leaves, and needs the same state.
    last_frozen = matching_paths(frozen, subspaces.layout.by_path)

    def init(params: PyTree) -> optax.OptState:
        nonlocal last_frozen
        if leaves := leaves_by_path(params):
            policies = resolve_policies(subspaces.layout, params, free=free, frozen=frozen)
            warn_of_hidden_leaves(subspaces.layout, params, free=free)
            check_adapters(subspaces, params, free=free, frozen=frozen)
            _warn_of_low_precision(leaves, policies)
            last_frozen = selected("frozen", frozen, params)
        if state_type is None:
            return optax.EmptyState()
        held = without_bases(subspaces, last_frozen)
        return state_type.of(sharded_like_weights(held, weight_shardings(params)))

    def update(updates: PyTree, state: Any, params: PyTree = None, **_: Any) -> tuple[PyTree, Any]:
        if state_type is None:
            if jax.tree.leaves(state):
                raise TypeError("A stateless projection would ignore the subspaces in this state.")
            paths = [leaf.path for leaf in subspaces.layout.leaves if leaf.policy == Policy.FROZEN]
            # Subspaces of no task freeze nothing.
            return project(
                subspaces, updates, dict.fromkeys(paths, subspaces.task_count > 0)
            ), state
        identity = fingerprints(subspaces, sums, frozen=selected("frozen", frozen, updates))
        is_stale = check_current(
            state.subspaces, state.fingerprints, subspaces.task_count, identity
        )
        faults = is_stale, state.check_complete()
        return poison(project(state.subspaces, updates, state.is_frozen), *faults), state

    return Projection(init, update)


def with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Lets an optimizer take extra arguments. optax's own wrapper drops those of `MultiSteps`."""
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def init_constrained(optimizer: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    """Returns `optimizer.init(params)`, and warns if projecting its updates will not protect."""

    def is_schedule_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    state = optimizer.init(params)
    if any(map(is_schedule_free, jax.tree.leaves(state, is_leaf=is_schedule_free))):
        ProtectionWarning.emit(
            "A schedule-free optimizer evaluates with its own copy of the weights, which is not "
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
    If every update is NaN under `jit`, the state may be an earlier task's: see `project_gradients`.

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
