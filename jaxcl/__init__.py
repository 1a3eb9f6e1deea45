"""Continual learning without forgetting for JAX."""

from jaxcl import errors, head, methods, metrics, subspaces, testing, transforms
from jaxcl._protection.collect.accumulation import update_moments, update_samples
from jaxcl._protection.collect.collectors import collect_moments, collect_samples
from jaxcl._protection.collect.statistics import Moments, Samples
from jaxcl._protection.extension.changed_models import extend_protection
from jaxcl._protection.files import load, save
from jaxcl._protection.inspection.diagnostics import Diagnosis, diagnose
from jaxcl._protection.inspection.drift import Drift, drift
from jaxcl._protection.inspection.summary import summary
from jaxcl._protection.limit.collector import collect_curvature
from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.limit.estimate import predicted_kl
from jaxcl._protection.limit.probe import Probe, collect_probe
from jaxcl._protection.limit.repair import project_params
from jaxcl._protection.projection.merging import merge
from jaxcl._protection.projection.null_rule import NullSpaces, null_spaces
from jaxcl._protection.projection.rules import (
    LocalSpaces,
    local_subspaces,
    principal_subspaces,
    task_subspaces,
)
from jaxcl._protection.projection.spaces import Subspaces, empty_subspaces
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.roles import Role
from jaxcl.transforms.constraint import ConstrainState, constrain
from jaxcl.transforms.gradient_projection import project_gradients
from jaxcl.transforms.limit import limit_forgetting
from jaxcl.transforms.limit_state import LimitForgettingState, MeasuredLimitState
from jaxcl.transforms.null_projection import project_to_null_space
from jaxcl.transforms.replace import replace_subspaces
from jaxcl.transforms.state import ProjectGradientsState, ProjectToNullSpaceState

__version__ = "0.2.0"

__all__ = [
    "ConstrainState",
    "Curvature",
    "Diagnosis",
    "Drift",
    "Layout",
    "Leaf",
    "LimitForgettingState",
    "LocalSpaces",
    "MeasuredLimitState",
    "Moments",
    "NullSpaces",
    "Policy",
    "Probe",
    "ProjectGradientsState",
    "ProjectToNullSpaceState",
    "Role",
    "Samples",
    "Subspaces",
    "collect_curvature",
    "collect_moments",
    "collect_probe",
    "collect_samples",
    "constrain",
    "diagnose",
    "drift",
    "empty_subspaces",
    "errors",
    "extend_protection",
    "head",
    "limit_forgetting",
    "load",
    "local_subspaces",
    "merge",
    "methods",
    "metrics",
    "null_spaces",
    "predicted_kl",
    "principal_subspaces",
    "project_gradients",
    "project_params",
    "project_to_null_space",
    "replace_subspaces",
    "save",
    "subspaces",
    "summary",
    "task_subspaces",
    "testing",
    "transforms",
    "update_moments",
    "update_samples",
]
