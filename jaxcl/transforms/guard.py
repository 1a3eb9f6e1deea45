"""Refuses to train with an optimizer state that would leave an old task unprotected.

Traced values cannot raise without a call to the host in every step. So for them each check returns
whether it has found a fault, to be given to `poison`. Otherwise it raises, or returns None.
"""

import enum
import functools
import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._utils.eager import array_module, is_traced
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.transforms.fingerprints import fingerprints


class Fault(enum.IntEnum):
    """What a guard has found. No ordinary `jax.tree.map` over a state gives these numbers."""

    INCOMPLETE = 7001
    STALE = 7002
    OTHER_WEIGHTS = 7003
    MOVED = 7004
    MISPLACED = 7005

    @classmethod
    def raise_any(cls, codes: Any) -> None:
        """Raises for the first fault that is among the concrete `codes`."""
        for fault in cls:
            refuse_if(np.any(codes == fault.value), MESSAGES[fault])


MESSAGES = {
    Fault.INCOMPLETE: (
        "The optimizer's state no longer holds the subspaces or the curvature that it was given. "
        "Was it restored into a state with fewer protected parameters, another max_rank or another "
        "dtype? Restore it into one like the saved one, or call optimizer.init(params) or "
        "jaxcl.replace_subspaces, with the protection of all tasks so far."
    ),
    Fault.STALE: (
        "The optimizer's state is an earlier task's, or was made with other subspaces or another "
        "curvature than the optimizer. Call optimizer.init(params) again for each task, or "
        "jaxcl.replace_subspaces."
    ),
    Fault.OTHER_WEIGHTS: (
        "The parameters differ from those at which the old task was collected, so its layers now "
        "see other inputs than those that are protected. Collect with the old task's final "
        "parameters, and train from those, or from what jaxcl.extend_protection returns. To accept "
        "the difference, use subspaces.replace(marks=None)."
    ),
    Fault.MOVED: (
        "The weights are moving in protected directions, so the old tasks are being forgotten. "
        "Something acts after the projection: Adam or another adaptive optimizer, weight decay, "
        "clipping, momentum from an earlier task, or a wrapper. Put all of it inside constrain:\n\n"
        "    optimizer = jaxcl.constrain(jaxcl.project_gradients(subspaces), optax.adam(1e-3))\n\n"
        "What must stay outside, as schedule_free and lookahead must, needs optimizer.init(params) "
        "for each task. So do weights that you have changed yourself."
    ),
    Fault.MISPLACED: (
        "The parameters keep moving against or beyond the updates of limit_forgetting, so it "
        "protects nothing. Chain it last, as in optax.chain(optax.adam(1e-3), "
        "jaxcl.limit_forgetting(...)). A schedule-free optimizer, which is evaluated from its own "
        "copy of the weights, cannot be limited."
    ),
}
_arrivals = [0]


def expect_arrivals() -> None:
    """Makes `raise_on_arrival` read each of the next states, as at the start of a task."""
    _arrivals[0] = 0


def raise_on_arrival(record: Any) -> None:
    """Raises the fault that a compiled step has recorded, as its state arrives back in Python.

    The step itself cannot raise without a call to the host. Reading the record waits for the
    device, so after a task's first steps that is done only now and then.
    """
    for code in jax.tree.leaves(record):  # NNX wraps it.
        if isinstance(code, Array) and not is_traced(code) and not code.is_deleted():
            _arrivals[0] += 1
            # The stride is prime, so that all optimizers of a step get their turn.
            if _arrivals[0] <= 64 or _arrivals[0] % 61 == 1:
                Fault.raise_any(jax.device_get(code.addressable_data(0)))


def recorded(record: Array, faults: Mapping[Fault, Array | None]) -> Array:
    """Returns the code of the first traced fault that was found, unless `record` is one already."""
    for fault, is_found in faults.items():
        if is_found is not None:
            record = jnp.where((record < min(Fault).value) & is_found, np.int32(fault), record)
    return record


def check_sound(record: Array) -> Array | None:
    """Raises if a step has recorded a fault. If traced, returns whether one has."""
    if is_traced(record):
        return record >= min(Fault).value
    Fault.raise_any(np.asarray(record))
    return None


def has_own_copy(state: Any) -> bool:
    """Returns whether an optimizer is evaluated from a copy of the weights in its state."""

    def is_schedule_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    return any(map(is_schedule_free, jax.tree.leaves(state, is_leaf=is_schedule_free)))


def check_no_copy_ahead() -> None:
    """Raises if an optimizer that `has_own_copy` comes earlier in an enclosing `optax.chain`.

    Its updates look like any other's, and optax shows a transformation none of its neighbours. So
    this reads the states that the chain has gathered so far, which happens once under `jit`.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_optax = frame.f_globals.get("__name__") == optax.chain.__module__
        if is_optax and has_own_copy(frame.f_locals.get("new_state")):
            raise InputError(
                "A schedule-free optimizer is evaluated from its own copy of the weights, which "
                "nothing after it in a chain can protect. Use an optimizer such as optax.adamw."
            )


def refuse_if(is_faulty: Any, message: str) -> Array | None:
    """Raises for a fault, or returns the flag if it is traced."""
    if is_traced(is_faulty):
        return is_faulty
    if is_faulty:
        raise InputError(message)
    return None


def check_current(
    stored: Subspaces | Curvature,
    known: Array,
    tasks: Array,
    identity: Array,
    *,
    is_alike: Array | bool = False,
) -> Array | None:
    """Checks that a state is not older than what its transformation was made from.

    Args:
        stored: The protection in the state.
        known: The fingerprints that the state has recorded.
        tasks: The number of tasks that the transformation protects.
        identity: The `fingerprints` of what it was made from.
        is_alike: Whether the two protect the same up to round-off, although their bits may differ.
    """
    if not is_traced(tasks) and np.asarray(tasks) == 0:
        return None  # Nothing is older.
    values = (stored.task_count, known, tasks, identity, is_alike)
    own, known, wanted, identity, is_alike = map(array_module(values).asarray, values)
    is_other = (known[..., None] != identity).all() & ~is_alike
    return refuse_if((own < wanted) | ((own == wanted) & is_other), MESSAGES[Fault.STALE])


def check_complete(stored: Subspaces | Curvature, known: Array) -> Array | None:
    """Checks that the protection in a state still has the last of its `known` fingerprints."""
    xp = array_module(known, actual := fingerprints(stored))
    return refuse_if((xp.asarray(known).ravel()[-1] != actual).all(), MESSAGES[Fault.INCOMPLETE])


def poison(updates: PyTree, *faults: Array | None) -> PyTree:
    """Makes every floating-point update NaN if any of the traced checks has found a fault."""
    if not (traced := [fault for fault in faults if fault is not None]):
        return updates
    is_faulty = functools.reduce(jnp.logical_or, traced)

    def poison_leaf(update: Array) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(update), jnp.inexact)
        return jnp.where(is_faulty, jnp.nan, update) if is_float else update

    return jax.tree.map(poison_leaf, updates)
