"""Local Model Space Projection."""

import functools

from jax import Array

from jaxcl._protection.rules import check_coverage, cover_locally
from jaxcl._utils.checks import PerLayer
from jaxcl.methods.base import Method
from jaxcl.methods.projection.records import Candidates, Vectors
from jaxcl.methods.projection.regimes import RegimeOptions
from jaxcl.methods.projection.transfer import transfer_method
from jaxcl.subspaces.basis import Subspace, union
from jaxcl.subspaces.local_models import (
    LocalFit,
    fit_local_models,
    local_bases,
    reconstruction_error,
)


def lmsp(
    *,
    anchors: int = LocalFit.anchors,
    rank: int = LocalFit.rank,
    kernel: str = LocalFit.kernel,
    bandwidth: float = LocalFit.bandwidth,
    distance: str = LocalFit.distance,
    anchor_rule: str = LocalFit.anchor_rule,
    sweeps: int = LocalFit.sweeps,
    ridge: float = LocalFit.ridge,
    samples: PerLayer[int] = 300,
    cut: float = 0.25,
    top_k: int = 128,
    projection_threshold: float = 0.02,
    correlation_threshold: float = 0.5,
    penalty_weight: float = 2.0,
    scaling: str = "merged",
    scaling_rank: PerLayer[int] = 128,
    scaling_rate: PerLayer[float] = 1.0,
) -> Method:
    """Protects the union of local low-rank spaces, and scales or releases the most similar ones.

    From "Divide and Orthogonalize: Efficient Continual Learning with Local Model Space
    Projection", Algorithm 1. Each old task offers `anchors` spaces in each layer.

    Args:
        anchors: m, the number of local spaces. This option and the next seven are those of
            `jaxcl.subspaces.LocalFit`.
        rank: r, the rank of each.
        kernel: One of the paper's seven kernels.
        bandwidth: The kernel's bandwidth.
        distance: "angular" or "euclidean".
        anchor_rule: "random" or "kmeans".
        sweeps: The number of AltMin sweeps.
        ridge: AltMin's ridge weight.
        samples: The number of examples from which spaces and gradients are measured, for all
            layers or for each.
        cut: The singular value above which a direction joins a union, as in `local_subspaces`.
        top_k: The most spaces that a layer scales.
        projection_threshold: λ₁, the share of the gradient's norm that a scaled space must hold.
        correlation_threshold: λ₂, the cosine with its old gradient from which a scaled space is
            released (regime 3). At 1 none is, and no old gradient is stored.
        penalty_weight: θ, on the norm of the change in what is released.
        scaling: The form of Q: "diagonal" or "full" on each chosen space, or "merged", which is
            one full Q, and one penalty, on their union.
        scaling_rank: The largest rank of a merged space, for all layers or for each. A larger
            union is cut to the directions that hold most of the new task's input energy.
        scaling_rate: Q's step as a multiple of the weights', for all layers or for each.
    """
    fit = LocalFit(
        anchors=anchors,
        rank=rank,
        kernel=kernel,
        bandwidth=bandwidth,
        distance=distance,
        anchor_rule=anchor_rule,
        sweeps=sweeps,
        ridge=ridge,
    )
    options = RegimeOptions(
        samples=samples,
        cut=cut,
        top_k=top_k,
        projection_threshold=projection_threshold,
        correlation_threshold=correlation_threshold,
        penalty_weight=penalty_weight,
        scaling=scaling,
        scaling_rank=scaling_rank,
        scaling_rate=scaling_rate,
    )

    def find_local_spaces(
        key: Array, path: str, protected: Subspace, rows: Array
    ) -> tuple[Subspace, Candidates, Array]:
        models = fit_local_models(key, rows.T, fit=fit)
        bases = local_bases(models)
        extended = union(protected, bases, cut=cut)
        diagnostics = {
            "energy_kept": check_coverage(path, extended, rows, fit),
            "reconstruction_error": reconstruction_error(models, rows.T),
        }
        return extended, Candidates(Vectors(bases), diagnostics=diagnostics), models.column_weights

    return transfer_method(
        find_local_spaces, functools.partial(cover_locally, fit=fit, cut=cut), options
    )
