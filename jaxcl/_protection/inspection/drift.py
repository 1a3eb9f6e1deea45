"""Measures how far each layer's outputs on the old data have moved, without that data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl._protection.collect.statistics import Moments
from jaxcl._protection.extension.matching import has_grown, match_parameters
from jaxcl._protection.projection.coverage import misses_directions
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.traceable import parameter_arrays
from jaxcl._utils.checks import check_type
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError


class Drift(NamedTuple):
    """How much a change of the parameters moves each layer's outputs on an old task.

    Attributes:
        layers: {path: ‖XΔW‖ / ‖XW‖}, for each projected parameter, with X its old inputs.
        unmeasured: The parameters whose effect on the old outputs is unknown: new ones, such as an
            adapter's, and changed ones that the moments do not describe, such as biases, running
            statistics, and layers that were left out or whose sketch misses some directions.
    """

    layers: dict[str, float]
    unmeasured: tuple[str, ...]


def drift(moments: Moments, old_params: PyTree, new_params: PyTree) -> Drift:
    """Measures the relative change of each layer's outputs on an old task, from its moments alone.

    It uses ‖XΔW‖² = tr(ΔWᵀ XᵀX ΔW). Each layer is measured on its own old inputs X, so a change
    does not show in later layers. Float32 moments blur a result by up to about 8e-4 ‖ΔW‖ / ‖W‖.

    Args:
        moments: The old task's moments, from `collect_moments`.
        old_params: The parameters with which they were collected.
        new_params: Later parameters. As in `extend_protection`, they may have moved, and the last
            layer, biases and embeddings may have grown.

    Raises:
        InputError: If the moments were made for another model.
    """
    check_type("moments", moments, Moments, "collect_moments")
    moments.check_finite()
    old, new = (leaves_by_path(parameter_arrays(tree)) for tree in (old_params, new_params))
    befores = {leaf.path: old[path] for path, leaf in _match("old_params", moments, old).items()}
    matched, layers, unmeasured = _match("new_params", moments, new), {}, []
    known = moments.layers
    for path, leaf in matched.items():
        if leaf.policy == Policy.FREE:
            continue
        # Entries that were appended since, as for new classes, are not part of the old outputs.
        before, after = (_leading_block(leaf, w) for w in (befores[leaf.path], new[path]))
        # Updates go just where a sketch that is too small shows nothing.
        is_hidden = leaf.path in known and misses_directions(known[leaf.path])
        if leaf.policy == Policy.PROJECTED and not is_hidden:
            layers[path] = _layer_drift(leaf, moments, before, after)
        elif not np.array_equal(before, after):
            unmeasured.append(path)
    return Drift(layers, (*unmeasured, *(path for path in new if path not in matched)))


def _match(name: str, moments: Moments, values: Mapping[str, Any]) -> dict[str, Leaf]:
    shapes = {path: np.shape(value) for path, value in values.items()}
    matched = match_parameters(moments.layout, shapes, name=name)
    for path, leaf in matched.items():
        fixed = {*(leaf.input_axes or ()), *dict(leaf.group_axes)}
        is_hidden = leaf.path in list(moments.layout.layers)[:-1] and leaf.lookup_axis is None
        fits = shapes[path] == leaf.shape or (
            not is_hidden
            and has_grown(leaf.shape, shapes[path])
            and all(shapes[path][axis] == leaf.shape[axis] for axis in fixed)
        )
        if leaf.policy != Policy.FREE and not fits:
            raise InputError(
                f"{name} has no {leaf.path!r} of shape {leaf.shape}. Were the moments made for "
                "another model?"
            )
    return matched


def _leading_block(leaf: Leaf, value: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(value) if is_key else gathered(value))
    return array[tuple(map(slice, leaf.shape))]


def _layer_drift(leaf: Leaf, moments: Moments, old: np.ndarray, new: np.ndarray) -> float:
    old, ratios = old.astype(np.float32), []
    weights = new.astype(np.float32) - old, old
    if leaf.input_axes is not None:
        moment = gathered(moments.layers[leaf.path])
        matrices = [np.asarray(leaf.to_matrix(jax.device_put(w)), np.float64) for w in weights]
        ratios.append(_ratio(*map(moment.energy_of, matrices)))
    if leaf.lookup_axis is not None:
        counts = np.asarray(moments.lookups[leaf.path], np.float64)
        tables = (np.moveaxis(w, leaf.lookup_axis, -1) for w in weights)
        ratios.append(_ratio(*(np.sum(counts * np.square(t, dtype=float)) for t in tables)))
    return float(np.max(ratios))


def _ratio(change: float, size: float) -> float:
    """Returns √(change / size). Round-off may have made either squared norm negative."""
    if math.isnan(change + size):
        return math.nan
    if change <= 0:
        return 0.0
    return math.sqrt(change / size) if size > 0 else math.inf
