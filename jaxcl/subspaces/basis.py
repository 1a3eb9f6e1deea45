"""Subspaces stored as zero-padded orthonormal bases, with projections and set operations."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.eager import array_module, is_traced
from jaxcl._utils.sharding import gathered, with_auto_axes
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero, eigh, left_svd, matmul, qr

WIDE_CAPACITY = 1024

# The sine of the angle below which two directions are equal up to round-off.
SAME_DIRECTION = 1e-4


class Subspace(struct.PyTreeNode):
    """A subspace of a layer's inputs. A layer with groups stacks one for each on a leading axis.

    Attributes:
        basis: (width, capacity), float32. The first `rank` columns are orthonormal and the rest
            are zero, so the rank can grow without a change of shape.
        rank: (), int32. A subspace that is `closed` has the rank `width`, whatever its columns.
    """

    basis: Array
    rank: Array

    @classmethod
    def empty(cls, width: int, *, stack: tuple[int, ...] = ()) -> Self:
        """Returns the zero subspace of a layer with `width` inputs, or a stack of them."""
        zeros = np.zeros((*stack, width, 0), np.float32), np.zeros(stack, np.int32)
        return cls(*jax.device_put(zeros))

    @property
    def width(self) -> int:
        """The dimension of the surrounding space."""
        return self.basis.shape[-2]

    @property
    def capacity(self) -> int:
        """The number of columns of the padded basis, which is the largest rank that it can hold."""
        return self.basis.shape[-1]

    @property
    def is_closed(self) -> Array:
        """Whether it counts as the whole space, although its columns do not span that."""
        xp = array_module(self)
        has_gap = xp.asarray(self.basis).any(axis=-2).sum(axis=-1) < self.width
        return has_gap & (xp.asarray(self.rank) == self.width)


class Complement(struct.PyTreeNode):
    """A subspace stored as its orthogonal complement `free`, whose basis has fewer columns."""

    free: Subspace

    @property
    def width(self) -> int:
        """The dimension of the surrounding space."""
        return self.free.width

    @property
    def rank(self) -> Array:
        """The dimension of the subspace."""
        return self.width - self.free.rank

    @property
    def capacity(self) -> int:
        """The number of columns of `basis`."""
        return self.width

    @property
    def basis(self) -> Array:
        """The subspace's own basis, as in `Subspace`. It is computed at every use."""
        complete_all = jax.vmap(complete) if jnp.ndim(self.rank) else complete
        is_real = jnp.arange(self.width) < jnp.expand_dims(self.rank, (-2, -1))
        return complete_all(gathered(self.free))[..., ::-1] * is_real


def as_subspace(subspace: Subspace | Complement) -> Subspace:
    """Returns a subspace that is stored by its own basis."""
    return subspace if isinstance(subspace, Subspace) else Subspace(subspace.basis, subspace.rank)


def closed(subspace: Subspace | Complement, where: Array) -> Subspace | Complement:
    """Makes a subspace count as the whole space `where` (*stack) is true, and keeps its shapes."""
    if isinstance(subspace, Subspace):
        return subspace.replace(rank=jnp.where(where, subspace.width, subspace.rank))
    basis, rank = subspace.free.basis, subspace.free.rank
    return Complement(Subspace(basis * ~jnp.expand_dims(where, (-2, -1)), rank * ~where))


def bucket(rank: int, limit: int) -> int:
    """Rounds a rank up to 0, 32, 64, 128, 192, 256, 384, 512, 768, ..., and at most to `limit`.

    Compiled code is reused for as long as a rank stays in its bucket.
    """
    if rank == 0:
        return 0
    size = max(32, 1 << (rank - 1).bit_length())
    if size >= 256 and 4 * rank <= 3 * size:
        size = 3 * size // 4
    return min(size, limit)


def resize(subspace: Subspace, *, capacity: int) -> Subspace:
    """Pads the basis with zero columns, or drops its last columns. A full rank stays full."""
    if capacity == subspace.capacity:
        return subspace
    xp = array_module(subspace)
    padding = [(0, 0)] * (subspace.basis.ndim - 1) + [(0, max(0, capacity - subspace.capacity))]
    basis = xp.pad(xp.asarray(subspace.basis)[..., :capacity], padding)
    rank = xp.asarray(subspace.rank)
    rank = xp.where(rank == subspace.width, rank, xp.minimum(rank, capacity))
    return jax.device_put(Subspace(basis, rank))


def widen(subspace: Subspace) -> Subspace:
    """Pads a basis to a large fixed capacity, so that work done once per task compiles once."""
    return resize(subspace, capacity=min(subspace.width, max(subspace.capacity, WIDE_CAPACITY)))


def shrink_to_bucket(subspace: Subspace) -> Subspace:
    """Drops the padding beyond the rank's bucket. Under `jit` the shape is left unchanged."""
    # A failed decomposition leaves NaN and a rank of zero, and must not be dropped as padding.
    if is_traced(subspace) or np.isnan(np.asarray(subspace.basis)[..., :1]).any():
        return subspace
    rank = int(np.asarray(subspace.rank).max())
    return resize(subspace, capacity=bucket(rank, subspace.capacity))


def project_onto(subspace: Subspace, vectors: Array) -> Array:
    """Projects column vectors V (..., width, n) onto a subspace with basis U: U Uᵀ V."""
    return matmul(subspace.basis, matmul(subspace.basis.mT, vectors))


def project_off(subspace: Subspace | Complement, vectors: Array) -> Array:
    """Removes from V (..., width, n) its part in a subspace: V − U Uᵀ V, exactly 0 at full rank."""
    if isinstance(subspace, Complement):
        return project_onto(subspace.free, vectors)
    has_room = jnp.expand_dims(subspace.rank < subspace.width, (-2, -1))
    return jnp.where(has_room, vectors - project_onto(subspace, vectors), 0)


@quick_jit
def refined(basis: Array) -> Array:
    """Makes a padded basis U (..., width, n) orthonormal to 1e-7, if it is so to 1e-4.

    A decomposition leaves UᵀU − I near 1e-6. That share of a gradient passes a projection, and adds
    up if the gradient persists. This is one Newton-Schulz step, U − U (UᵀU − I) / 2.
    """

    def refine(basis: Array) -> Array:
        coarse = jnp.round(basis * 2**11) / 2**11  # Its products and their sums are exact.
        gram, rest = matmul(coarse.mT, coarse), basis - coarse
        identity = jnp.eye(basis.shape[-1], dtype=basis.dtype) * basis.any(axis=-2, keepdims=True)
        error = (gram - identity) + (matmul(coarse.mT, rest) + matmul(rest.mT, basis))
        is_near = jnp.max(jnp.abs(error), initial=0) < SAME_DIRECTION
        return jnp.where(is_near, basis - matmul(basis, error) / 2, basis)

    return with_auto_axes(refine, basis, like=basis)


def extend(subspace: Subspace, directions: Array, count: Array, *, passes: int = 2) -> Subspace:
    """Appends orthonormalised directions to a basis, and leaves its existing columns unchanged.

    Args:
        subspace: The subspace to extend.
        directions: (width, n) with n ≤ width, most important first.
        count: How many of them to append. They must be independent of `subspace`.
        passes: The passes of Gram-Schmidt. One loses orthogonality on weak directions, and a second
            restores it.

    Returns:
        A subspace of capacity min(width, capacity + n). If the directions are not finite, as after
        a failed decomposition, its whole basis is NaN.
    """
    offered = directions.shape[1]
    if offered == 0:
        return subspace
    count = jnp.minimum(count, subspace.width - subspace.rank).astype(jnp.int32)
    wanted = jnp.arange(offered) < count
    directions = jax.lax.fori_loop(
        0,
        passes,
        lambda _, new: qr(project_off(subspace, new * wanted))[0],
        directions.astype("float32"),
    )
    capacity = min(subspace.width, subspace.capacity + offered)
    positions = jnp.arange(capacity) - subspace.rank
    appended = take_columns(directions, jnp.where(positions < count, positions, -1))
    appended = jnp.where(jnp.isfinite(directions).all(), appended, jnp.nan)
    return Subspace(resize(subspace, capacity=capacity).basis + appended, subspace.rank + count)


def take_columns(matrix: Array, indices: Array) -> Array:
    """Gathers columns (width, *indices.shape). An index out of range gives a zero column."""
    return matrix.at[:, indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def complete(subspace: Subspace) -> Array:
    """Extends a basis to an orthogonal matrix (width, width). Its columns may change sign."""
    square = resize(subspace, capacity=subspace.width).basis
    return qr(square)[0]


@jax.jit
def union(subspace: Subspace, bases: Array, *, cut: float) -> Subspace:
    """Extends a subspace by the union of several spaces, which may overlap.

    LMSP's Eq. 7 subtracts one projection per local space, which multiplies a direction shared by
    n spaces by 1 − n. Projecting once, off this union, does not.

    Args:
        subspace: The subspace to extend.
        bases: (spaces, width, rank). Each has orthonormal or zero columns.
        cut: The bases are concatenated and projected off `subspace`. Directions whose singular
            value then exceeds `cut` are kept. A direction in exactly one space has the value 1.
            A value below 0.08% of the largest is round-off, and is never kept.

    Returns:
        The extended subspace, with the most widely shared new directions first.
    """
    stack = project_off(subspace, jnp.moveaxis(bases, 0, 1).reshape(subspace.width, -1))
    if stack.shape[1] >= subspace.width:
        squares, directions = eigh(matmul(stack, stack.T))
    else:
        squares, right = eigh(matmul(stack.T, stack))
        directions = matmul(stack, right)
    count = jnp.sum(squares > jnp.maximum(cut**2, GRAM_NOISE_FLOOR * jnp.max(squares, initial=0)))
    # Above round-off, the projection and the eigenvectors are as good as a first pass.
    return extend(subspace, directions, count, passes=1)


@jax.jit
def span(subspace: Subspace, other: Subspace) -> Subspace:
    """Returns the smallest subspace that contains both, keeping even nearly parallel directions."""
    if other.capacity == 0:
        return subspace
    directions, sines = left_svd(project_off(subspace, other.basis))
    both = extend(subspace, directions, jnp.sum(sines > SAME_DIRECTION))
    return both.replace(rank=jnp.maximum(both.rank, other.rank))  # The other may be closed.


@quick_jit
def contain(subspace: Subspace, bases: Array) -> Array:
    """Moves each of `bases` (spaces, width, rank) to the nearest orthonormal basis in `subspace`.

    Symmetric orthonormalisation keeps each column close to what it was, which matters to a
    diagonal scaling. Zero columns stay zero, and a direction almost wholly outside is dropped.
    """

    def contain_one(basis: Array) -> Array:
        inside = project_onto(subspace, basis)
        squares, vectors = eigh(matmul(inside.T, inside))
        inverse_roots = divide_or_zero(1.0, jnp.sqrt(jnp.where(squares > 1e-2, squares, 0)))
        orthonormal = matmul(inside, matmul(vectors * inverse_roots, vectors.T))
        return orthonormal * jnp.any(basis != 0, axis=0)

    return jax.vmap(contain_one)(bases)


def _leading_part(subspace: Subspace, symmetric: Array, rank: Array) -> Subspace:
    """Returns the top `rank` eigenvectors of a matrix in basis coordinates, with 0 ≤ λ ≤ 1."""
    columns = jnp.arange(subspace.capacity)
    # Padding gets eigenvalue −1, so that it cannot mix with real directions of eigenvalue 0.
    _, vectors = eigh(symmetric - jnp.diag(columns >= subspace.rank))
    return Subspace(matmul(subspace.basis, vectors) * (columns < rank), rank)


@quick_jit
def difference(subspace: Subspace, part: Subspace) -> Subspace:
    """Returns the orthogonal complement of `part` within `subspace`, which must contain it."""
    overlap = matmul(subspace.basis.T, part.basis)
    inside = jnp.diag(jnp.arange(subspace.capacity) < subspace.rank)
    return _leading_part(subspace, inside - matmul(overlap, overlap.T), subspace.rank - part.rank)


@functools.partial(jax.jit, static_argnames="rank")
def strongest(subspace: Subspace, rows: Array, *, rank: int) -> Subspace:
    """Returns up to `rank` directions of `subspace` with the most energy of `rows` (n, width)."""
    coordinates = matmul(rows, subspace.basis)
    gram = matmul(coordinates.T, coordinates)
    shares = divide_or_zero(gram, jnp.trace(gram))
    leading = _leading_part(subspace, shares, jnp.minimum(subspace.rank, rank))
    return resize(leading, capacity=min(rank, subspace.capacity))
