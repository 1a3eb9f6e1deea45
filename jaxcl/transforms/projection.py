"""Gradient projection as optax transformations."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl.layers.layout import Policy, PyTree, leaves_by_path, replace_leaves
from jaxcl.layers.protection import Subspaces, check_subspaces
from jaxcl.transforms.policies import Selector, resolve_policies, selected, warn_of_hidden_leaves


class Projection(optax.GradientTransformationExtraArgs):
    """A transformation that is idempotent and leaves its state as it is, as `constrain` needs."""


class ProjectGradientsState(NamedTuple):
    """The state of `project_gradients`."""

    subspaces: Subspaces


class ConstrainState(NamedTuple):
    """The state of `constrain`."""

    projection_state: optax.OptState
    inner_state: optax.OptState


def project_tree(
    subspaces: Subspaces, updates: PyTree, *, free: Selector = None, frozen: Selector = None
) -> PyTree:
    """Applies each leaf's policy to `updates`, and keeps their dtypes."""
    policies = resolve_policies(subspaces.layout, updates, free=free, frozen=frozen)
    declared = selected("frozen", frozen, updates)
    traced, leaves = subspaces.layout.by_path, leaves_by_path(updates)
    _warn_of_low_precision(leaves, policies)

    def project(path: str, update: Array) -> Array:
        if policies[path] == Policy.FREE or getattr(update, "dtype", None) == jax.dtypes.float0:
            return update
        if policies[path] == Policy.PROJECTED:
            return subspaces.project(traced[path], update)
        # Before any task is covered, only what the user froze is held.
        is_held = path in declared or subspaces.tasks > 0
        return jnp.where(is_held, jnp.zeros_like(update), update)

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


def _refuse_stale(held: Subspaces, given: Subspaces) -> Subspaces:
    """Returns `held`, from the optimizer's state, unless it covers fewer tasks than `given`."""

    def check(held_tasks: Array, given_tasks: Array) -> Array:
        if held_tasks < given_tasks:
            raise ValueError(
                f"The optimizer's state protects {held_tasks} task(s), but the optimizer was made "
                f"for {given_tasks}. Call optimizer.init(params) again for each task, or "
                "jaxcl.replace_subspaces."
            )
        return held_tasks

    counts = held.tasks, given.tasks
    if not any(isinstance(count, jax.core.Tracer) for count in counts):
        check(*counts)
        return held
    if not isinstance(given.tasks, jax.core.Tracer) and np.asarray(given.tasks) == 0:
        return held  # Nothing is older.
    # Only a step that is about to fail reaches the host.
    check_on_host = functools.partial(
        jax.pure_callback, check, jax.ShapeDtypeStruct((), jnp.int32), vmap_method="sequential"
    )
    tasks = jax.lax.cond(held.tasks < given.tasks, check_on_host, lambda held, _: held, *counts)
    return held.replace(tasks=tasks)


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

    def init(params: PyTree) -> ProjectGradientsState:
        # `optax.tree_map_params` calls `init` on a stand-in without leaves.
        if leaves := leaves_by_path(params):
            policies = resolve_policies(subspaces.layout, params, free=free, frozen=frozen)
            warn_of_hidden_leaves(subspaces.layout, params, free=free)
            _warn_of_low_precision(leaves, policies)
        # A copy, so that a step that donates its optimizer state does not delete the user's memory.
        return ProjectGradientsState(jax.tree.map(jnp.copy, subspaces))

    def update(
        updates: PyTree, state: ProjectGradientsState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, ProjectGradientsState]:
        held = _refuse_stale(state.subspaces, subspaces)
        return project_tree(held, updates, free=free, frozen=frozen), ProjectGradientsState(held)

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
    projection: Projection, optimizer: optax.GradientTransformation, *, before: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Projects before and after any optimizer, so that the update it returns is exact.

    Args:
        projection: From `project_gradients`.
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
