"""Warns when a rule protects less of a layer's inputs than its options seem to promise."""

from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from jaxcl._protection.collect.statistics import Moments, Reservoir, Samples
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Leaf
from jaxcl._utils.checks import some_of
from jaxcl._utils.eager import eager_check
from jaxcl._utils.sharding import gathered
from jaxcl.errors import ProtectionWarning
from jaxcl.subspaces.basis import Complement, Subspace
from jaxcl.subspaces.energy import energy_kept
from jaxcl.subspaces.linalg import GRAM_NOISE_FLOOR
from jaxcl.subspaces.moments import UNSEEN_BY_ROUND_OFF, AnyMoment
from jaxcl.subspaces.row_norms import UNDERFLOW, typical_squared_norm, unit_rows

# Rows are uneven if their mean energy is this many times their median.
_UNEVEN = 4.0
# The share of a typical row's energy that may then be left out without a warning.
_MUCH_LEFT_OUT = 0.25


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


@eager_check
def warn_of_small_sketches(moments: Moments, energies: Mapping[str, float]) -> None:
    """Warns of the layers whose sketch misses more of the energy than the rule may leave out."""
    shown = {
        path: 1 - float(np.max(gathered(moment).unseen_share()))
        for path, moment in moments.distinct.items()
        if not moment.is_exact
    }
    short = {
        path: shown[source]
        for path, source in moments.sources.items()
        if shown.get(source, 1) < min(energies[path] - 1e-6, 1 - UNSEEN_BY_ROUND_OFF)
    }
    if short:
        worst = min(short, key=short.__getitem__)
        ProtectionWarning.emit(
            f"The sketches of {len(short)} layer(s) are too small to reach the energy: that of "
            f"{worst!r} shows {short[worst]:.1%}, for energy={float(energies[worst]):g}. All that "
            "they show is protected. To protect more, collect with a larger sketch_rank."
        )


@eager_check
def warn_of_uncovered_rows(subspaces: Subspaces, statistics: Moments | Samples) -> None:
    """Warns of the layers in which large rows or underflow may leave typical rows unprotected."""
    leaves, sources = subspaces.layout.layers, statistics.sources
    is_exposed = _are_samples_exposed if isinstance(statistics, Samples) else _is_moment_exposed
    exposed = [
        path
        for path in leaves
        if path in sources
        and is_exposed(leaves[path], subspaces.layers[path], statistics.distinct[sources[path]])
    ]
    if exposed:
        ProtectionWarning.emit(
            f"Typical inputs of {some_of(exposed)} may be largely unprotected: a few rows hold "
            "most of the energy, or the others are too small to square in float32. Collect "
            "with normalize=True, which gives every row the same weight."
        )


def _is_moment_exposed(leaf: Leaf, space: Subspace | Complement, moment: AnyMoment) -> bool:
    """Compares the energy left out with what all rows would hold if each were the median one."""
    if moment.norms is None:
        return False
    histogram, total = np.asarray(moment.norms, float), moment.total_energy()
    count, median = histogram.sum(axis=-1), typical_squared_norm(histogram)
    has_room = (count > 0) & (np.asarray(space.rank) < space.width)
    if np.any(has_room & (median < UNDERFLOW)):
        return True
    if not np.any(is_uneven := has_room & (total > _UNEVEN * count * median)):
        return False
    left_out = np.maximum(most_left_out(leaf, space, moment), GRAM_NOISE_FLOOR) * total
    return bool(np.any(is_uneven & (left_out > _MUCH_LEFT_OUT * count * median)))


def _are_samples_exposed(leaf: Leaf, space: Subspace, reservoir: Reservoir) -> bool:
    rows = np.asarray(reservoir.rows)
    norms = np.einsum("...i,...i", rows, rows, dtype=float)
    if not (norms := norms[norms > 0]).size:
        return False
    if np.median(norms) > max(norms.mean() / _UNEVEN, UNDERFLOW):
        return False
    weighted, equal = (energy_kept(gathered(space), x) for x in (rows, unit_rows(reservoir.rows)))
    return bool(equal < weighted - _MUCH_LEFT_OUT)
