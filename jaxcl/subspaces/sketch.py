"""A streaming low-rank sketch of a second moment, for layers too wide to hold XᵀX.

This is the Nyström sketch of Tropp et al., "Fixed-Rank Approximation of a Positive-Semidefinite
Matrix from Streaming Data" (NeurIPS 2017).
"""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.hashing import scramble
from jaxcl.subspaces.basis import Subspace, extend, project_off
from jaxcl.subspaces.energy import count_needed, pick_columns
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero, eigh, matmul

# Round-off can hide this share of the trace from a sketch that misses nothing.
UNSEEN_BY_ROUND_OFF = 1e-3


class Sketch(struct.PyTreeNode):
    """A sketch of XᵀX for a layer's inputs X. The sketches of two data sets add up.

    Attributes:
        product: XᵀX Ω, (width, rank), for a fixed pseudo-random matrix Ω.
        trace: ‖X‖², which is exact.
        count: The number of rows.
        norms: A histogram of the rows' norms, as in `Moment`.
    """

    product: Array
    trace: Array
    count: Array
    norms: Array | None = None

    @classmethod
    def zero(cls, width: int, rank: int, *, stack: tuple[int, ...] = ()) -> Self:
        """Returns the sketch of zero rows, or a stack of such sketches."""
        scalar = jnp.zeros(stack, jnp.float32)
        return cls(jnp.zeros((*stack, width, rank), jnp.float32), scalar, scalar)


def _test_matrix(width: int, rank: int) -> Array:
    """Returns Ω, with entries that are uniform in ±1/√width.

    It is part of the saved format. `jax.random` would make it depend on JAX's settings.
    """
    rows = scramble(jnp.arange(1, width + 1, dtype=jnp.uint32))
    bits = scramble(rows[:, None] + jnp.arange(rank, dtype=jnp.uint32))
    return ((bits >> 8).astype(jnp.float32) / 2**23 - 1) * width**-0.5


def add_to_sketch(sketch: Sketch, rows: Array) -> Sketch:
    """Adds rows (n, width) to a sketch."""
    product = matmul(rows.T, matmul(rows, _test_matrix(*sketch.product.shape)))
    return sketch.replace(
        product=sketch.product + product,
        trace=sketch.trace + jnp.sum(jnp.square(rows)),
        count=sketch.count + len(rows),
    )


@quick_jit
def sketch_factor(sketch: Sketch) -> Array:
    """Returns F (width, rank) such that F Fᵀ is the Nyström approximation of XᵀX / ‖X‖².

    With Y = XᵀX Ω, that is Y (Ωᵀ Y)⁺ Yᵀ / ‖X‖². It never exceeds XᵀX / ‖X‖² in any direction, so it
    gives a lower bound on the energy in any subspace. It is exact if X has a lower rank than Ω.
    """
    product = divide_or_zero(sketch.product, sketch.trace)
    values, vectors = eigh(matmul(_test_matrix(*product.shape).T, product))
    signal = jnp.where(values > GRAM_NOISE_FLOOR * values[0], values, 0)
    return matmul(product, vectors * divide_or_zero(1.0, jnp.sqrt(signal)))


def unseen_share(factor: Array) -> Array:
    """Returns the share of the energy that a `sketch_factor` misses, or 0 if that is round-off."""
    share = 1 - jnp.sum(jnp.square(factor), axis=(-2, -1))
    return jnp.where((share > UNSEEN_BY_ROUND_OFF) & (share < 1), share, 0)


def factor_spectrum(subspace: Subspace, factor: Array) -> tuple[Array, Array]:
    """Returns the eigenvalues (rank,) and eigenvectors (width, rank) of F Fᵀ outside a subspace.

    Eigenvalues below the noise floor are zero, and so are their vectors.
    """
    outside = project_off(subspace, factor)
    shares, right = eigh(matmul(outside.T, outside))
    shares = jnp.where(shares > GRAM_NOISE_FLOOR * jnp.sum(jnp.square(factor)), shares, 0)
    return shares, matmul(outside, right * divide_or_zero(1.0, jnp.sqrt(shares)))


@quick_jit
def cover_sketch(subspace: Subspace, sketch: Sketch, *, energy: float) -> tuple[Subspace, Array]:
    """Extends a subspace as `cover_energy` does, by the directions that a sketch shows.

    Returns:
        The extended subspace, and the share of the energy that the sketch does not show. If that
        exceeds 1 − `energy`, all that it shows has been added.
    """
    factor = sketch_factor(sketch)
    shares, directions = factor_spectrum(subspace, factor)
    unseen = unseen_share(factor)
    count = count_needed(shares, jnp.minimum(energy + unseen, 1))
    return extend(subspace, directions, count), unseen


@quick_jit
def pick_from_sketch(
    subspace: Subspace, sketch: Sketch, *, energy: float
) -> tuple[Subspace, Array, Array]:
    """Returns what `pick_task_columns` does, and the unseen share as in `cover_sketch`."""
    factor = sketch_factor(sketch)
    old = jnp.sum(jnp.square(matmul(subspace.basis.T, factor)), axis=1)
    old = jnp.where(old > GRAM_NOISE_FLOOR, old, 0)
    unseen = unseen_share(factor)
    new, directions = factor_spectrum(subspace, factor)
    return *pick_columns(subspace, old, new, directions, jnp.minimum(energy + unseen, 1)), unseen
