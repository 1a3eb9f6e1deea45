"""Local low-rank models of a representation matrix (LMSP, Section 4.1).

From "Divide and Orthogonalize: Efficient Continual Learning with Local Model Space Projection".
"""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._utils.checks import check_choice, check_count, check_interval
from jaxcl._utils.devices import parallel_map
from jaxcl.subspaces.anchors import ANCHOR_RULES
from jaxcl.subspaces.factorization import LocalModel, altmin, local_basis
from jaxcl.subspaces.kernels import DISTANCES, KERNELS, kernel_weights, unit_vectors
from jaxcl.subspaces.linalg import divide_or_zero, einsum, matmul

# The local bases of a layer that is 1,000 wide then take 260 MB for every task.
_MAX_DIRECTIONS = 2**16


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalFit:
    """How local models are fitted.

    Attributes:
        anchors: m, the number of local models.
        rank: r, the rank of each.
        kernel: "uniform", "logistic", "gaussian", "triangular", "cosine", "epanechnikov" or
            "silverman".
        bandwidth: h, in the unit of the distance.
        distance: "angular" (radians) or "euclidean" (in units of the vectors' RMS length).
        anchor_rule: "random" or "kmeans".
        sweeps: The number of AltMin sweeps.
        ridge: λ, for a matrix scaled to a mean square of 1. Above zero it shrinks rows far from
            the anchor, which tilts the local basis out of the span of the data.
    """

    anchors: int = 25
    rank: int = 25
    kernel: str = "gaussian"
    bandwidth: float = 0.5
    distance: str = "angular"
    anchor_rule: str = "random"
    sweeps: int = 8
    ridge: float = 0.0

    def __post_init__(self) -> None:
        for name in ("anchors", "rank", "sweeps"):
            check_count(name, getattr(self, name))
        if self.anchors * self.rank > _MAX_DIRECTIONS:
            raise ValueError(
                f"anchors × rank must be at most {_MAX_DIRECTIONS}, "
                f"got {self.anchors} × {self.rank}."
            )
        check_choice("kernel", self.kernel, KERNELS)
        check_choice("distance", self.distance, DISTANCES)
        check_choice("anchor_rule", self.anchor_rule, ANCHOR_RULES)
        check_interval("bandwidth", self.bandwidth, "(0, inf)")
        check_interval("ridge", self.ridge, "[0, inf)")


@functools.partial(jax.jit, static_argnames="fit")
def fit_local_models(key: Array, matrix: Array, *, fit: LocalFit) -> LocalModel:
    """Places anchors in R (width, samples) and fits a model at each, in parallel.

    Under a mesh with an Auto axis named "data", its devices share the anchors.

    Returns:
        The models, stacked on a leading axis of length `fit.anchors`.
    """
    chex.assert_rank(matrix, 2)
    row_key, column_key, start_key = jax.random.split(key, 3)
    matrix = matrix.astype(jnp.float32)
    # A fixed scale gives the ridge one meaning in all layers, and keeps squares within float32.
    peak = jnp.max(jnp.abs(matrix))
    scale = peak * jnp.sqrt(jnp.mean(divide_or_zero(matrix, peak) ** 2))
    matrix = divide_or_zero(matrix, scale)

    def weights(key: Array, vectors: Array) -> Array:
        if fit.distance == "angular":
            vectors = unit_vectors(vectors)  # So that k-means clusters by angle too.
        anchors = ANCHOR_RULES[fit.anchor_rule](key, vectors, fit.anchors)
        return kernel_weights(
            anchors, vectors, kernel=fit.kernel, distance=fit.distance, bandwidth=fit.bandwidth
        )

    fit_one = functools.partial(
        altmin, start_key, matrix, rank=fit.rank, sweeps=fit.sweeps, ridge=fit.ridge
    )
    models = parallel_map(fit_one, weights(row_key, matrix), weights(column_key, matrix.T))
    return models.replace(left=scale * models.left)


@jax.jit
def local_bases(models: LocalModel) -> Array:
    """The bases (anchors, width, rank) of stacked models."""
    return parallel_map(local_basis, models)


@jax.jit
def reconstruct(models: LocalModel) -> Array:
    """Eq. 3, the Nadaraya-Watson estimate R̂ = Σ_q K_q ⊙ A_q B_qᵀ / Σ_q K_q, (width, samples).

    An entry outside every anchor's kernel is estimated as zero.
    """
    weighted_sum = einsum(
        "qir,qjr->ij",
        models.row_weights[..., None] * models.left,
        models.column_weights[..., None] * models.right,
    )
    return divide_or_zero(weighted_sum, matmul(models.row_weights.T, models.column_weights))


@jax.jit
def reconstruction_error(models: LocalModel, matrix: Array) -> Array:
    """‖R̂ − R‖ / ‖R‖ in the Frobenius norm, or zero if R is zero."""
    return divide_or_zero(jnp.linalg.norm(reconstruct(models) - matrix), jnp.linalg.norm(matrix))
