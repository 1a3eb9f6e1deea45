"""Refuses to train with an optimizer state that would leave an old task unprotected.

Traced values cannot raise without a call to the host in every step. So for them each check returns
whether it has found a fault, to be given to `poison`. Otherwise it raises, or returns None.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._utils.eager import array_module, is_traced
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.transforms.fingerprints import fingerprints


def refuse_if(is_faulty: Array, message: str) -> Array | None:
    """Raises for a fault, or returns the flag if it is traced."""
    if is_traced(is_faulty):
        return is_faulty
    if is_faulty:
        raise InputError(message)
    return None


def check_current(
    stored: Subspaces | Curvature, known: Array, tasks: Array, identity: Array
) -> Array | None:
    """Checks that a state is not older than what its transformation was made from.

    Args:
        stored: The protection in the state.
        known: The fingerprints that the state has recorded.
        tasks: The number of tasks that the transformation protects.
        identity: The `fingerprints` of what it was made from.
    """
    if not is_traced(tasks) and np.asarray(tasks) == 0:
        return None  # Nothing is older.
    values = (stored.task_count, known, tasks, identity)
    own, known, wanted, identity = map(array_module(values).asarray, values)
    return refuse_if(
        (own < wanted) | ((own == wanted) & (known[..., None] != identity).all()),
        "The optimizer's state is an earlier task's, or was made with other subspaces or another "
        "curvature than the optimizer. Call optimizer.init(params) again for each task, or "
        "jaxcl.replace_subspaces.",
    )


def check_complete(stored: Subspaces | Curvature, known: Array) -> Array | None:
    """Checks that the protection in a state still has the last of its `known` fingerprints."""
    xp = array_module(known, actual := fingerprints(stored))
    return refuse_if(
        (xp.asarray(known).ravel()[-1] != actual).all(),
        f"The optimizer's state no longer holds the {type(stored).__name__.lower()} that it was "
        "given. Was it restored into a state with fewer protected parameters, another max_rank or "
        "another dtype? Restore it into one like the saved one, or call optimizer.init(params) or "
        "jaxcl.replace_subspaces, with the protection of all tasks so far.",
    )


def poison(updates: PyTree, *faults: Array | None) -> PyTree:
    """Makes every floating-point update NaN if any of the traced checks has found a fault."""
    if not (traced := [fault for fault in faults if fault is not None]):
        return updates
    is_faulty = functools.reduce(jnp.logical_or, traced)

    def poison_leaf(update: Array) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(update), jnp.inexact)
        return jnp.where(is_faulty, jnp.nan, update) if is_float else update

    return jax.tree.map(poison_leaf, updates)
