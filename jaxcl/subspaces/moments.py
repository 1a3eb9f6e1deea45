"""The second moment XᵀX of a stream of rows X, kept whole or as a sketch with the same methods."""

from collections.abc import Sequence
from typing import ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.hashing import scramble
from jaxcl._utils.pytrees import with_later_fields
from jaxcl._utils.sharding import gathered, with_auto_axes
from jaxcl.subspaces.basis import Complement, Subspace, extend, project_off
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero, eigh, left_svd, matmul

# Round-off can hide this share of the trace from a sketch that misses nothing.
UNSEEN_BY_ROUND_OFF = 1e-3


@with_later_fields
class Moment(struct.PyTreeNode):
    """The uncentred second moment of a layer's inputs X. Groups are stacked on a leading axis.

    Attributes:
        gram: XᵀX, (width, width), a sum over rows.
        count: The number of rows, as float32 because patches can outnumber an int32.
        norms: A histogram of the rows' norms, or None. The collectors record it, so that a rule
            can tell when a few large rows hide all others.
        unit_sum: Σ x / ‖x‖, (width,), or None. It shows how much of a typical row is the mean.
        variation: Their `variation_share`, or None. A sum over tasks has it in place of those two.
    """

    gram: Array
    count: Array
    norms: Array | None = None
    unit_sum: Array | None = None
    variation: Array | None = None
    is_exact: ClassVar[bool] = True

    @classmethod
    def zero(cls, width: int, *, stack: tuple[int, ...] = ()) -> Self:
        """Returns the moment of zero rows, or a stack of such moments."""
        return cls(jnp.zeros((*stack, width, width), jnp.float32), jnp.zeros(stack, jnp.float32))

    @property
    def width(self) -> int:
        """The length of a row."""
        return self.gram.shape[-2]

    @property
    def trace(self) -> Array:
        """The energy ‖X‖²."""
        return jnp.einsum("...ii->...", self.gram)

    @property
    def mean_energy(self) -> Array:
        """The energy for each input, ‖X‖² / width, which does not overflow where `trace` does."""
        return with_auto_axes(lambda gram: jnp.einsum("...ii->...", gram / self.width), self.gram)

    def add(self, rows: Array) -> Self:
        """Adds rows (..., n, width)."""
        return accumulate(self, rows)

    def unseen_share(self) -> Array:
        """Returns the share of the energy whose directions are unknown, which here is none."""
        return jnp.zeros((), jnp.float32)

    def share_outside(self, subspace: Subspace | Complement) -> Array:
        """Returns the share of the energy that is known to lie outside a subspace."""
        gram = divide_or_zero(self.gram, jnp.max(jnp.diag(self.gram)))  # The trace could overflow.
        return divide_or_zero(jnp.trace(project_off(subspace, gram)), jnp.trace(gram))

    def total_energy(self) -> np.ndarray:
        """Returns `trace` in float64, where it cannot overflow."""
        return np.einsum("...ii->...", np.asarray(gathered(self.gram)), dtype=float)

    def energy_of(self, matrix: np.ndarray) -> float:
        """Returns ‖XM‖² in float64, for a matrix M (..., width, n)."""
        return np.sum(matrix * (np.asarray(self.gram, np.float64) @ matrix))

    def spectrum_outside(self, subspace: Subspace) -> tuple[Array, Array, Array]:
        """Splits the energy among a subspace's basis and the eigenvectors of what it leaves out.

        Returns:
            Shares (capacity,) and (n,), zero below the noise floor, and the vectors (width, n).
        """
        gram = divide_or_zero(self.gram, jnp.max(jnp.diag(self.gram)))  # The trace could overflow.
        gram = divide_or_zero(gram, jnp.trace(gram))
        old = jnp.sum(subspace.basis * matmul(gram, subspace.basis), axis=0)
        new, directions = eigh(project_off(subspace, project_off(subspace, gram).T))
        floor = GRAM_NOISE_FLOOR * _largest_eigenvalue(gram)
        return jnp.where(old > floor, old, 0), jnp.where(new > floor, new, 0), directions

    def eigenpairs(self) -> tuple[Array, Array]:
        """Returns the eigenvalues at some scale, largest first, and orthonormal eigenvectors."""
        diagonal = jnp.diag(self.gram)
        # An eigenvalue of −1 keeps an input that was always zero from mixing with weak directions.
        return eigh(divide_or_zero(self.gram, jnp.max(diagonal)) - jnp.diag(diagonal == 0))

    def eigenpairs_with(self, share: Array, roots: Sequence[Array]) -> tuple[Array, Array]:
        """Decomposes share · XᵀX / ‖X‖² + Σ R Rᵀ, for `roots` R (width, n)."""
        matrix = share * divide_or_zero(self.gram, self.trace)
        return eigh(sum((matmul(root, root.T) for root in roots), matrix))


@jax.jit
def accumulate(moment: Moment, rows: Array) -> Moment:
    """Adds rows (..., n, width) to a moment. The sum is sharded over a mesh's "data" axis."""
    rows = sharded(rows, axis=-2)
    gram = replicated(with_auto_axes(lambda rows: matmul(rows.mT, rows), rows))
    return moment.replace(gram=moment.gram + gram, count=moment.count + rows.shape[-2])


def _largest_eigenvalue(gram: Array) -> Array:
    """Estimates the largest eigenvalue by power iteration, well enough for a noise floor."""

    def iterate(_: int, vector: Array) -> Array:
        return matmul(gram, divide_or_zero(vector, jnp.linalg.norm(vector)))

    return jnp.linalg.norm(jax.lax.fori_loop(0, 8, iterate, gram[jnp.argmax(jnp.diag(gram))]))


@with_later_fields
class Sketch(struct.PyTreeNode):
    """A low-rank sketch of XᵀX, for wide layers. Its methods do what those of `Moment` do.

    The sketches of two data sets add up. From Tropp et al., "Fixed-Rank Approximation of a
    Positive-Semidefinite Matrix from Streaming Data" (NeurIPS 2017).

    Attributes:
        product: XᵀX Ω, (width, rank), for a fixed pseudo-random matrix Ω.
        trace: ‖X‖², which is exact.
        count: The number of rows.
        norms: A histogram of the rows' norms, as in `Moment`.
        unit_sum: As in `Moment`.
        variation: As in `Moment`.
    """

    product: Array
    trace: Array
    count: Array
    norms: Array | None = None
    unit_sum: Array | None = None
    variation: Array | None = None
    is_exact: ClassVar[bool] = False

    @property
    def width(self) -> int:
        """The length of a row."""
        return self.product.shape[-2]

    @property
    def mean_energy(self) -> Array:
        """The energy for each input."""
        return self.trace / self.width

    @quick_jit
    def factor(self) -> Array:
        """Returns F (width, rank) such that F Fᵀ is the Nyström approximation of XᵀX / ‖X‖².

        With Y = XᵀX Ω, that is Y (Ωᵀ Y)⁺ Yᵀ / ‖X‖². It never exceeds XᵀX / ‖X‖² in any direction,
        so every energy from it is a lower bound. It is exact if X has a lower rank than Ω.
        """
        if self.trace.ndim:
            return jax.vmap(Sketch.factor)(self)
        product = divide_or_zero(self.product, self.trace)
        values, vectors = eigh(matmul(_test_matrix(*product.shape).T, product))
        signal = jnp.where(values > GRAM_NOISE_FLOOR * values[0], values, 0)
        return matmul(product, vectors * divide_or_zero(1.0, jnp.sqrt(signal)))

    def add(self, rows: Array) -> Self:
        """Adds rows (n, width)."""
        product = matmul(rows.T, matmul(rows, _test_matrix(*self.product.shape)))
        return self.replace(
            product=self.product + product,
            trace=self.trace + jnp.sum(jnp.square(rows)),
            count=self.count + len(rows),
        )

    def unseen_share(self) -> Array:
        """Returns the share of the energy that the sketch misses, with its round-off."""
        shown = jnp.sum(jnp.square(self.factor()), axis=(-2, -1))
        return jnp.maximum(1 - shown, 0) * (self.trace > 0)

    def share_outside(self, subspace: Subspace | Complement) -> Array:
        """Returns the share of the energy that is known to lie outside a subspace."""
        return jnp.sum(jnp.square(project_off(subspace, self.factor())))

    def total_energy(self) -> np.ndarray:
        """Returns `trace` in float64."""
        return np.asarray(self.trace, float)

    def energy_of(self, matrix: np.ndarray) -> float:
        """Returns the part of ‖XM‖² that the sketch shows."""
        along = np.asarray(self.factor(), np.float64).mT @ matrix
        return np.sum(np.asarray(self.trace) * np.sum(along**2, axis=(-2, -1)))

    def spectrum_outside(self, subspace: Subspace) -> tuple[Array, Array, Array]:
        """Splits the energy that the sketch shows. A vector whose share is zero is zero too."""
        factor = self.factor()
        old = jnp.sum(jnp.square(matmul(subspace.basis.T, factor)), axis=1)
        outside = project_off(subspace, factor)
        new, right = eigh(matmul(outside.T, outside))
        new = jnp.where(new > GRAM_NOISE_FLOOR * jnp.sum(jnp.square(factor)), new, 0)
        directions = matmul(outside, right * divide_or_zero(1.0, jnp.sqrt(new)))
        return jnp.where(old > GRAM_NOISE_FLOOR, old, 0), new, directions

    def eigenpairs(self) -> tuple[Array, Array]:
        """Returns the eigenvalues (rank,) that the sketch shows, and their vectors."""
        _, shares, directions = self.spectrum_outside(nothing := Subspace.empty(self.width))
        return shares, extend(nothing, directions, jnp.sum(shares > 0)).basis

    def eigenpairs_with(self, share: Array, roots: Sequence[Array]) -> tuple[Array, Array]:
        """Decomposes share · F Fᵀ + Σ R Rᵀ, without forming it."""
        vectors, values = left_svd(jnp.hstack([jnp.sqrt(share) * self.factor(), *roots]))
        return jnp.square(values), vectors


def _test_matrix(width: int, rank: int) -> Array:
    """Returns Ω, with entries that are uniform in ±1/√width.

    It is part of the saved format. `jax.random` would make it depend on JAX's settings.
    """
    rows = scramble(jnp.arange(1, width + 1, dtype=jnp.uint32))
    bits = scramble(rows[:, None] + jnp.arange(rank, dtype=jnp.uint32))
    return ((bits >> 8).astype(jnp.float32) / 2**23 - 1) * width**-0.5


AnyMoment: TypeAlias = Moment | Sketch


def zero_moment(width: int, columns: int, *, stack: tuple[int, ...] = ()) -> AnyMoment:
    """Returns the moment of zero rows, as a sketch if it may keep fewer `columns` than `width`."""
    if columns >= width:
        return Moment.zero(width, stack=stack)
    scalar = jnp.zeros(stack, jnp.float32)
    return Sketch(jnp.zeros((*stack, width, columns), jnp.float32), scalar, scalar)
