"""The training step of GPM, SGP, TRGP, CUBER and LMSP, which is Eq. 7 of the LMSP paper.

    minimise over W and Q   L(W̃) + θ Σ ‖Sᵀ(W − W_start)‖   over the spaces S in regime 3,
    where                   W̃ = W + Σ S (Q − I) Sᵀ W       over those in regimes 2 and 3,
    and the gradient of W is projected off those in regimes 1 and 2.

Weights are (inputs, outputs) here, the transpose of the paper's. GPM has only regime 1.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Layout
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.methods.base import FastPathRule, Step, Variables
from jaxcl.methods.chains import train_params
from jaxcl.subspaces.basis import Subspace
from jaxcl.subspaces.linalg import einsum, frobenius_norms, matmul
from jaxcl.transforms import constrain, damp_gradients, project_gradients
from jaxcl.transforms.constraint import with_extra_args


class Release(struct.PyTreeNode):
    """The spaces of one layer that are in regime 3, where the weights may change again.

    Attributes:
        directions: What was taken out of the protected subspace.
        held: The bases S (spaces, width, rank) in the penalty.
        start: W_start, the weights (width, outputs) at the start of the task.
    """

    directions: Subspace
    held: Array
    start: Array


class Constraint(struct.PyTreeNode):
    """The constants of Eq. 7 for one task. The extra trained leaves are the scalings {path: Q}.

    Attributes:
        protected: The subspaces that the gradient is projected off.
        scaled: {path: (spaces, width, rank)}, the bases that Q scales. They lie within the
            layer's protected and released directions.
        released: {path: `Release`}, for the layers that have spaces in regime 3.
        penalty_weight: θ, the weight of the penalty.
        scaling_rates: {path: Q's learning rate, as a multiple of the weights' rate}.
        importances: SGP's {path: λ (capacity,)}, which damp the gradient instead of projecting it.
        has_fixed_shapes: Whether `max_rank` has fixed all shapes, which the fast path then keeps.
        whitenings: {path: (K, K⁻¹)}, symmetric (rank, rank). The optimizer trains E in I + E K.
        is_lifted: Whether projection and penalty are off, in the last stage of `merge=True`.
    """

    protected: Subspaces
    scaled: dict[str, Array] = struct.field(default_factory=dict)
    released: dict[str, Release] = struct.field(default_factory=dict)
    penalty_weight: float = 0.0
    scaling_rates: dict[str, float] = struct.field(default_factory=dict)
    importances: dict[str, Array] = struct.field(default_factory=dict)
    has_fixed_shapes: bool = struct.field(pytree_node=False, default=False)
    whitenings: dict[str, tuple[Array, Array]] = struct.field(default_factory=dict)
    is_lifted: bool = struct.field(pytree_node=False, default=False)


def identity_scalings(bases: Array, *, diagonal: bool) -> Array:
    """Returns Q = I for bases (spaces, width, rank), as matrices or as their diagonals."""
    spaces, _, rank = bases.shape
    identity = np.ones(rank, np.float32) if diagonal else np.eye(rank, dtype=np.float32)
    return jax.device_put(np.broadcast_to(identity, (spaces, *identity.shape)))


def scale_weights(weights: Array, bases: Array, scalings: Array) -> Array:
    """Computes W̃ = W + Σ S (Q − I) Sᵀ W, the first constraint of Eq. 7.

    The paper's Eq. 6 has the wrong sign: with Q = I it would negate the weights in S.

    Args:
        weights: W, (width, outputs).
        bases: S, (spaces, width, rank).
        scalings: Q, (spaces, rank, rank), or its diagonals (spaces, rank).
    """
    inside = einsum("kdr,do->kro", bases, weights)
    scaled = scalings[..., None] * inside if scalings.ndim == 2 else matmul(scalings, inside)
    return weights + einsum("kdr,kro->do", bases, scaled - inside)


@quick_jit
def scale_params(
    params: PyTree, layout: Layout, bases: Mapping[str, Array], scalings: Mapping[str, Array]
) -> PyTree:
    """Replaces W by W̃ in the layers that have `bases`."""
    weights, leaves, scaled = leaves_by_path(params), layout.by_path, {}
    for path in bases:
        matrix = scale_weights(leaves[path].to_matrix(weights[path]), bases[path], scalings[path])
        scaled[path] = leaves[path].from_matrix(matrix).astype(weights[path].dtype)
    return replace_leaves(params, scaled)


def movement_penalty(bases: Array, movement: Array) -> Array:
    """Computes Σ ‖Sᵀ ΔW‖, unsquared, for bases (spaces, width, rank) and ΔW (width, outputs)."""
    return frobenius_norms(einsum("kdr,do->kro", bases, movement)).sum()


def _effective_params(plan: Constraint | None, variables: Variables) -> PyTree:
    if plan is None:
        return variables.params
    return scale_params(variables.params, plan.protected.layout, plan.scaled, variables.extra)


def _penalty(plan: Constraint | None, variables: Variables, step: Step) -> Array | float:
    if plan is None or plan.is_lifted:
        return 0.0
    weights, leaves = leaves_by_path(variables.params), plan.protected.layout.by_path
    return plan.penalty_weight * sum(
        movement_penalty(release.held, leaves[path].to_matrix(weights[path]) - release.start)
        for path, release in plan.released.items()
    )


def _projected(
    optimizer: optax.GradientTransformation, *, plan: Constraint | None, **_: Any
) -> optax.GradientTransformation:
    """Applies the second constraint of Eq. 7, which is also Eq. 5, with the README's chain."""
    if plan is None or plan.is_lifted:
        return optimizer
    if plan.importances:
        # Damping is not idempotent, so it comes once, and last, where Adam cannot undo it.
        damping = damp_gradients(plan.protected, plan.importances, stateless=True)
        return optax.chain(optimizer, damping)
    return constrain(project_gradients(plan.protected, stateless=True), optimizer)


def _whitened(
    plan: Constraint, arrays: dict[str, Array], *, inverse: bool = False
) -> dict[str, Array]:
    return arrays | {p: matmul(arrays[p], pair[inverse]) for p, pair in plan.whitenings.items()}


def _optimizer(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Trains W under the projection, and Q with an unconstrained copy of the same optimizer."""
    for_weights = train_params(optimizer, _projected, projects_updates=True)
    for_scalings = with_extra_args(optimizer)

    def init(variables: Variables) -> Variables:
        scalings_state = for_scalings.init(variables.extra) if variables.extra else None
        return Variables(for_weights.init(variables), scalings_state)

    def update(
        gradients: Variables, state: Variables, variables: Variables, *, plan: Any, **extra: Any
    ) -> tuple[Variables, Variables]:
        updates, weights_state = for_weights.update(
            gradients, state.params, variables, plan=plan, **extra
        )
        if plan is None or not plan.scaled:
            return updates, Variables(weights_state, state.extra)
        # The optimizer is shown Q − I, so that weight decay pulls Q towards I and not towards zero.
        offsets = {
            path: scaling - identity_scalings(plan.scaled[path], diagonal=scaling.ndim == 2)
            for path, scaling in variables.extra.items()
        }
        whitened, offsets = _whitened(plan, gradients.extra), _whitened(plan, offsets, inverse=True)
        steps, scalings_state = for_scalings.update(whitened, state.extra, offsets, **extra)
        steps = {p: plan.scaling_rates[p] * step for p, step in _whitened(plan, steps).items()}
        return updates._replace(extra=steps), Variables(weights_state, scalings_state)

    return optax.GradientTransformationExtraArgs(init, update)


# Its plan is a `Constraint`, or None on the first task.
CONSTRAINED_STEP = FastPathRule(
    effective_params=_effective_params,
    penalty=_penalty,
    optimizer=_optimizer,
    freezes_statistics=lambda plan: plan is not None,
)
