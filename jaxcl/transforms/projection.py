"""Gradient projection as optax transformations."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl.layers.layout import Policy, PyTree, leaves_by_path, replace_leaves
from jaxcl.layers.rules import Subspaces, check_type
from jaxcl.subspaces.basis import project_off
from jaxcl.transforms.policies import Selector, resolve_policies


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
    layers = subspaces.layout.layers

    def project(path: str, update: Array) -> Array:
        if policies[path] == Policy.FREE:
            return update
        if policies[path] == Policy.FROZEN:
            return jnp.zeros_like(update)
        matrix = project_off(subspaces.layers[path], layers[path].to_matrix(update))
        return layers[path].from_matrix(matrix).astype(update.dtype)

    leaves = leaves_by_path(updates)
    return replace_leaves(updates, {path: project(path, leaves[path]) for path in leaves})


def _refuse_stale(held: Subspaces, given: Subspaces) -> Subspaces:
    """Returns `held`, from the optimizer's state, unless it covers fewer tasks than `given`."""

    def check(held_tasks: Array, given_tasks: Array) -> Array:
        if held_tasks < given_tasks:
            raise ValueError(
                f"The optimizer's state protects {held_tasks} task(s), but the optimizer was made "
                f"for {given_tasks}. Call optimizer.init(params) again for each task."
            )
        return held_tasks

    counts = held.tasks, given.tasks
    if not any(isinstance(count, jax.core.Tracer) for count in counts):
        check(*counts)
        return held
    if not isinstance(given.tasks, jax.core.Tracer) and int(np.asarray(given.tasks)) == 1:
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
    span of U. Parameters that the old tasks use in another way, such as biases, get a zero
    gradient. Those that reach no old output, such as a new head, pass unchanged.

    Chained before the optimizer, this is exact for SGD, and for momentum that starts each task at
    zero. Adam, weight decay and element-wise clipping turn the step back into the protected space:
    use `constrain` with those.

    Args:
        subspaces: From `principal_subspaces` or `local_subspaces`.
        free: Parameters to leave unprotected: globs on "/"-joined paths, or an optax-style mask.
        frozen: Parameters to hold still, given in the same way.

    Returns:
        An optax transformation, whose state holds the subspaces: call `init` for each task. It
        raises if the state is an earlier task's, or the parameters are not those that were traced.
    """
    check_type("subspaces", subspaces, Subspaces, "principal_subspaces or local_subspaces")

    def init(params: PyTree) -> ProjectGradientsState:
        resolve_policies(subspaces.layout, params, free=free, frozen=frozen)
        # A copy, so that a step that donates its optimizer state does not delete the user's memory.
        return ProjectGradientsState(jax.tree.map(jnp.copy, subspaces))

    def update(
        updates: PyTree, state: ProjectGradientsState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, ProjectGradientsState]:
        held = _refuse_stale(state.subspaces, subspaces)
        return project_tree(held, updates, free=free, frozen=frozen), ProjectGradientsState(held)

    return Projection(init, update)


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
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must be a transformation such as optax.adam(1e-3), got {optimizer!r}."
        )
    inner = optax.with_extra_args_support(optimizer)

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
