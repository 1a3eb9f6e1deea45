"""Describes how each parameter is protected and what that costs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._protection.collect.statistics import InputStatistics, Moments, Samples
from jaxcl._protection.overrides import resolve_policies
from jaxcl._protection.projection.coverage import most_left_out, total_energy
from jaxcl._protection.projection.null_rule import NullSpaces, protected_part
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Leaf, Policy, tighter
from jaxcl._tracing.traceable import parameter_arrays
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.selectors import Selector, selected
from jaxcl._utils.sharding import gathered
from jaxcl.subspaces.energy import energy_kept


class Diagnosis(NamedTuple):
    """How `project_gradients` treats one parameter, and how much room it has left.

    Attributes:
        shape: Its shape.
        policy: What happens to its updates.
        reason: Why it has that policy.
        rank: The protected directions, summed over groups. For an embedding that is not tied, the
            rows that are frozen. None unless it is projected.
        full_rank: The `rank` at which no room is left.
        room: The share of its degrees of freedom that may still change.
        nbytes: The size of its protection, without padding.
        energy_kept: The share of the given inputs' squared norm that is protected, if known. From a
            sketch it is a lower bound.
        update_removed: The norm of what is removed from the given update, over the update's norm.
    """

    shape: tuple[int, ...]
    policy: Policy
    reason: str
    rank: int | None
    full_rank: int | None
    room: float
    nbytes: int
    energy_kept: float | None
    update_removed: float | None


def diagnose(
    subspaces: Subspaces | NullSpaces,
    params: PyTree = None,
    *,
    free: Selector = None,
    frozen: Selector = None,
    collected: Moments | Samples | None = None,
    updates: PyTree = None,
) -> dict[str, Diagnosis]:
    """Describes the protection of every parameter, in the order in which the model uses them.

    Args:
        subspaces: From `principal_subspaces`, `local_subspaces` or `null_spaces`.
        params: The optimizer's parameters. Needed only for masks, or leaves that were not traced.
        free: The unprotected parameters, as given to `project_gradients`.
        frozen: The parameters that are declared frozen there.
        collected: A task's moments or samples, to measure `energy_kept`.
        updates: Gradients or updates before projection, to measure `update_removed`.

    Returns:
        {path: diagnosis}, of plain Python values.
    """
    subspaces = protected_part("subspaces", subspaces)
    if not (collected is None or isinstance(collected, InputStatistics)):
        raise TypeError(f"collected must be Moments or Samples, not {type(collected).__name__}.")
    traced = subspaces.layout.by_path
    shapes = {path: jax.ShapeDtypeStruct(leaf.shape, "float32") for path, leaf in traced.items()}
    tree = next(parameter_arrays(tree) for tree in (params, updates, shapes) if tree is not None)
    policies = resolve_policies(subspaces.layout, tree, free=free, frozen=frozen)
    declared = selected("frozen", frozen, tree)
    values, steps = leaves_by_path(tree), leaves_by_path(updates)
    if updates is not None:
        resolve_policies(subspaces.layout, updates, free=free, frozen=frozen)

    def describe(path: str) -> Diagnosis:
        leaf = traced.get(path)
        if leaf is None or leaf.policy != policies[path] or (leaf.old_shape and path in declared):
            reason = f"is named in {policies[path].name.lower()}="
            leaf = Leaf(path, jnp.shape(values[path]), policies[path], reason)
        if leaf.policy == Policy.FROZEN and not subspaces.task_count and path not in declared:
            leaf = Leaf(path, leaf.shape, Policy.FREE, "is used by no finished task")
        # A tied embedding has both; it is described by its subspace.
        used = []
        if leaf.input_axes is not None:
            used.append((int(np.sum(subspaces.layers[path].rank)), leaf.groups * leaf.width))
        if leaf.table_rows:
            used.append(
                (
                    int(np.sum(subspaces.lookups[path])),
                    (leaf.old_shape or leaf.shape)[leaf.lookup_axis or 0],
                )
            )
        room = np.prod([1 - rank / most for rank, most in used]) * (leaf.policy != Policy.FROZEN)
        if leaf.old_shape and path not in declared:
            room = 1 - (1 - room) * math.prod(leaf.old_shape) / math.prod(leaf.shape)
        rank, full_rank = used[0] if used else (None, None)
        return Diagnosis(
            shape=leaf.shape,
            policy=leaf.policy,
            reason=leaf.reason,
            rank=rank,
            full_rank=full_rank,
            room=float(room),
            nbytes=0 if path in declared else subspaces.leaf_nbytes(path),
            energy_kept=None if collected is None else _energy_kept(subspaces, leaf, collected),
            update_removed=_removed(subspaces, leaf, steps[path]) if path in steps else None,
        )

    return {path: describe(path) for path in {**traced, **policies} if path in policies}


def _energy_kept(subspaces: Subspaces, leaf: Leaf, collected: Moments | Samples) -> float | None:
    use = collected.layout.by_path.get(leaf.path)
    if (
        use is None
        or not leaf.policy == use.policy == tighter(leaf, use).policy == Policy.PROJECTED
    ):
        return None
    shares = []
    if leaf.input_axes is not None and use.input_axes is not None:
        space = gathered(subspaces.layers[leaf.path])
        if isinstance(collected, Samples):
            shares.append(float(energy_kept(space, collected.layers[leaf.path])))
        else:
            total = total_energy(moment := collected.layers[leaf.path])
            shares.append(
                1 - _share(np.sum(total * most_left_out(leaf, space, moment)), total.sum())
            )
    if leaf.table_rows and use.table_rows:
        counts = np.asarray(collected.lookups[leaf.path], float)
        shares.append(
            1 - _share(counts[~np.asarray(subspaces.lookups[leaf.path])].sum(), counts.sum())
        )
    return min(shares, default=None)


def _removed(subspaces: Subspaces, leaf: Leaf, update: jax.Array) -> float:
    kept = subspaces.project(leaf, update)
    whole, rest = np.asarray(update, float), np.asarray(kept, float)
    return _share(np.linalg.norm(whole - rest), np.linalg.norm(whole))


def _share(part: float | np.floating, whole: float | np.floating) -> float:
    return float(np.clip(part / whole, 0, 1)) if whole != 0 else 0.0
