"""Freezes the layers of which a rule protects less than its options seem to promise."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.collect.statistics import Moments
from jaxcl._protection.projection.spaces import Subspaces, close_layers
from jaxcl._tracing.layout import Leaf
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.eager import array_module
from jaxcl._utils.sharding import gathered
from jaxcl.subspaces.basis import Complement, Subspace
from jaxcl.subspaces.energy import robust_energy, typical_share
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR
from jaxcl.subspaces.moments import UNSEEN_BY_ROUND_OFF, AnyMoment, Moment
from jaxcl.subspaces.row_norms import UNDERFLOW, typical_squared_norm

# Rows are uneven if their mean energy is this many times their median.
_UNEVEN = 4.0
# The share of a typical row's energy that may then be left out.
_MUCH_LEFT_OUT = 0.25
# Those two for a published rule, which must stay as it is on the papers' networks. Some of their
# layers are 25 times uneven.
_PUBLISHED_LIMITS = 50.0, 0.5
# A column with this share of the largest one's energy is too near the float32 floor to be found.
_LOST_COLUMN = 2 * GRAM_NOISE_FLOOR


@jax.jit
def _shares(space: Subspace | Complement, moment: AnyMoment) -> tuple[Array, Array]:
    return moment.share_outside(space), moment.unseen_share()


def share_outside(leaf: Leaf, space: Subspace | Complement, moment: AnyMoment) -> Array:
    """Returns the share of each group's energy outside a subspace. From a sketch, a lower bound."""
    return leaf.over_groups(_shares)(*gathered((space, moment)))[0]


def most_left_out(leaf: Leaf, space: Subspace | Complement, moment: AnyMoment) -> np.ndarray:
    """Returns `share_outside`, with all that a sketch does not show counted in."""
    return np.add(*leaf.over_groups(_shares)(*gathered((space, moment))), dtype=float)


def misses_directions(moment: AnyMoment) -> bool:
    """Returns whether a sketch fails to show a noticeable part of the typical row."""
    total = bulk = moment.total_energy()
    if moment.norms is not None:
        histogram = np.asarray(moment.norms, float)
        bulk = np.minimum(total, _UNEVEN * histogram.sum(axis=-1) * typical_squared_norm(histogram))
    # Next to a huge row, what looks like round-off may be all the other rows.
    return bool(np.any(gathered(moment).unseen_share() * total > UNSEEN_BY_ROUND_OFF * bulk))


def close_uncovered(
    subspaces: Subspaces, moments: Moments, energies: Mapping[str, float], *, robust: bool
) -> Subspaces:
    """Freezes the layers whose typical inputs may be unprotected, or whose sketch is too small."""
    leaves, layers = subspaces.layout.layers, moments.layers
    exposed, short = {}, {}
    for path in filter(leaves.__contains__, layers):
        moment = gathered(layers[path])
        limits: tuple[float, Any] = _PUBLISHED_LIMITS
        if robust and moment.unit_sum is not None:
            limits = _UNEVEN, jnp.maximum(_MUCH_LEFT_OUT, 1 - energies[path])
        exposed[path] = _is_exposed(leaves[path], subspaces.layers[path], moment, *limits)
        if robust and not moment.is_exact:
            raised = functools.partial(robust_energy, energy=energies[path])
            allowed = jnp.maximum(1 - leaves[path].over_groups(raised)(moment), UNSEEN_BY_ROUND_OFF)
            short[path] = moment.unseen_share() > allowed + 1e-6
    subspaces = close_layers(
        subspaces,
        short,
        "their sketches are too small to reach the energy. Collect with a larger sketch_rank, or "
        "pass robust=False to protect only what the sketches show.",
    )
    return close_layers(
        subspaces,
        exposed,
        "the mean, a few rows or a few columns of their inputs hold nearly all the energy, so that "
        "float32 loses the rest. Standardise the columns, or collect with normalize=True, which "
        "gives every row the same weight.",
    )


def _is_exposed(
    leaf: Leaf, space: Subspace | Complement, moment: AnyMoment, uneven: float, limit: Array | float
) -> Array:
    """Compares the energy left out with what all rows would hold if each were the median one."""
    if moment.norms is None:
        return jnp.zeros(leaf.stack, bool)
    typical, is_tiny = _norm_checks(moment)
    xp = array_module(space, typical)
    typical = xp.asarray(typical)
    is_uneven = (uneven * typical < 1) & xp.asarray(moment.norms).any(axis=-1)
    if xp is jnp or is_uneven.any():
        left_out = xp.add(*leaf.over_groups(_shares)(gathered(space), moment))
        is_uneven &= xp.maximum(left_out, GRAM_NOISE_FLOOR) > limit * typical
    return is_uneven | xp.asarray(is_tiny)


@quick_jit
def _norm_checks(moment: AnyMoment) -> tuple[Array, Array]:
    """Returns the `typical_share`, and whether the typical row or column is lost in float32."""
    assert moment.norms is not None
    is_tiny = moment.norms.any(axis=-1) & (typical_squared_norm(moment.norms) < UNDERFLOW)
    if isinstance(moment, Moment):
        columns = jnp.diagonal(moment.gram, axis1=-2, axis2=-1)
        is_lost = (columns > 0) & (columns < _LOST_COLUMN * columns.max(axis=-1, keepdims=True))
        are_most = 2 * is_lost.sum(axis=-1) >= jnp.maximum((columns > 0).sum(axis=-1), 1)
        is_tiny |= are_most & (moment.count > 1)
    return typical_share(moment), is_tiny
