"""All of jaxcl's optax transformations. `jaxcl` itself also exports the projections."""

from jaxcl.transforms.constraint import ConstrainState, constrain
from jaxcl.transforms.damping import damp_gradients
from jaxcl.transforms.gradient_projection import project_gradients
from jaxcl.transforms.inverse_moments import InverseMomentsState, scale_by_inverse_moments
from jaxcl.transforms.limit import limit_forgetting
from jaxcl.transforms.limit_state import LimitForgettingState, MeasuredLimitState
from jaxcl.transforms.null_projection import project_to_null_space
from jaxcl.transforms.reference_gradients import (
    add_reference,
    project_to_cone,
    project_to_half_space,
    turn_to_reference,
)
from jaxcl.transforms.replace import replace_subspaces
from jaxcl.transforms.state import ProjectGradientsState, ProjectToNullSpaceState

__all__ = [
    "ConstrainState",
    "InverseMomentsState",
    "LimitForgettingState",
    "MeasuredLimitState",
    "ProjectGradientsState",
    "ProjectToNullSpaceState",
    "add_reference",
    "constrain",
    "damp_gradients",
    "limit_forgetting",
    "project_gradients",
    "project_to_cone",
    "project_to_half_space",
    "project_to_null_space",
    "replace_subspaces",
    "scale_by_inverse_moments",
    "turn_to_reference",
]
