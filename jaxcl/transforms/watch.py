"""Watches the weights, whose protected part UᵀW must not move, whatever follows a projection."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._protection.collect.marks import SAME_WEIGHTS, as_matrix, mark_name, matrix_shape, noise
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Leaf
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.subspaces.basis import Complement, project_off, project_onto
from jaxcl.subspaces.linalg import matmul
from jaxcl.transforms.fingerprints import sampled_checksum
from jaxcl.transforms.guard import expect_arrivals, raise_on_arrival

# The next two are shares of a weight's size. A step's rounding moves a reading by less than this.
_ROUNDING = 2.0**-22
# A reading may be this far from its reference, which leaves room for the error of reading it.
_TOLERANCE = 2.0**-14
# Smaller weights count as this large, since steps are not small where the weights are zero.
_LEAST_WEIGHT = 1e-2
# The projection leaks a millionth of a gradient, which SGD multiplies by a rate that is unknown.
_GRADIENT_FACTOR, _MAX_ROUNDING = 16, 32
# The share of a protected gradient that may pass the projection by round-off alone. An accelerator
# rounds a layer's inputs, and so turns them out of their subspace.
_ROUND_OFF = {"cpu": 4e-6, "gpu": 2.0**-9, "tpu": 2.0**-6}
# About this many rows of a weight give its size, since a sum over all is slow on a CPU.
_SAMPLED_ROWS = 16
# Subspaces count as the same if they differ by less than this share of their directions.
_SAME_PROBES = 1e-3


def find_probes(subspaces: Subspaces) -> dict[str, Array]:
    """Returns a vector p in each layer's subspace or table's read rows, whatever the basis is."""
    return _find_probes(subspaces.replace(marks=None))


@quick_jit
def _find_probes(subspaces: Subspaces) -> dict[str, Array]:
    def find(subspaces: Subspaces) -> dict[str, Array]:
        probes = {path: read * noise(len(read)) for path, read in subspaces.lookups.items()}
        for path, space in subspaces.layers.items():
            vector = jnp.asarray(noise(*space.rank.shape, space.width, 1))
            if isinstance(space, Complement):
                inside = vector - project_off(space, vector)
            else:
                is_full = (space.rank == space.width)[..., None, None]
                inside = jnp.where(is_full, vector, project_onto(space, vector))
            probes[path] = inside[..., 0] * (space.rank > 0)[..., None]
        return probes

    return with_auto_axes(find, subspaces)


def _probe(leaf: Leaf, probes: Mapping[str, Array]) -> Array:
    """Returns p, (*stack, rows). All of a frozen parameter is protected."""
    return probes[leaf.path] if leaf.path in probes else jnp.asarray(noise(matrix_shape(leaf)[0]))


def _size(leaf: Leaf) -> int:
    """Returns how many readings a parameter has, one for each column of its matrices."""
    *stack, _, columns = matrix_shape(leaf)
    return math.prod(stack) * columns


class _Reading(NamedTuple):
    """pᵀW, the square of its typical size, pᵀG, and qᵀG for a q outside the subspace."""

    value: Array
    square: Array
    inside: Array
    outside: Array


class Findings(NamedTuple):
    """What one step shows.

    Attributes:
        has_moved: Whether protected directions have moved since the first step.
        differs: Whether this is the first step, and they are not as they were when collected.
        is_spent: For each layer, whether only round-off of its gradient lies outside its subspace.
    """

    has_moved: Array
    differs: Array
    is_spent: dict[str, Array]


class Watch(struct.PyTreeNode):
    """The readings pᵀW of all parameters, for a fixed vector p in each protected subspace.

    Each reading has a reference, which follows it no faster than rounding can move it. So an exact
    optimizer never leaves its reference behind, however long it runs, and any other soon does.

    Attributes:
        probes: The vectors p, from `find_probes`.
        references: (readings,), of all parameters by sorted path.
        is_set: (readings,), whether a step has set the reference.
        readout: (readings, 2), the V of each parameter's mark, or zero if it has none.
        expected: (parameters, 2), pᵀW V for the weights W at which the inputs were collected.
        checksum: (), the `sampled_checksum` of the subspaces that it watches.
        fault: (), the first `Fault` that a traced step has found, or zero.
    """

    probes: dict[str, Array]
    references: Array
    is_set: Array
    readout: Array
    expected: Array
    checksum: Array
    fault: Array

    def __post_init__(self) -> None:
        """Raises the fault that a compiled step has found, as its state arrives back in Python."""
        raise_on_arrival(self.fault)

    @classmethod
    def of(cls, subspaces: Subspaces) -> Self:
        """Returns a watch that takes its references in the next step."""
        expect_arrivals()
        return cls(*_start(subspaces, find_probes(subspaces)))

    def observe(
        self,
        leaves: Mapping[str, Leaf],
        weights: Mapping[str, Array],
        gradients: Mapping[str, Array],
        is_protected: Mapping[str, Array],
        *,
        is_rounded: bool,
    ) -> tuple[Self, Findings]:
        """Reads the weights before a step.

        Args:
            leaves: All parameters of the layout.
            weights: The values of those that are watched.
            gradients: What is about to be projected.
            is_protected: For each watched parameter, whether it must stay as it is.
            is_rounded: Whether the weights have 16 bits, and so match the collected ones roughly.
        """

        def observe(watch: Self, *arrays: Mapping[str, Array]) -> tuple[Self, Findings]:
            parts = {path: _read(leaves[path], watch.probes, *arrays) for path in sorted(leaves)}
            readings, squares, pushes, _ = map(jnp.concatenate, zip(*parts.values(), strict=True))
            sizes, is_watched = jnp.sqrt(squares), squares > 0
            references = jnp.where(watch.is_set & is_watched, watch.references, readings)
            speed = jnp.fmin(sizes + _GRADIENT_FACTOR * jnp.abs(pushes), _MAX_ROUNDING * sizes)
            references += jnp.clip(readings - references, -_ROUNDING * speed, _ROUNDING * speed)
            has_moved = jnp.any(jnp.abs(readings - references) > _TOLERANCE * sizes)

            is_counted = np.array([[path in weights] for path in sorted(leaves)])
            terms = readings[:, None] * watch.readout, squares[:, None] * watch.readout**2
            marked, variance = (term.sum(axis=0) for term in terms)
            error = jnp.abs(marked - jnp.sum(watch.expected * is_counted, axis=0))
            share = 10 * SAME_WEIGHTS if is_rounded else SAME_WEIGHTS
            differs = jnp.any((error > share * jnp.sqrt(variance)) & (variance > 0))
            round_off = _ROUND_OFF.get(jax.default_backend(), _ROUND_OFF["gpu"])
            is_spent = {
                path: jnp.sum(part.outside**2 - (round_off * part.inside) ** 2) < 0
                for path, part in parts.items()
                if path in weights and leaves[path].input_axes and not leaves[path].old_shape
            }
            found = Findings(has_moved, differs & ~watch.is_set.any(), is_spent)
            return watch.replace(references=references, is_set=is_watched), found

        return with_auto_axes(observe, self, weights, gradients, is_protected)

    def has_probes(self, probes: Mapping[str, Array]) -> Array | bool:
        """Returns whether it protects the same subspaces, as another device may have found them."""
        if not probes or any(jnp.shape(self.probes.get(p, 0)) != probes[p].shape for p in probes):
            return False
        own, other = (
            jnp.concatenate([x[p].ravel() for p in probes]) for x in (self.probes, probes)
        )
        return jnp.sum(jnp.square(own - other)) <= _SAME_PROBES * jnp.sum(jnp.square(other))

    def fits(self, leaves: Collection[Leaf]) -> bool:
        """Returns whether it has a reference for every reading of these parameters."""
        return self.references.shape == (sum(map(_size, leaves)),)


@quick_jit
def _start(subspaces: Subspaces, probes: dict[str, Array]) -> tuple[Any, ...]:
    readout, expected = [], []
    for _, leaf in sorted(subspaces.layout.by_path.items()):
        *stack, _, columns = matrix_shape(leaf)
        mark = (subspaces.marks or {}).get(mark_name(leaf))
        if mark is None or leaf.old_shape:
            readout.append(np.zeros((_size(leaf), 2), np.float32))
            expected.append(jnp.zeros(2, jnp.float32))
        else:
            readout.append(np.tile(noise(columns, 2), (math.prod(stack), 1)))
            expected.append(matmul(_probe(leaf, probes).ravel(), mark.reshape(-1, 2)))
    references = jnp.zeros(sum(map(len, readout)), jnp.float32)
    marks = jnp.concatenate(readout), jnp.stack(expected)
    return probes, references, references > 0, *marks, sampled_checksum(subspaces), jnp.int32(0)


def _read(
    leaf: Leaf,
    probes: Mapping[str, Array],
    weights: Mapping[str, Array],
    gradients: Mapping[str, Array],
    is_protected: Mapping[str, Array],
) -> _Reading:
    """Reads one parameter, with one pass over its weights and one over a layer's gradient."""
    zeros = jnp.zeros(_size(leaf), jnp.float32)
    if leaf.path not in weights:
        return _Reading(zeros, zeros, zeros, zeros)
    probe = _probe(leaf, probes)[..., None, :] * is_protected[leaf.path]
    weight = jnp.asarray(weights[leaf.path])
    weight = as_matrix(leaf, leaf.free_where_new(jnp.zeros_like(weight), weight))
    value = probe * weight if weight.shape[-2] == 1 else matmul(probe, weight)
    sample = weight[..., :: 1 + weight.shape[-2] // _SAMPLED_ROWS, :]
    typical = jnp.mean(sample**2, axis=-2, keepdims=True) + _LEAST_WEIGHT**2
    square = jnp.sum(probe**2, axis=-1, keepdims=True) * typical + value**2
    if leaf.input_axes is None:  # Only a layer's projection has round-off.
        return _Reading(value.ravel(), square.ravel(), zeros, zeros)
    both = jnp.concatenate([probe, noise(*probe.shape) - probe], axis=-2)
    inside, outside = jnp.unstack(matmul(both, as_matrix(leaf, gradients[leaf.path])), axis=-2)
    return _Reading(value.ravel(), square.ravel(), inside.ravel(), outside.ravel())
