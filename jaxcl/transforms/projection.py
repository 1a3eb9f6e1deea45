"""Gradient projection as optax transformations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.layers.layout import Policy, PyTree, path_name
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

    def project(keys: Sequence[Any], update: Array) -> Array:
        path = path_name(keys)
        if policies[path] == Policy.FREE:
            return update
        if policies[path] == Policy.FROZEN:
            return jnp.zeros_like(update)
        matrix = project_off(subspaces.layers[path], layers[path].to_matrix(update))
        return layers[path].from_matrix(matrix).astype(update.dtype)

    return jax.tree.map_with_path(project, updates)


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
        An optax transformation. It raises if the parameters are not those that were traced.
    """
    check_type("subspaces", subspaces, Subspaces, "principal_subspaces or local_subspaces")

    def init(params: PyTree) -> ProjectGradientsState:
        resolve_policies(subspaces.layout, params, free=free, frozen=frozen)
        # A copy, so that a step that donates its optimizer state does not delete the user's memory.
        return ProjectGradientsState(jax.tree.map(jnp.copy, subspaces))

    def update(
        updates: PyTree, state: ProjectGradientsState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, ProjectGradientsState]:
        return project_tree(state.subspaces, updates, free=free, frozen=frozen), state

    return Projection(init, update)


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
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> ConstrainState:
        return ConstrainState(projection.init(params), inner.init(params))

    def update(
        updates: PyTree, state: ConstrainState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ConstrainState]:
        if before:
            updates, _ = projection.update(updates, state.projection_state)
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        updates, _ = projection.update(updates, state.projection_state)
        return updates, ConstrainState(state.projection_state, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
