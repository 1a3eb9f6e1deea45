"""Puts a new task's subspaces into an optimizer state that is kept across tasks."""

import collections
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxcl._protection.collect.sharding import held_sharding, placed
from jaxcl._protection.projection.null_rule import NullSpaces
from jaxcl._protection.projection.spaces import Subspaces, check_subspaces
from jaxcl._tracing.layout import Leaf, Policy, tighter
from jaxcl._tracing.roles import Role
from jaxcl._utils.eager import is_traced
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError, ProtectionWarning
from jaxcl.subspaces.basis import SAME_DIRECTION, project_off
from jaxcl.transforms.fingerprints import fingerprints
from jaxcl.transforms.gradient_projection import ConstrainState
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
        subspaces: The subspaces of all tasks so far. It warns if they cover less than the state.

    Raises:
        InputError: If the state holds no projection, or one for another model.
    """
    if isinstance(opt_state, nnx.Optimizer):
        opt_state.opt_state = replace_subspaces(opt_state.opt_state, subspaces)
        return opt_state
    kind: type[Any] = ProjectGradientsState
    if isinstance(subspaces, NullSpaces):
        kind, subspaces = ProjectToNullSpaceState, subspaces.protected
    check_subspaces("subspaces", subspaces)
    if not _nodes(opt_state, kind):
        raise InputError(
            "opt_state holds no subspaces of this type. Subspaces go with jaxcl.project_gradients, "
            "from jaxcl.empty_subspaces for the first task, and null spaces with "
            "jaxcl.project_to_null_space."
        )
    _warn_of_old_momentum(opt_state)

    def replace(node: Any) -> Any:
        if not isinstance(node, kind):
            return node
        old = nnx.as_pure(node)
        if old.fingerprints.ndim > 1:
            raise InputError("opt_state is stacked or replicated. Give one copy of it.")
        held = _held_like(subspaces, old)
        _check_successor(old.subspaces, held, is_nested=kind is ProjectGradientsState)
        _check_restored(old, subspaces)
        new = type(node).of(held)
        new = new.replace(
            subspaces=new.subspaces.replace(
                task_count=jnp.maximum(old.subspaces.task_count, subspaces.task_count)
            ),
            fingerprints=new.fingerprints.at[0].set(old.fingerprints[0]),
        )
        is_nnx = isinstance(node.frozen, nnx.Variable)
        return jax.tree.map(type(node.frozen), new) if is_nnx else new

    return jax.tree.map(replace, opt_state, is_leaf=lambda n: isinstance(n, kind))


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


def _nodes(tree: Any, *types: type) -> list[Any]:
    """Returns the outermost nodes of these types, in order."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, types))
    return [node for node in nodes if isinstance(node, types)]


def _unprojected_states(node: Any) -> list[Any]:
    """Returns the states in which steps of the last task wait, with no projection after them."""
    if isinstance(node, ConstrainState | ProjectionState) or not _nodes(node, ProjectionState):
        return []
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    last = max(i for i, child in enumerate(children) if _nodes(child, ProjectionState))
    if type(node) in (tuple, collections.OrderedDict):  # The state of a chain, in its order.
        behind = [child for child in children[last + 1 :] if _remembers_steps(child)]
        return _unprojected_states(children[last]) + behind
    found = [state for child in children for state in _unprojected_states(child)]
    # A wrapper acts after what it wraps, except that `MultiSteps` sums the gradients before it.
    if type(node).__module__.startswith("optax.") and not isinstance(node, optax.MultiStepsState):
        found += [x for x in children if not _nodes(x, ProjectionState) and _remembers_steps(x)]
    return found


def _remembers_steps(state: Any) -> bool:
    """Returns whether a state holds more than scalars, such as a step count or a learning rate."""
    return any(np.ndim(leaf) for leaf in jax.tree.leaves(state))


def _warn_of_old_momentum(opt_state: Any) -> None:
    if _unprojected_states(opt_state):
        ProtectionWarning.emit(
            "Momentum, an average or other state that is kept after the projection carries the "
            "last task's steps into the protected space. Put every stateful transformation inside "
            "jaxcl.constrain(projection, optimizer). One that must stay outside, as schedule_free "
            "must, needs a new state from optimizer.init(params) for each task."
        )


def _check_restored(old: ProjectionState, new: Subspaces) -> None:
    """Warns if the state has lost some of its subspaces, unless the new ones are just those."""
    if is_traced(old, new) or old.fingerprints[1] in fingerprints(old.subspaces):
        return
    if old.fingerprints[1] not in fingerprints(new):
        ProtectionWarning.emit(
            "The optimizer's state had lost part of its subspaces, as in a partial restore. If the "
            "new ones were made with previous= from that state, an old task is unprotected."
        )


def _check_successor(current: Subspaces, new: Subspaces, *, is_nested: bool) -> None:
    """Warns if `new` protects less. Null spaces are not nested, so only their task count tells."""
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
    if is_nested:
        dropped = [leaf.path for leaf in protected if not _covers(new, current, leaf)]
    else:
        dropped = [leaf.path for leaf in protected if new.task_count <= current.task_count]
    if dropped:
        ProtectionWarning.emit(
            f"The subspaces protect less of {dropped} than the optimizer's state did. To cover all "
            "tasks so far, make them with previous=."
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
    outside = project_off(*gathered((new.layers[leaf.path], current.layers[leaf.path].basis)))
    return bool(np.all(np.linalg.norm(outside, axis=-2) <= 2 * SAME_DIRECTION))
