"""Measures how far each layer's outputs on the old data have moved, without that data."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxcl._protection.statistics import Moments
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.traceable import parameter_arrays
from jaxcl._utils.checks import check_type
from jaxcl._utils.pytrees import PyTree, leaves_by_path


class Drift(NamedTuple):
    """How much a change of the parameters moves each layer's outputs on an old task.

    Attributes:
        layers: {path: ‖XΔW‖ / ‖XW‖}, for each projected parameter, with X its old inputs.
        unmeasured: The other parameters that the old task uses and that have changed, such as
            biases and running statistics.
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
        new_params: Later parameters.

    Raises:
        ValueError: If the moments were made for another model.
    """
    check_type("moments", moments, Moments, "collect_moments")
    moments.check_finite()
    trees = {"old_params": old_params, "new_params": new_params}
    trees = {name: leaves_by_path(parameter_arrays(tree)) for name, tree in trees.items()}
    grams, layers, unmeasured = moments.layers, {}, []
    for leaf in moments.layout.leaves:
        if leaf.policy == Policy.FREE:
            continue
        old, new = (_read(leaf, name, tree) for name, tree in trees.items())
        if leaf.policy == Policy.FROZEN:
            if not np.array_equal(old, new):
                unmeasured.append(leaf.path)
            continue
        old, new = old.astype(np.float32), new.astype(np.float32)
        ratios = []
        if leaf.input_axes is not None:
            gram = np.asarray(grams[leaf.path].gram, np.float64)
            matrices = (
                np.asarray(leaf.to_matrix(jax.device_put(w)), np.float64) for w in (new - old, old)
            )
            ratios.append(_ratio(*(np.sum(matrix * (gram @ matrix)) for matrix in matrices)))
        if leaf.lookup_axis is not None:
            counts = np.asarray(moments.lookups[leaf.path], np.float64)
            tables = (np.moveaxis(w, leaf.lookup_axis, -1) for w in (new - old, old))
            ratios.append(_ratio(*(np.sum(counts * np.square(t, dtype=float)) for t in tables)))
        layers[leaf.path] = float(np.max(ratios))
    return Drift(layers, tuple(unmeasured))


def _read(leaf: Leaf, name: str, leaves: dict[str, PyTree]) -> np.ndarray:
    if leaf.path not in leaves or np.shape(leaves[leaf.path]) != leaf.shape:
        raise ValueError(
            f"{name} has no {leaf.path!r} of shape {leaf.shape}. Were the moments made for another "
            "model?"
        )
    value = leaves[leaf.path]
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def _ratio(change: float, size: float) -> float:
    """Returns √(change / size). Round-off may have made either squared norm negative."""
    if math.isnan(change + size):
        return math.nan
    if change <= 0:
        return 0.0
    return math.sqrt(change / size) if size > 0 else math.inf
