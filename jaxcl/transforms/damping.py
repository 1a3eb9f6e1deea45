"""Shrinks gradients along the old tasks' directions, as an optax transformation (SGP's rule)."""

from collections.abc import Mapping

import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._protection.projection.spaces import Subspaces, check_subspaces
from jaxcl._utils.selectors import Selector
from jaxcl.errors import InputError
from jaxcl.subspaces.basis import Subspace, as_subspace
from jaxcl.transforms.gradient_projection import make_projection
from jaxcl.transforms.state import ProjectGradientsState


def damp_gradients(
    subspaces: Subspaces,
    importances: Mapping[str, Array],
    *,
    free: Selector = None,
    frozen: Selector = None,
    stateless: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Shrinks each layer's gradient along the old tasks' directions M, to G − M diag(λ) Mᵀ G.

    From Saha and Roy, "Continual Learning with Scaled Gradient Projection" (AAAI 2023). This is
    not a projection, so `constrain` refuses it. Chain it once, after Adam or anywhere around SGD.

    Args:
        subspaces: From `principal_subspaces`.
        importances: {path: λ in [0, 1]}, one for each column of the layer's padded basis.
        free: Parameters to leave unprotected, as in `project_gradients`.
        frozen: Parameters to freeze, given in the same way.
        stateless: Whether to keep nothing in the optimizer's state, as in `project_gradients`.
    """
    check_subspaces("subspaces", subspaces)
    wanted = {path: (*jnp.shape(s.rank), s.capacity) for path, s in subspaces.layers.items()}
    if (given := {path: jnp.shape(value) for path, value in importances.items()}) != wanted:
        raise InputError(f"importances must have the shapes {wanted}, got {given}.")
    # Projecting off the bases M √λ gives the formula. Only a closed layer counts as full.
    layers = {}
    for path, stored in subspaces.layers.items():
        space = as_subspace(stored)
        basis = space.basis * jnp.sqrt(importances[path])[..., None, :]
        layers[path] = Subspace(basis, space.rank * space.is_closed)
    scaled = subspaces.replace(layers=layers)
    state_type = None if stateless else ProjectGradientsState
    # Damping lets the weights move along those directions.
    damping = make_projection(scaled, state_type, free=free, frozen=frozen, is_watched=False)
    return optax.GradientTransformationExtraArgs(*damping)
