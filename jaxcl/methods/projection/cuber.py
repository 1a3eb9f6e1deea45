"""CUBER: continual learning with backward knowledge transfer."""

from jaxcl._protection.rules import rising_energy
from jaxcl._utils.checks import PerLayer
from jaxcl.methods.base import Method
from jaxcl.methods.projection.regimes import RegimeOptions
from jaxcl.methods.projection.transfer import transfer_method
from jaxcl.methods.projection.trgp import cover_task, find_task_space


def cuber(
    *,
    energy: PerLayer[float] = 0.97,
    energy_step: float = 0.0,
    samples: PerLayer[int] = 300,
    top_k: int = 2,
    projection_threshold: float = 0.5,
    correlation_threshold: float = 0.0,
    penalty_weight: float = 2.0,
    scaling_rate: PerLayer[float] = 1.0,
) -> Method:
    """TRGP, which also updates the spaces of old tasks whose gradient agrees with the new one.

    From Lin et al., "Beyond Not-Forgetting: Continual Learning with Backward Knowledge Transfer"
    (NeurIPS 2022). The agreement is tested again after each epoch, and a space that fails is
    protected for the rest of the task.

    Args:
        energy: As in `trgp`.
        energy_step: As in `trgp`.
        samples: As in `trgp`.
        top_k: As in `trgp`.
        projection_threshold: As in `trgp`.
        correlation_threshold: ε₂, the cosine from which a scaled space is released.
        penalty_weight: λ, on the norm of the change in each released space.
        scaling_rate: As in `trgp`.
    """
    energies = rising_energy(energy, energy_step)
    options = RegimeOptions(
        samples=samples,
        top_k=top_k,
        projection_threshold=projection_threshold,
        correlation_threshold=correlation_threshold,
        penalty_weight=penalty_weight,
        scaling_rate=scaling_rate,
        degenerate=True,
    )
    return transfer_method(find_task_space, cover_task, options, energy=energies)
