"""The Kronecker-factored Fisher matrix of one layer, kept as the eigenvectors of its two factors.

The factorisation is K-FAC's, from Martens and Grosse, "Optimizing Neural Networks with
Kronecker-factored Approximate Curvature" (ICML 2015).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR, divide_or_zero, eigh, matmul
from jaxcl.subspaces.moments import AnyMoment

# Round-off leaves about this share of the trace outside eigenvectors that miss nothing.
_ROUND_OFF = 1e-5
# With fewer gradients than this for each output, B has eigenvalues that are near zero by chance.
_ENOUGH_ROWS = 1.5


class Factor(NamedTuple):
    """A positive semi-definite matrix (n, n) of trace 1, as U diag(values) Uᵀ + rest (I − U Uᵀ).

    Attributes:
        vectors: U (n, rank), its leading eigenvectors.
        values: Their eigenvalues (rank,).
        rest: The mean of the other eigenvalues, or 0 if there are none.
    """

    vectors: Array
    values: Array
    rest: Array

    @property
    def is_full(self) -> bool:
        """Whether all eigenvectors are kept."""
        return self.vectors.shape[-2] == self.vectors.shape[-1]

    def damped(self, share: float) -> "Factor":
        """Returns the matrix plus share · I / n. Its trace is then 1 + share."""
        floor = share / self.vectors.shape[-2]
        return Factor(self.vectors, self.values + floor, self.rest + floor)

    def through(self, matrix: Array) -> tuple["Factor", Array]:
        """Returns Mᵀ (the matrix) M for a narrow M (n, r), as a factor and its trace."""
        along = matmul(self.vectors.T, matrix)
        product = matmul(along.T, (self.values - self.rest)[:, None] * along)
        values, vectors = eigh(product + self.rest * matmul(matrix.T, matrix))
        trace = jnp.sum(values := jnp.maximum(values, 0))
        return Factor(vectors, divide_or_zero(values, trace), jnp.zeros_like(trace)), trace

    def root(self) -> Array:
        """Returns R (n, rank) such that the matrix is R Rᵀ + rest I."""
        return self.vectors * jnp.sqrt(self.values - self.rest)


class Kronecker(NamedTuple):
    """The Fisher matrix `trace` · A ⊗ B of a weight (width, outputs). Groups are stacked.

    Attributes:
        inputs: A, from the second moment of the layer's inputs.
        outputs: B, from that of the gradients at its outputs.
        trace: The trace of the whole.
    """

    inputs: Factor
    outputs: Factor
    trace: Array

    def damped(self, shares: tuple[float, float]) -> "Kronecker":
        """Returns the matrix with these shares of the identity added to A and to B."""
        return Kronecker(self.inputs.damped(shares[0]), self.outputs.damped(shares[1]), self.trace)

    def grown(self, is_old: np.ndarray) -> "Kronecker":
        """Adds an output wherever `is_old` is False, with the mean eigenvalue, or else `rest`."""
        old, size, share = self.outputs, len(is_old), float(np.mean(is_old))
        vectors = jnp.zeros((size, len(old.values)), jnp.float32).at[is_old].set(old.vectors)
        values = share * old.values
        if old.is_full:
            vectors = jnp.hstack([vectors, np.eye(size, dtype=np.float32)[:, ~is_old]])
            values = jnp.pad(values, (0, size - len(values)), constant_values=1 / size)
        return Kronecker(self.inputs, Factor(vectors, values, share * old.rest), self.trace / share)

    def eigenvalues(self) -> Array:
        """Returns Λ. Its last row and last column are those of each factor's `rest`."""
        a, b = (jnp.append(factor.values, factor.rest) for factor in (self.inputs, self.outputs))
        return self.trace * jnp.outer(a, b)


def _mix(
    moment: AnyMoment,
    old: Factor | None,
    share: Array,
    rank: int | None,
    *,
    shrinkage: Array | float = 0.0,
) -> Factor:
    """Decomposes `share` of a moment, scaled to trace 1, plus 1 − `share` of an older factor.

    The fraction `shrinkage` of the moment's trace is first spread evenly over all directions.
    """
    isotropic = share * shrinkage / moment.width + ((1 - share) * old.rest if old else 0)
    roots = [jnp.sqrt(1 - share) * old.root()] if old else []
    values, vectors = moment.eigenpairs_with(share * (1 - shrinkage), roots)
    values = jnp.where(values <= GRAM_NOISE_FLOOR * values[0], 0, values)[:rank] + isotropic
    others, left_out = len(vectors) - len(values), 1 - jnp.sum(values)
    rest = jnp.where((left_out > _ROUND_OFF) & (others > 0), left_out / max(others, 1), 0)
    # A sketch underestimates its eigenvalues, and the leading ones cannot be below the mean.
    return Factor(vectors[:, :rank], jnp.maximum(values, rest), rest)


def add_task(
    old: Kronecker | None,
    inputs: AnyMoment,
    outputs: AnyMoment,
    trace: Array,
    floor: Array,
    *,
    rank: int | None,
) -> Kronecker:
    """Approximates the sum of an older Fisher matrix and a new task's by one Kronecker product.

    Each factor is the mean of the tasks' factors, weighted by their traces. So the result has the
    trace of the sum, and both of its partial traces. The new task's matrix has this `trace` before
    `floor` is added to each eigenvalue of its mean δδᵀ.
    """
    added = floor * outputs.width * divide_or_zero(inputs.trace, inputs.count)
    trace += added
    total = trace + old.trace if old else trace
    share = jnp.where(total > 0, divide_or_zero(trace, total), 1)
    # What the inputs miss is really unused. What a few random gradients miss is only unknown.
    shrinkage = jnp.maximum(1 - outputs.count / (_ENOUGH_ROWS * outputs.width), 0)
    shrinkage += (1 - shrinkage) * divide_or_zero(added, trace)
    return Kronecker(
        _mix(inputs, old.inputs if old else None, share, rank),
        _mix(outputs, old.outputs if old else None, share, rank, shrinkage=shrinkage),
        total,
    )


def with_equal_outputs(inputs: AnyMoment, outputs: int, value: Array, *, rank: int) -> Kronecker:
    """Returns the Fisher matrix of a layer whose mean δδᵀ is `value` times the identity."""
    each = jnp.float32(1 / outputs)
    uniform = Factor(jnp.eye(outputs, 1, dtype=jnp.float32), each[None], each)
    trace = value * outputs * inputs.trace / inputs.count
    return Kronecker(_mix(inputs, None, jnp.float32(1), rank), uniform, trace)


class Coordinates(NamedTuple):
    """A change D (width, outputs) of a weight, split along the eigenvectors U of A and V of B.

    Attributes:
        core: Uᵀ D V.
        other_inputs: (I − U Uᵀ) D V, or None if U is square.
        other_outputs: Uᵀ D (I − V Vᵀ), or None if V is square.
        energies: The squared norm of D's part along each entry of `Kronecker.eigenvalues`.
    """

    core: Array
    other_inputs: Array | None
    other_outputs: Array | None
    energies: Array


def split_change(fisher: Kronecker, change: Array) -> Coordinates:
    """Splits a change of the weight along the Fisher matrix's eigenspaces."""
    u, v = fisher.inputs.vectors, fisher.outputs.vectors
    along_inputs = matmul(u.T, change)
    core = matmul(along_inputs, v)
    energies = jnp.pad(jnp.square(core), ((0, 1), (0, 1)))
    other_inputs = other_outputs = None
    if not fisher.inputs.is_full:
        other_inputs = matmul(change, v) - matmul(u, core)
        energies = energies.at[-1, :-1].set(jnp.sum(jnp.square(other_inputs), axis=0))
    if not fisher.outputs.is_full:
        other_outputs = along_inputs - matmul(core, v.T)
        energies = energies.at[:-1, -1].set(jnp.sum(jnp.square(other_outputs), axis=1))
    if other_inputs is not None and other_outputs is not None:
        remainder = jnp.sum(jnp.square(change)) - jnp.sum(energies)
        energies = energies.at[-1, -1].set(jnp.maximum(remainder, 0))
    return Coordinates(core, other_inputs, other_outputs, energies)


def scale_change(fisher: Kronecker, change: Array, parts: Coordinates, scales: Array) -> Array:
    """Multiplies each part of a change by its entry of `scales`, which is shaped like Λ."""
    u, v = fisher.inputs.vectors, fisher.outputs.vectors
    # The part outside both U and V is never formed: the whole is scaled, and the others corrected.
    has_remainder = parts.other_inputs is not None and parts.other_outputs is not None
    whole = scales[-1, -1] if has_remainder else 0
    scales = scales - whole
    along_inputs = matmul(scales[:-1, :-1] * parts.core, v.T)
    if parts.other_outputs is not None:
        along_inputs += scales[:-1, -1:] * parts.other_outputs
    if parts.other_inputs is None:
        return matmul(u, along_inputs)
    left = jnp.hstack([u, scales[-1, :-1] * parts.other_inputs])
    return matmul(left, jnp.vstack([along_inputs, v.T])) + whole * change
