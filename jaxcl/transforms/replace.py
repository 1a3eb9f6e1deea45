"""Puts a new task's subspaces into an optimizer state that is kept across tasks."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxcl._protection.collect.sharding import held_sharding, placed
from jaxcl._protection.projection.null_rule import NullSpaces
from jaxcl._protection.projection.spaces import Subspaces, check_subspaces
from jaxcl._tracing.layout import Leaf, Policy, tighter
from jaxcl._tracing.roles import Role
from jaxcl._utils.eager import is_traced
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError
from jaxcl.subspaces.basis import SAME_DIRECTION, project_off
from jaxcl.transforms.fingerprints import fingerprints
from jaxcl.transforms.state import (
    ProjectGradientsState,
    ProjectionState,
    ProjectToNullSpaceState,
    without_bases,
)

State = TypeVar("State")


def replace_subspaces(opt_state: State, subspaces: Subspaces | NullSpaces) -> State:
    """Puts new subspaces into every projection of an optimizer state, and keeps the rest of it.

    A compiled step is reused if the subspaces have one `max_rank` and no policy has changed.

    Args:
        opt_state: Any tree that holds an optax state, such as a `TrainState`. An `nnx.Optimizer`
            is changed in place, as NNX objects are.
        subspaces: The subspaces of all tasks so far.

    Raises:
        InputError: If the state holds no projection, one for another model, or one that protects
            more than `subspaces`.
    """
    if isinstance(opt_state, nnx.Optimizer):
        opt_state.opt_state = replace_subspaces(opt_state.opt_state, subspaces)
        return opt_state
    kind: type[Any] = ProjectGradientsState
    if isinstance(subspaces, NullSpaces):
        kind, subspaces = ProjectToNullSpaceState, subspaces.protected
    check_subspaces("subspaces", subspaces)

    def is_projection(node: Any) -> bool:
        return isinstance(node, kind)

    if not any(map(is_projection, jax.tree.leaves(opt_state, is_leaf=is_projection))):
        raise InputError(
            "opt_state holds no subspaces of this type. Subspaces go with jaxcl.project_gradients, "
            "from jaxcl.empty_subspaces for the first task, and null spaces with "
            "jaxcl.project_to_null_space."
        )

    def replace(node: Any) -> Any:
        if not is_projection(node):
            return node
        old = nnx.as_pure(node)
        if old.fingerprints.ndim > 1:
            raise InputError("opt_state is stacked or replicated. Give one copy of it.")
        held = _held_like(subspaces, old)
        _check_successor(old.subspaces, held, is_nested=kind is ProjectGradientsState)
        new = type(node).of(held)
        _check_restored(old, new)
        new = new.replace(
            subspaces=new.subspaces.replace(
                task_count=jnp.maximum(old.subspaces.task_count, subspaces.task_count)
            ),
            fingerprints=new.fingerprints.at[0].set(old.fingerprints[0]),
        )
        is_nnx = isinstance(node.frozen, nnx.Variable)
        return jax.tree.map(type(node.frozen), new) if is_nnx else new

    return jax.tree.map(replace, opt_state, is_leaf=is_projection)


def _held_like(new: Subspaces, state: ProjectionState) -> Subspaces:
    """Leaves out the bases that the state left out, and shards the others as it did."""
    old = state.subspaces
    if not is_traced(state):
        # After a restore, only the state's flags may know that a parameter is frozen.
        flags = dict(zip(sorted(old.layout.by_path), np.asarray(state.frozen), strict=True))
        restored = [x.path for x in old.layout.leaves if flags[x.path] and x.policy == Policy.FREE]
        new = new.freezing(restored, Role.RESTORED_FROZEN)
    frozen = [leaf.path for leaf in old.layout.leaves if leaf.role == Role.DECLARED_FROZEN]
    new, known = without_bases(new, frozen), old.layout.layers
    layers = {
        path: placed(leaf, new.layers[path], held_sharding(leaf, old.layers[path]))
        for path, leaf in new.layout.layers.items()
        if known.get(path) == leaf
    }
    return new.replace(layers=new.layers | layers)


def _check_restored(old: ProjectionState, new: ProjectionState) -> None:
    """Raises if the state has lost some of its subspaces, unless the new ones are just those."""
    if is_traced(old, new) or old.fingerprints[1] in fingerprints(old.subspaces):
        return
    if old.fingerprints[1] not in new.fingerprints:
        raise InputError(
            "The optimizer's state had lost part of its subspaces, as in a partial restore, so "
            "new ones that were made from it leave an old task unprotected. Restore it into one "
            "like the saved one, or call optimizer.init(params) with the subspaces of all tasks."
        )


def _check_successor(current: Subspaces, new: Subspaces, *, is_nested: bool) -> None:
    """Raises if `new` protects less. Null spaces are not nested, so a further task is enough."""
    leaves = new.layout.by_path
    for leaf in current.layout.leaves:
        if leaf.path not in leaves and leaf.policy != Policy.FREE:
            raise InputError(
                f"The optimizer's state protects {leaf.path!r}, which the subspaces do not know. "
                "Were they made for another model?"
            )
        tighter(leaf, leaves.get(leaf.path, leaf))  # Raises if the shapes differ.
    if is_traced(current, new):
        return
    protected = [
        leaf for leaf in current.layout.leaves if current.task_count and leaf.policy != Policy.FREE
    ]
    if not is_nested and new.task_count > current.task_count:
        return
    if dropped := [leaf.path for leaf in protected if not _covers(new, current, leaf)]:
        raise InputError(
            f"The subspaces protect less of {dropped} than the optimizer's state did. To cover all "
            "tasks so far, make them with previous=. To drop a task on purpose, make a new "
            "optimizer."
        )


def _covers(new: Subspaces, current: Subspaces, leaf: Leaf) -> bool:
    successor = new.layout.by_path[leaf.path]
    if successor.policy == Policy.FROZEN:
        return True
    if tighter(successor, leaf) != successor:
        return False
    if leaf.table_rows and np.any(current.lookups[leaf.path] & ~new.lookups[leaf.path]):
        return False
    if leaf.input_axes is None:
        return True
    space = current.layers[leaf.path]
    if np.any(np.asarray(new.layers[leaf.path].rank) < np.asarray(space.rank)):
        return False
    outside = project_off(*gathered((new.layers[leaf.path], space.basis)))
    return bool(np.all(np.linalg.norm(outside, axis=-2) <= 2 * SAME_DIRECTION))
