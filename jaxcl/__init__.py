"""Continual learning without forgetting for JAX."""

from jaxcl import methods, metrics, subspaces, testing, transforms
from jaxcl._protection.accumulation import update_moments, update_samples
from jaxcl._protection.collectors import collect_moments, collect_samples
from jaxcl._protection.curvature import Curvature
from jaxcl._protection.curvature_collector import collect_curvature
from jaxcl._protection.diagnostics import Diagnosis, diagnose
from jaxcl._protection.drift import Drift, drift
from jaxcl._protection.extension import extend_protection
from jaxcl._protection.kl_limit import predicted_kl, project_params
from jaxcl._protection.merging import merge
from jaxcl._protection.null_rule import NullSpaces, null_spaces
from jaxcl._protection.overview import summary
from jaxcl._protection.protected_spaces import Subspaces, empty_subspaces
from jaxcl._protection.rules import (
    LocalSpaces,
    local_subspaces,
    principal_subspaces,
    task_subspaces,
)
from jaxcl._protection.saving import load, save
from jaxcl._protection.statistics import Moments, Samples
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl.transforms.forgetting_limit import LimitForgettingState, limit_forgetting
from jaxcl.transforms.gradient_projection import ConstrainState, constrain, project_gradients
from jaxcl.transforms.null_projection import project_to_null_space
from jaxcl.transforms.replace import replace_subspaces
from jaxcl.transforms.state import ProjectGradientsState, ProjectToNullSpaceState

__version__ = "0.2.0.dev0"

__all__ = [
    "ConstrainState",
    "Curvature",
    "Diagnosis",
    "Drift",
    "Layout",
    "Leaf",
    "LimitForgettingState",
    "LocalSpaces",
    "Moments",
    "NullSpaces",
    "Policy",
    "ProjectGradientsState",
    "ProjectToNullSpaceState",
    "Samples",
    "Subspaces",
    "collect_curvature",
    "collect_moments",
    "collect_samples",
    "constrain",
    "diagnose",
    "drift",
    "empty_subspaces",
    "extend_protection",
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
