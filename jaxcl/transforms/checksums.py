"""Checksums of subspaces, which show that an optimizer's state is stale or incomplete."""

import zlib
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.protected_spaces import Subspaces
from jaxcl._utils.eager import array_module
from jaxcl._utils.hashing import scramble


def _bits(array: Array) -> Array:
    return jnp.asarray(array).astype(jnp.float32).view(jnp.uint32)


def _sum(array: Array) -> Array:
    return jnp.sum(array, dtype=jnp.uint32)


def _weighted_sum(array: Array, salt: Array) -> Array:
    """Sums an array's bits under an odd pseudo-random weight for each position."""
    bits = _bits(array)
    # Arithmetic may turn −0 into 0. The shift spreads the exponent of a number such as 1.0.
    bits = (bits ^ (bits >> 16)) * (array != 0)
    for axis, size in enumerate(bits.shape):
        weights = scramble(jnp.arange(size, dtype=jnp.uint32) + scramble(salt + np.uint32(axis)))
        bits *= (weights | 1).reshape(-1, *[1] * (bits.ndim - axis - 1))
    return _sum(bits)


@jax.jit
def checksums(subspaces: Subspaces) -> tuple[Array, Array]:
    """Returns a uint32 checksum for each leaf of the layout, and the plain sum of all bits.

    States that jaxcl 0.1.0 made hold the latter, which cannot tell span(e₀) from span(e₁).
    """
    sums = []
    for leaf in subspaces.layout.leaves:
        salt = jnp.uint32(zlib.crc32(leaf.path.encode()))
        arrays = subspaces.layers.get(leaf.path), subspaces.lookups.get(leaf.path)
        total = jnp.uint32(zlib.crc32(str(leaf.old_shape).encode()) if leaf.old_shape else 0)
        sums.append(total + sum(_weighted_sum(array, salt) for array in jax.tree.leaves(arrays)))
    plain = [_sum(_bits(array)) for array in jax.tree.leaves(subspaces)]
    return jnp.stack(sums), _sum(jnp.stack(plain))


def fingerprints(
    subspaces: Subspaces, sums: tuple[Array, Array] | None = None, *, frozen: Collection[str] = ()
) -> Array:
    """Returns the three fingerprints with which a state may identify `subspaces`.

    Args:
        subspaces: The subspaces.
        sums: Their `checksums`, if those are known.
        frozen: The parameters whose protection the state leaves out.

    Returns:
        The fingerprint without `frozen`, that with them, and that of jaxcl 0.1.0.
    """
    by_leaf, plain = sums or checksums(subspaces)
    xp = array_module(by_leaf)
    is_held = np.array([leaf.path not in frozen for leaf in subspaces.layout.leaves])
    totals = [xp.sum(xp.asarray(by_leaf) * mask, dtype=np.uint32) for mask in (is_held, True)]
    return xp.stack([*totals, xp.asarray(plain)])
