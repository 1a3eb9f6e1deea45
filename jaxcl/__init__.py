"""Continual learning without forgetting for JAX."""

from jaxcl import methods, metrics, subspaces
from jaxcl.layers.collect import (
    Moments,
    Samples,
    collect_moments,
    collect_samples,
    update_moments,
    update_samples,
)
from jaxcl.layers.layout import Layout, Leaf, Policy
from jaxcl.layers.rules import Subspaces, local_subspaces, principal_subspaces
from jaxcl.transforms.projection import constrain, project_gradients

__version__ = "0.1.0"

__all__ = [
    "Layout",
    "Leaf",
    "Moments",
    "Policy",
    "Samples",
    "Subspaces",
    "collect_moments",
    "collect_samples",
    "constrain",
    "local_subspaces",
    "methods",
    "metrics",
    "principal_subspaces",
    "project_gradients",
    "subspaces",
    "update_moments",
    "update_samples",
]
