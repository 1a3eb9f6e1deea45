"""Identifies subspaces or a curvature by a number. Users' saved optimizer states hold these."""

import math
import zlib
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl._protection.limit.curvature import Curvature, checksum
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._utils.eager import array_module
from jaxcl._utils.hashing import scramble
from jaxcl._utils.sharding import with_auto_axes


def _weights(shape: tuple[int, ...], salt: int) -> np.ndarray:
    """Returns odd pseudo-random uint32 weights."""
    places = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(salt)
    return np.asarray(scramble(places) | 1).reshape(shape)


@jax.jit
def _sums(array: Array) -> Array:
    """Returns the sum of an array's bits under a weight for each place, and their plain sum."""

    def add(array: Array) -> Array:
        bits, zero = array.view(jnp.uint32), np.uint32(0)
        # Arithmetic may turn −0 into 0. The shift spreads the exponent of a number such as 1.0.
        mixed = jnp.where(array == 0, 0, bits ^ (bits >> 16)) * _weights((bits.shape[-2], 1), 1)
        # Every step runs this. As two reductions it takes four times as long on a CPU.
        weighted, plain = jax.lax.reduce(
            (mixed, bits), (zero, zero), optax.tree.add, [bits.ndim - 2]
        )
        weighted *= _weights(weighted.shape, 2**31)
        return jnp.stack([jnp.sum(columns, dtype=jnp.uint32) for columns in (weighted, plain)])

    return with_auto_axes(add, jnp.atleast_2d(array).astype(jnp.float32))


def _identifying(protection: Subspaces | Curvature, path: str) -> list[Array]:
    """Returns the arrays that stand for one parameter. A Fisher matrix's trace is enough."""
    layer, rows = protection.layers.get(path), protection.lookups.get(path)
    if isinstance(protection, Curvature):
        return jax.tree.leaves((layer and layer.trace, protection.diagonals.get(path), rows))
    return jax.tree.leaves((layer, rows))


def checksums(protection: Subspaces | Curvature) -> tuple[Array, Array]:
    """Returns a uint32 checksum for each leaf of the layout, and the fingerprint of older states.

    The latter is in projections' states from commit 3b753e7, and in limits' from commit c198a6c.
    It only adds up bits, and so cannot tell span(e₀) from span(e₁).
    """
    leaves = protection.layout.leaves
    groups = [_identifying(protection, leaf.path) for leaf in leaves]
    sums = [_sums(array) for group in (*groups, [protection.task_count]) for array in group]
    xp = array_module(sums)
    weighted, plain = xp.stack(sums).T
    older = (
        checksum(groups) if isinstance(protection, Curvature) else xp.sum(plain, dtype=np.uint32)
    )
    owners = np.repeat(np.arange(len(leaves) + 1), [*map(len, groups), 1])
    # The path's factor tells apart layers that have swapped their bases.
    factors = np.array([zlib.crc32(leaf.path.encode()) | 1 for leaf in leaves], np.uint32)
    grown = [zlib.crc32(str(leaf.old_shape).encode()) if leaf.old_shape else 0 for leaf in leaves]
    by_leaf = xp.sum(weighted * (owners == np.arange(len(leaves))[:, None]), 1, dtype=np.uint32)
    return (by_leaf + np.array(grown, np.uint32)) * factors, older


def fingerprints(
    protection: Subspaces | Curvature,
    sums: tuple[Array, Array] | None = None,
    *,
    frozen: Collection[str] = (),
) -> Array:
    """Returns the three fingerprints with which a state may identify its protection.

    Args:
        protection: The subspaces or the curvature.
        sums: Its `checksums`, if those are known.
        frozen: The parameters whose protection the state leaves out.

    Returns:
        The fingerprint without `frozen`, that with them, and that of older states.
    """
    by_leaf, older = sums or checksums(protection)
    xp = array_module(by_leaf, older)
    is_kept = np.array([leaf.path not in frozen for leaf in protection.layout.leaves])
    totals = [xp.sum(xp.asarray(by_leaf) * mask, dtype=np.uint32) for mask in (is_kept, True)]
    return xp.stack([*totals, xp.asarray(older)])


def sampled_checksum(subspaces: Subspaces) -> Array:
    """Returns a checksum of the ranks, the read rows and a few rows of each basis."""

    def add(arrays: list[Array]) -> Array:
        rows = [x[..., :: 1 + x.shape[-2] // 4, :] if x.ndim > 1 else x for x in arrays]
        return _sums(jnp.concatenate([x.astype(jnp.float32).ravel() for x in rows]))[0]

    arrays = jax.tree.leaves((subspaces.task_count, subspaces.layers, subspaces.lookups))
    return with_auto_axes(add, list(map(jnp.asarray, arrays)))
