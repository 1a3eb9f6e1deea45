"""Checks, as an optimizer starts, for adapters that cannot learn or would change old outputs."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Leaf
from jaxcl._tracing.roles import Role
from jaxcl._utils.checks import some_of
from jaxcl._utils.eager import is_traced, is_tracing
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.selectors import Selector, selected
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError, NoRoomWarning


def check_adapters(
    subspaces: Subspaces, params: PyTree, *, free: Selector, frozen: Selector
) -> None:
    """Finds the trained adapters that have not been through `extend_protection`."""
    values, leaves = leaves_by_path(params), subspaces.layout.by_path
    trained, freed = (
        values.keys() - selected("frozen", frozen, params),
        selected("free", free, params),
    )
    fresh = [path for path in leaves if leaves[path].role == Role.ZERO_FACTOR and path in trained]
    if not (is_tracing() or is_traced(subspaces, params)):
        arrays = {
            p: v for p, v in values.items() if p in trained and isinstance(v, Array | np.ndarray)
        }
        fresh = fresh or _look_fresh(subspaces, arrays)
        if paths := [
            p for p in arrays if p in leaves and _is_unprojected(subspaces, leaves[p], arrays[p])
        ]:
            raise InputError(
                f"The adapters {some_of(paths)} respond to old inputs, so training them would "
                "change the old outputs. Start from the parameters that jaxcl.extend_protection "
                "returns, or from a checkpoint of those."
            )
    problem = f"{some_of(fresh)} look like the zero output factors of fresh adapters."
    advice = "Call jaxcl.extend_protection, and train from the parameters that it returns."
    if freed.intersection(fresh):
        raise InputError(f"{problem} Freeing them would end the protection. {advice}")
    if fresh:
        NoRoomWarning.emit(f"{problem} As they are protected now, they can hardly learn. {advice}")


def _look_fresh(subspaces: Subspaces, arrays: Mapping[str, Array | np.ndarray]) -> list[str]:
    """Finds by their shapes the zero factors that no collector could mark.

    They were added after collecting, or collected under `jit`.
    """
    leaves, layers = subspaces.layout.by_path, subspaces.layers
    matrices = {path: array for path, array in arrays.items() if array.ndim > 1}

    def has_input_factor(path: str) -> bool:
        *_, rows, columns = matrices[path].shape
        # The rank is B's shorter side, and A has it on the opposite side.
        rank, side = (rows, -1) if rows < columns else (columns, -2)
        alike = (x for p, x in matrices.items() if p != path and (p in leaves) == (path in leaves))
        return any(x.shape[side] == rank < x.size // rank and jnp.any(x) for x in alike)

    def is_stuck_or_new(path: str) -> bool:
        is_crowded = path in layers and 2 * np.min(layers[path].rank) > layers[path].width
        return path not in leaves or leaves[path].role == Role.MERGED_FACTOR or bool(is_crowded)

    return [
        path
        for path, array in matrices.items()
        if subspaces.task_count
        and is_stuck_or_new(path)
        and not jnp.any(array)
        and has_input_factor(path)
    ]


def _is_unprojected(subspaces: Subspaces, leaf: Leaf, value: Array | np.ndarray) -> bool:
    """Returns whether an adapter's A responds to old inputs, unlike `extend_protection`'s."""
    if leaf.role != Role.INPUT_FACTOR:
        return False
    projected = subspaces.project(leaf, jnp.asarray(value))
    whole, kept = (np.asarray(gathered(x), float) for x in (value, projected))
    return bool(np.linalg.norm(whole - kept) > 0.02 * np.linalg.norm(whole))
