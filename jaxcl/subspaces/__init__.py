"""Linear algebra on plain arrays. Every function here runs under `jit` and `vmap`."""

from jaxcl.subspaces.basis import Subspace, project_off, project_onto, union
from jaxcl.subspaces.energy import cover_energy
from jaxcl.subspaces.local_models import (
    LocalFit,
    LocalModel,
    altmin,
    fit_local_models,
    kernel_weights,
    local_bases,
    local_basis,
    reconstruct,
    reconstruction_error,
)
from jaxcl.subspaces.moments import Moment, accumulate

__all__ = [
    "LocalFit",
    "LocalModel",
    "Moment",
    "Subspace",
    "accumulate",
    "altmin",
    "cover_energy",
    "fit_local_models",
    "kernel_weights",
    "local_bases",
    "local_basis",
    "project_off",
    "project_onto",
    "reconstruct",
    "reconstruction_error",
    "union",
]
