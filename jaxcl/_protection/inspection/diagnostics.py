"""Describes how each parameter is protected and what that costs."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._protection.collect.statistics import InputStatistics, Moments, Samples
from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.overrides import resolve_policies
from jaxcl._protection.projection.coverage import most_left_out
from jaxcl._protection.projection.null_rule import NullSpaces, protected_part
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Leaf, Policy, tighter
from jaxcl._tracing.roles import Role
from jaxcl._tracing.traceable import parameter_arrays
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.selectors import Selector, selected
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError
from jaxcl.subspaces.energy import energy_kept


class Diagnosis(NamedTuple):
    """How a projection or a limit treats one parameter, and how much room it has left.

    Attributes:
        shape: Its shape.
        policy: What happens to its updates.
        reason: Why it has that policy.
        rank: The protected directions, summed over groups. For an embedding that is not tied, the
            rows that are frozen. None unless it is projected, and for a layer under a limit.
        full_rank: The `rank` at which no room is left.
        room: The share of its degrees of freedom that may still change.
        nbytes: The size of its protection, without padding.
        energy_kept: The share of the given inputs' squared norm that is protected, if known. From a
            sketch it is a lower bound.
        update_removed: The norm of what is removed from the given update, over the update's norm.
        role: The `reason` in a form that a program can test.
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
    role: Role


def diagnose(
    subspaces: Subspaces | NullSpaces | Curvature,
    params: PyTree = None,
    *,
    free: Selector = None,
    frozen: Selector = None,
    collected: Moments | Samples | None = None,
    updates: PyTree = None,
) -> dict[str, Diagnosis]:
    """Describes the protection of every parameter, in the order in which the model uses them.

    Args:
        subspaces: What a rule such as `principal_subspaces` returned, or a curvature.
        params: The optimizer's parameters. Needed only for masks, or leaves that were not traced.
        free: The unprotected parameters, as given to `project_gradients`.
        frozen: The parameters that are declared frozen there.
        collected: A task's moments or samples, to measure `energy_kept`.
        updates: Gradients or updates before projection, to measure `update_removed`.

    Returns:
        {path: diagnosis}, of plain Python values.
    """
    if not (collected is None or isinstance(collected, InputStatistics)):
        raise TypeError(f"collected must be Moments or Samples, not {type(collected).__name__}.")
    protection: Any = subspaces
    if not (is_limit := isinstance(protection, Curvature)):
        protection = protected_part("subspaces", protection)
    elif not (collected is None and updates is None):
        raise InputError("collected= and updates= are for subspaces. Use jaxcl.predicted_kl.")
    traced = protection.layout.by_path
    shapes = {path: jax.ShapeDtypeStruct(leaf.shape, "float32") for path, leaf in traced.items()}
    tree = next(parameter_arrays(tree) for tree in (params, updates, shapes) if tree is not None)
    policies = resolve_policies(protection.layout, tree, free=free, frozen=frozen)
    declared = selected("frozen", frozen, tree)
    values, steps = leaves_by_path(tree), leaves_by_path(updates)
    if updates is not None:
        resolve_policies(protection.layout, updates, free=free, frozen=frozen)

    def describe(path: str) -> Diagnosis:
        leaf = traced.get(path)
        if leaf is None or leaf.policy != policies[path] or (leaf.old_shape and path in declared):
            role = Role.DECLARED_FROZEN if path in declared else Role.DECLARED_FREE
            leaf = Leaf(path, jnp.shape(values[path]), policies[path], role)
        if leaf.policy == Policy.FROZEN and not protection.task_count and path not in declared:
            leaf = Leaf(path, leaf.shape, Policy.FREE, Role.NO_TASK)
        # A tied embedding has both; it is described by its subspace.
        used, room = [], float(leaf.policy != Policy.FROZEN)
        if leaf.input_axes is not None and not is_limit:
            used.append((int(np.sum(protection.layers[path].rank)), leaf.groups * leaf.width))
        if leaf.lookup_axis is not None:
            rows = (leaf.old_shape or leaf.shape)[leaf.lookup_axis]
            used.append((int(np.sum(protection.lookups[path])), rows))
        if is_limit and leaf.policy == Policy.PROJECTED and np.any(protection.blind.get(path)):
            room = 1 - np.mean(protection.blind[path])
            leaf = leaf.in_role(Role.BLIND) if room else leaf.frozen(Role.BLIND)
        room *= np.prod([1 - rank / most for rank, most in used])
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
            nbytes=0 if path in declared else protection.leaf_nbytes(path),
            energy_kept=None if collected is None else _energy_kept(protection, leaf, collected),
            update_removed=_removed(protection, leaf, steps[path]) if path in steps else None,
            role=leaf.role,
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
            moment = collected.layers[leaf.path]
            total = moment.total_energy()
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
