"""SGP's soft projection as an optax transformation."""

from collections.abc import Mapping

import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._protection.policies import Selector
from jaxcl._protection.protected_spaces import Subspaces, check_subspaces
from jaxcl.subspaces.basis import Subspace
from jaxcl.transforms.gradient_projection import project_gradients


def softened(subspaces: Subspaces, importances: Mapping[str, Array]) -> Subspaces:
    """Bases M √Λ, so that projecting off them gives G − M Λ Mᵀ G. No layer counts as full."""
    layers = {
        path: Subspace(space.basis * jnp.sqrt(importances[path])[..., None, :], 0 * space.rank)
        for path, space in subspaces.layers.items()
    }
    return subspaces.replace(layers=layers)


def damp_gradients(
    subspaces: Subspaces,
    importances: Mapping[str, Array],
    *,
    free: Selector = None,
    frozen: Selector = None,
) -> optax.GradientTransformationExtraArgs:
    """Shrinks each layer's gradient along the old tasks' directions M, to G − M diag(λ) Mᵀ G.

    From Saha and Roy, "Continual Learning with Scaled Gradient Projection" (AAAI 2023). This is
    no projection, so `constrain` refuses it. Chain it once: after Adam, or on either side of SGD.

    Args:
        subspaces: From `principal_subspaces`.
        importances: {path: λ in [0, 1]}, one for each column of the layer's padded basis.
        free: As in `project_gradients`.
        frozen: Likewise.
    """
    check_subspaces("subspaces", subspaces)
    wanted = {path: space.basis[..., 0, :].shape for path, space in subspaces.layers.items()}
    if (given := {path: jnp.shape(value) for path, value in importances.items()}) != wanted:
        raise ValueError(f"importances must have the shapes {wanted}, got {given}.")
    damping = project_gradients(softened(subspaces, importances), free=free, frozen=frozen)
    return optax.GradientTransformationExtraArgs(*damping)
