"""Local low-rank models of a layer's inputs: Section 4.1 of the LMSP paper.

The paper is "Divide and Orthogonalize: Efficient Continual Learning with Local Model Space
Projection". The representation matrix R (width, samples) holds one input of the layer per column.
An anchor is a row and a column of R. Its kernel matrix is K = u vᵀ, where u weights the rows of R
and v the columns by their distance from the anchor. Each anchor gets its own model R ≈ A Bᵀ.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._utils.checks import check_choice, check_count, check_interval
from jaxcl._utils.devices import parallel_map
from jaxcl.errors import InputError
from jaxcl.subspaces.linalg import (
    GRAM_NOISE_FLOOR,
    divide_or_zero,
    eigh,
    einsum,
    left_svd,
    matmul,
    qr,
)

_LLOYD_ITERATIONS = 10
# The rank of the factorisation that all anchors start from, as a multiple of their own.
_SHARED_RANKS = 4
_START_NOISE = 0.03
# At this limit, the local bases of a layer with 1,000 inputs take 260 MB per task.
_MAX_DIRECTIONS = 2**16


# The smoothing kernels K_h (Appendix C).
def _silverman(z: Array) -> Array:
    # Negative weights would make the objective unbounded, so the kernel ends at its first zero.
    phase = z / math.sqrt(2) + math.pi / 4
    wave = math.sqrt(2) * jnp.exp(-z / math.sqrt(2)) * jnp.sin(phase)
    return jnp.where(phase < math.pi, wave, 0)


# Functions of z = distance / bandwidth ≥ 0. The paper gives them up to a factor; here K(0) = 1.
KERNELS: Mapping[str, Callable[[Array], Array]] = {
    "uniform": lambda z: jnp.where(z < 1, 1.0, 0.0),
    "logistic": lambda z: 4 / (jnp.exp(z) + 2 + jnp.exp(-z)),
    "gaussian": lambda z: jnp.exp(-(z**2) / 2),
    "triangular": lambda z: jnp.where(z < 1, 1 - z, 0),
    "cosine": lambda z: jnp.where(z < 1, jnp.cos(math.pi * z / 2), 0),
    "epanechnikov": lambda z: jnp.where(z < 1, 1 - z**2, 0),
    "silverman": _silverman,
}


def _unit_vectors(vectors: Array) -> Array:
    """Scales each row to length 1. Zero rows stay zero."""
    return divide_or_zero(vectors, jnp.linalg.norm(vectors, axis=-1, keepdims=True))


def _squared_distances(anchors: Array, vectors: Array, lengths: Array) -> Array:
    """Returns ‖a − v‖², (m, n), between the rows of `anchors` (m, k) and of `vectors` (n, k)."""
    squares = jnp.sum(anchors**2, axis=1)[:, None] + lengths**2
    return jnp.maximum(squares - 2 * matmul(anchors, vectors.T), 0)


def _angular(anchors: Array, vectors: Array, lengths: Array) -> Array:
    """Returns angles in radians. A zero vector counts as orthogonal to every vector."""
    products = matmul(_unit_vectors(anchors), vectors.T)
    return jnp.arccos(jnp.clip(divide_or_zero(products, lengths), -1, 1))


def _euclidean(anchors: Array, vectors: Array, lengths: Array) -> Array:
    """Returns distances in units of the vectors' RMS length, so one bandwidth suits all layers."""
    squares = _squared_distances(anchors, vectors, lengths)
    return jnp.sqrt(divide_or_zero(squares, jnp.mean(lengths**2)))


DISTANCES: Mapping[str, Callable[[Array, Array, Array], Array]] = {
    "angular": _angular,
    "euclidean": _euclidean,
}


def kernel_weights(
    anchors: Array,
    vectors: Array,
    *,
    kernel: str,
    distance: str,
    bandwidth: float,
    lengths: Array | None = None,
) -> Array:
    """Returns the weights K(d(a, v) / h), (m, n), of `vectors` (n, k) around `anchors` (m, k).

    A caller that has the vectors' `lengths` (n,) can pass them.
    """
    lengths = jnp.linalg.norm(vectors, axis=1) if lengths is None else lengths
    distances = DISTANCES[distance](anchors, vectors, lengths)
    return jnp.clip(KERNELS[kernel](distances / bandwidth), 0, 1)


# Algorithm 1, line 4: sample m anchor points. A rule runs once on rows and once on columns.
def random_anchors(key: Array, vectors: Array, lengths: Array, count: int) -> Array:
    """Draws `count` rows of `vectors` (n, k) uniformly, without replacement while rows remain.

    Rows of length zero, such as dead units, are never drawn, because they have no neighbourhood.
    """
    is_zero = lengths == 0
    order = jnp.argsort(jax.random.uniform(key, is_zero.shape) + 2 * is_zero)
    drawn = order[jnp.arange(count) % jnp.maximum(jnp.sum(~is_zero), 1)]
    # Indexing the columns of R would make XLA transpose all of it, slowly.
    return matmul(jax.nn.one_hot(drawn, len(vectors)), vectors)


def kmeans_anchors(key: Array, vectors: Array, lengths: Array, count: int) -> Array:
    """Returns k-means centres (count, k) of the non-zero rows of `vectors` (n, k)."""

    def move_centres(_: int, centres: Array) -> Array:
        nearest = jnp.argmin(_squared_distances(centres, vectors, lengths), axis=0)
        members = (nearest == jnp.arange(count)[:, None]) & (lengths > 0)
        sizes = jnp.sum(members, axis=1, keepdims=True)
        return jnp.where(sizes > 0, divide_or_zero(matmul(members, vectors), sizes), centres)

    return jax.lax.fori_loop(
        0, _LLOYD_ITERATIONS, move_centres, random_anchors(key, vectors, lengths, count)
    )


ANCHOR_RULES: Mapping[str, Callable[[Array, Array, Array, int], Array]] = {
    "random": random_anchors,
    "kmeans": kmeans_anchors,
}


# Eq. 4 in its parallel form, which is one problem per anchor, solved by AltMin.
class LocalModel(struct.PyTreeNode):
    """A low-rank model R ≈ A Bᵀ around one anchor. Several are stacked on a leading axis.

    Attributes:
        left: A, (rows, rank).
        right: B, (columns, rank).
        row_weights: u, (rows,).
        column_weights: v, (columns,).
    """

    left: Array
    right: Array
    row_weights: Array
    column_weights: Array


def _solve_rows(
    matrix: Array, fixed: Array, row_weights: Array, column_weights: Array, ridge: float
) -> Array:
    """Solves (uᵢ G + λI) aᵢ = uᵢ Bᵀ diag(v) Rᵢ for all rows i, with G = Bᵀ diag(v) B.

    One eigendecomposition of G serves every row. Where the system is singular, as for a row of
    weight zero or an anchor with fewer neighbours than the rank, the solution has minimum norm.
    """
    weighted = column_weights[:, None] * fixed
    values, vectors = eigh(matmul(fixed.T, weighted))
    is_signal = values > 2 * GRAM_NOISE_FLOOR * values[0]
    # Dividing through by uᵢ keeps tiny weights from underflowing.
    gains = divide_or_zero(1.0, values + divide_or_zero(ridge, row_weights)[:, None])
    gains = jnp.where(is_signal & (row_weights[:, None] > 0), gains, 0)
    return matmul(gains * matmul(matrix, matmul(weighted, vectors)), vectors.T)


def altmin(
    key: Array,
    matrix: Array,
    row_weights: Array,
    column_weights: Array,
    *,
    rank: int,
    sweeps: int,
    ridge: float,
    start: Array | None = None,
) -> LocalModel:
    """Fits a low-rank model to a kernel-weighted matrix by alternating minimisation (AltMin).

    It minimises Σᵢⱼ uᵢ vⱼ ([A Bᵀ]ᵢⱼ − Rᵢⱼ)² + λ (‖A‖² + ‖B‖²), the per-anchor form of LMSP's Eq. 4,
    exactly over A and then over B in each sweep. The kernel matrix u vᵀ is never built. At λ = 0,
    diag(√u) A Bᵀ diag(√v) converges to the truncated SVD of diag(√u) R diag(√v).

    Args:
        key: The random key for the start.
        matrix: R, (rows, columns).
        row_weights: u ≥ 0, (rows,).
        column_weights: v ≥ 0, (columns,).
        rank: The number of columns of A and B. Static under `jit`.
        sweeps: The number of sweeps.
        ridge: λ.
        start: A first B, such that the columns of diag(√v) B are orthonormal or zero. By
            default it comes from a randomised factorisation of R.
    """

    def sweep(_: int, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        left = _solve_rows(matrix, factors[1], row_weights, column_weights, ridge)
        return left, _solve_rows(matrix.T, left, column_weights, row_weights, ridge)

    rows, columns = matrix.shape
    chex.assert_shape([row_weights, column_weights], [(rows,), (columns,)])
    if start is None:  # A random B can be so ill-conditioned that a direction is lost for good.
        factors = _shared_factors(key, matrix, _SHARED_RANKS * rank)
        start = _best_start(*factors, row_weights, column_weights, rank=rank)
    # No sweep finds a direction that the start lacks altogether, so diag(√v) B gets some noise.
    noise = jax.random.normal(key, (columns, rank), jnp.float32)
    start *= jnp.sign(jnp.sum(start * noise, axis=0))  # Rounding decides an eigenvector's sign.
    start += _START_NOISE * divide_or_zero(noise, jnp.sqrt(columns * column_weights)[:, None])
    left, right = jax.lax.fori_loop(0, sweeps, sweep, (jnp.zeros((rows, rank), jnp.float32), start))
    return LocalModel(left, right, row_weights, column_weights)


def _shared_factors(key: Array, matrix: Array, rank: int) -> tuple[Array, Array]:
    """Returns U and V with R ≈ U Vᵀ, by two steps of randomised subspace iteration."""
    right = jax.random.normal(key, (matrix.shape[1], min(rank, *matrix.shape)), jnp.float32)
    for _ in range(2):
        left, _ = qr(matmul(matrix, right))
        right = matmul(matrix.T, left)
    return left, right


def _best_start(
    left: Array, right: Array, row_weights: Array, column_weights: Array, *, rank: int
) -> Array:
    """Returns the B that is optimal at one anchor if R = U Vᵀ, from two small Gram matrices."""
    values, vectors = eigh(matmul(left.T, row_weights[:, None] * left))
    right = matmul(right, vectors * jnp.sqrt(jnp.maximum(values, 0)))
    values, vectors = eigh(matmul(right.T, column_weights[:, None] * right))
    roots = jnp.sqrt(jnp.where(values > GRAM_NOISE_FLOOR * values[0], values, 0))
    start = matmul(right, divide_or_zero(vectors, roots)[:, :rank])
    return jnp.pad(start, ((0, 0), (0, rank - start.shape[1])))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalFit:
    """Hyperparameters for fitting local low-rank models.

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
    sweeps: int = 2
    ridge: float = 0.0

    def __post_init__(self) -> None:
        for name in ("anchors", "rank", "sweeps"):
            check_count(name, getattr(self, name))
        if self.anchors * self.rank > _MAX_DIRECTIONS:
            raise InputError(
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
    """Samples anchors in the matrix R (width, samples), and fits a low-rank model around each.

    Under a mesh with an Auto axis named "data", the anchors are sharded across its devices.

    Returns:
        The models, stacked on a leading axis of length `fit.anchors`.
    """
    chex.assert_rank(matrix, 2)
    row_key, column_key, start_key = jax.random.split(key, 3)
    matrix = matrix.astype(jnp.float32)
    # Normalising R makes the ridge comparable across layers, and keeps squares within float32.
    peak = jnp.max(jnp.abs(matrix))
    scale = peak * jnp.sqrt(jnp.mean((matrix * divide_or_zero(1.0, peak)) ** 2))
    matrix = divide_or_zero(matrix, scale)

    def weights(key: Array, axis: int) -> Array:
        # Taking the lengths from Rᵀ would make XLA copy it, slowly.
        vectors, lengths = jnp.moveaxis(matrix, axis, 1), jnp.linalg.norm(matrix, axis=axis)
        if (fit.anchor_rule, fit.distance) == ("kmeans", "angular"):
            vectors, lengths = _unit_vectors(vectors), jnp.sign(lengths)  # To cluster by angle.
        anchors = ANCHOR_RULES[fit.anchor_rule](key, vectors, lengths, fit.anchors)
        return kernel_weights(
            anchors,
            vectors,
            kernel=fit.kernel,
            distance=fit.distance,
            bandwidth=fit.bandwidth,
            lengths=lengths,
        )

    # Started from one factorisation that they all share, the anchors need only a sweep or two.
    kernels = weights(row_key, axis=1), weights(column_key, axis=0)
    shared = _shared_factors(start_key, matrix, _SHARED_RANKS * fit.rank)
    starts = jax.lax.map(lambda kernel: _best_start(*shared, *kernel, rank=fit.rank), kernels)

    def fit_one(u: Array, v: Array, start: Array) -> LocalModel:
        return altmin(
            start_key, matrix, u, v, rank=fit.rank, sweeps=fit.sweeps, ridge=fit.ridge, start=start
        )

    models = parallel_map(fit_one, *kernels, starts)
    return models.replace(left=scale * models.left)


# Algorithm 1, line 5: extract the basis S of each local model space.
def local_basis(model: LocalModel) -> Array:
    """Returns the basis S (rows, rank) of one local model: the left singular vectors of A Bᵀ.

    With the QR decompositions A = Û Ω_A and B = V̂ Ω_B, and the SVD Ω_A Ω_Bᵀ = U_Ω Σ V_Ωᵀ, it is
    S = Û U_Ω, by descending singular value. Columns beyond the numerical rank are zero.
    """
    left, left_triangle = qr(model.left)
    _, right_triangle = qr(model.right)
    rotation, values = left_svd(matmul(left_triangle, right_triangle.T))
    basis = matmul(left, rotation) * (values > GRAM_NOISE_FLOOR**0.5 * values[0])
    return jnp.pad(basis, ((0, 0), (0, model.left.shape[1] - basis.shape[1])))


@jax.jit
def local_bases(models: LocalModel) -> Array:
    """Returns the orthonormal bases (anchors, width, rank) of stacked local models."""
    return parallel_map(local_basis, models)


# Eq. 3: the local models together approximate R. Training does not use it.
@jax.jit
def reconstruct(models: LocalModel) -> Array:
    """Returns the kernel-weighted mean of stacked local models, of shape (width, samples).

    This is the Nadaraya-Watson estimate R̂ = Σ_q K_q ⊙ A_q B_qᵀ / Σ_q K_q of LMSP's Eq. 3. An entry
    outside every anchor's kernel is estimated as zero.
    """
    weighted_sum = einsum(
        "qir,qjr->ij",
        models.row_weights[..., None] * models.left,
        models.column_weights[..., None] * models.right,
    )
    return divide_or_zero(weighted_sum, matmul(models.row_weights.T, models.column_weights))


@jax.jit
def reconstruction_error(models: LocalModel, matrix: Array) -> Array:
    """Returns the relative Frobenius error ‖R̂ − R‖ / ‖R‖ of `reconstruct`, or 0 if R is zero."""
    return divide_or_zero(jnp.linalg.norm(reconstruct(models) - matrix), jnp.linalg.norm(matrix))
