"""Trust Region Gradient Projection."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.rules import rising_energy
from jaxcl._utils.checks import PerLayer
from jaxcl.methods.base import Method
from jaxcl.methods.projection.records import Candidates, Columns
from jaxcl.methods.projection.regimes import RegimeOptions
from jaxcl.methods.projection.transfer import transfer_method
from jaxcl.subspaces.basis import Subspace, bucket
from jaxcl.subspaces.energy import cover_energy, moment_of, pick_task_columns


def find_task_space(
    key: Array, path: str, protected: Subspace, rows: Array, *, energy: float
) -> tuple[Subspace, Candidates, None]:
    """One space for the whole task, made of columns of the protected basis."""
    extended, mask = pick_task_columns(protected, moment_of(rows).gram, energy=energy)
    columns = np.flatnonzero(mask)
    padding = bucket(max(len(columns), 1), protected.width) - len(columns)
    indices = np.pad(columns, (0, padding), constant_values=Columns.padding)
    spaces = Columns(jnp.asarray(indices[None], jnp.int32))
    return extended, Candidates(spaces), None


def cover_task(key: Array, protected: Subspace, rows: Array, *, energy: float) -> Subspace:
    """GPM's rule, for a group that offers no space."""
    return cover_energy(protected, moment_of(rows).gram, energy=energy)


def trgp(
    *,
    energy: PerLayer[float] = 0.97,
    energy_step: float = 0.0,
    samples: PerLayer[int] = 300,
    top_k: int = 2,
    projection_threshold: float = 0.5,
    scaling_rate: PerLayer[float] = 1.0,
) -> Method:
    """GPM, with a full scaling matrix Q on the spaces of the most similar old tasks.

    From Lin et al., "TRGP: Trust Region Gradient Projection for Continual Learning" (ICLR 2022).

    Args:
        energy: The share of each layer's input energy in a task's space, as in
            `principal_subspaces`.
        energy_step: What is added to it with each task.
        samples: The number of examples from which spaces and gradients are measured, for all
            layers or for each.
        top_k: The most old tasks that a layer scales.
        projection_threshold: ε₁, the share of the gradient's norm that their spaces must hold.
        scaling_rate: Q's step as a multiple of the weights', for all layers or for each.
    """
    energies = rising_energy(energy, energy_step)
    options = RegimeOptions(
        samples=samples,
        top_k=top_k,
        projection_threshold=projection_threshold,
        scaling_rate=scaling_rate,
    )
    return transfer_method(find_task_space, cover_task, options, energy=energies)
