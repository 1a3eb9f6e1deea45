"""The training step that GPM, SGP, TRGP, CUBER and LMSP share: LMSP's Eq. 7.

The loss is taken at the scaled weights W̃, a penalty holds the released directions, and the
gradient of W is projected off what is protected. GPM is the case with nothing scaled or released.
"""

from collections.abc import Mapping
from typing import Any

import jax
import optax
from flax import struct
from jax import Array

from jaxcl._protection.protected_spaces import Subspaces
from jaxcl._tracing.layout import Layout
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.methods.base import Step, StepRule, Variables
from jaxcl.subspaces.basis import Subspace
from jaxcl.subspaces.linalg import einsum, frobenius_norms
from jaxcl.subspaces.scaling import identity_scalings, scale_weights
from jaxcl.transforms.damping import softened
from jaxcl.transforms.gradient_projection import init_constrained, project_tree, with_extra_args


class Release(struct.PyTreeNode):
    """The regime-3 part of one layer.

    Attributes:
        directions: What was taken out of the protected subspace.
        held: The bases S (spaces, width, rank) of the penalty θ Σ ‖Sᵀ(W − W_start)‖.
        start: W_start, (width, outputs).
    """

    directions: Subspace
    held: Array
    start: Array


class Constraint(struct.PyTreeNode):
    """The plan of one task. Its extra leaves are the scalings {path: Q}.

    Attributes:
        protected: What the gradient is projected off.
        scaled: {path: (spaces, width, rank)}, the bases that Q scales. They lie within the
            layer's protected and released directions.
        released: The layers with spaces in regime 3.
        penalty_weight: θ.
        scaling_rates: {path: Q's step, as a multiple of what the optimizer gives}.
        importances: SGP's {path: λ (capacity,)}, which make the projection soft.
    """

    protected: Subspaces
    scaled: dict[str, Array] = struct.field(default_factory=dict)
    released: dict[str, Release] = struct.field(default_factory=dict)
    penalty_weight: float = 0.0
    scaling_rates: dict[str, float] = struct.field(default_factory=dict)
    importances: dict[str, Array] = struct.field(default_factory=dict)


@jax.jit
def scale_params(
    params: PyTree, layout: Layout, bases: Mapping[str, Array], scalings: Mapping[str, Array]
) -> PyTree:
    """Replaces W by W̃ in the layers that have `bases`."""
    weights, leaves, scaled = leaves_by_path(params), layout.by_path, {}
    for path in bases:
        matrix = scale_weights(leaves[path].to_matrix(weights[path]), bases[path], scalings[path])
        scaled[path] = leaves[path].from_matrix(matrix).astype(weights[path].dtype)
    return replace_leaves(params, scaled)


def movement_penalty(held: Array, movement: Array) -> Array:
    """Σ_k ‖S_kᵀ ΔW‖, for bases (spaces, width, rank) and ΔW (width, outputs). It is not squared."""
    return frobenius_norms(einsum("kdr,do->kro", held, movement)).sum()


def _effective_params(plan: Constraint | None, variables: Variables) -> PyTree:
    if plan is None:
        return variables.params
    return scale_params(variables.params, plan.protected.layout, plan.scaled, variables.extra)


def _penalty(plan: Constraint | None, variables: Variables, step: Step) -> Array | float:
    if plan is None:
        return 0.0
    weights, leaves = leaves_by_path(variables.params), plan.protected.layout.by_path
    return plan.penalty_weight * sum(
        movement_penalty(release.held, leaves[path].to_matrix(weights[path]) - release.start)
        for path, release in plan.released.items()
    )


def _optimizer(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    inner = with_extra_args(optimizer)

    def init(variables: Variables) -> Variables:
        extra_state = inner.init(variables.extra) if variables.extra else None
        return Variables(init_constrained(inner, variables.params), extra_state)

    def update(
        gradients: Variables,
        state: Variables,
        variables: Variables,
        *,
        plan: Constraint | None,
        **extra_args: Any,
    ) -> tuple[Variables, Variables]:
        # As in `constrain`, projecting on both sides is exact for any optimizer. Damping is not
        # idempotent, and comes once, where Adam cannot undo it.
        before = after = plan and plan.protected
        if plan is not None and plan.importances:
            before, after = None, softened(plan.protected, plan.importances)
        updates = project_tree(before, gradients.params) if before else gradients.params
        updates, params_state = inner.update(updates, state.params, variables.params, **extra_args)
        updates = project_tree(after, updates) if after else updates
        extra_updates, extra_state = gradients.extra, state.extra
        if plan is not None and plan.scaled:
            # Shown Q − I, weight decay pulls towards no scaling and not towards zero weights.
            offsets = {
                path: scaling - identity_scalings(plan.scaled[path], diagonal=scaling.ndim == 2)
                for path, scaling in variables.extra.items()
            }
            steps, extra_state = inner.update(gradients.extra, state.extra, offsets, **extra_args)
            extra_updates = {path: plan.scaling_rates[path] * steps[path] for path in steps}
        return Variables(updates, extra_updates), Variables(params_state, extra_state)

    return optax.GradientTransformationExtraArgs(init, update)


# Its plan is a `Constraint`, or None on the first task.
CONSTRAINED_STEP = StepRule(
    effective_params=_effective_params,
    penalty=_penalty,
    optimizer=_optimizer,
    freezes_statistics=lambda plan: plan is not None,
)
