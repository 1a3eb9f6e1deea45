"""Keeps the predicted KL divergence on old tasks within a limit, as an optax transformation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.limit.estimate import (
    changes_from,
    check_max_kl,
    excess,
    frozen_changes,
    protected_leaves,
)
from jaxcl._protection.overrides import check_none_hidden
from jaxcl._utils.checks import check_count, check_type, some_of
from jaxcl._utils.eager import eager_check, is_traced
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.selectors import Selector
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.errors import InputError
from jaxcl.transforms.fingerprints import fingerprints
from jaxcl.transforms.guard import check_complete, check_current, poison, refuse_if

# Restoring older parameters can undo one update, but only a later optimizer reverses them all.
_MAX_REVERSALS = 4
_MISPLACED = (
    "The parameters keep moving against the updates of limit_forgetting, so it is limiting "
    "gradients and protects nothing. Chain it last, as in "
    "optax.chain(optax.adam(1e-3), jaxcl.limit_forgetting(...))."
)


class LimitForgettingState(NamedTuple):
    """The state of `limit_forgetting`.

    Attributes:
        steps: The number of steps so far.
        curvature: The curvature, without the reference values of frozen parameters.
        fingerprint: A checksum of it, which shows a state that is stale or incomplete.
        last_params: The first row of each limited parameter, as it was before the last step.
        last_updates: The updates of those rows in that step.
        reversals: For how many steps in a row they have moved against their updates.
    """

    steps: Array
    curvature: Curvature
    fingerprint: Array
    last_params: dict[str, Array]
    last_updates: dict[str, Array]
    reversals: Array


def limit_forgetting(
    curvature: Curvature,
    *,
    max_kl: Array | float,
    every: int = 1,
    free: Selector = None,
    frozen: Selector = None,
    stateless: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Changes each update so that the `predicted_kl` of the new parameters is at most `max_kl`.

    Chain it last, after the optimizer. An update u becomes `project_params(θ + u) − θ`, and passes
    unchanged if it stays within the limit. Frozen parameters get a zero update. The limit bounds a
    second-order estimate, which `jaxcl.testing.measure_kl` can check.

    The method is jaxcl's own. It builds on K-FAC (Martens and Grosse, 2015), on the online Laplace
    approximation (Ritter et al., 2018) and on CrispEdit, which avoids directions of high curvature.

    Args:
        curvature: From `collect_curvature`. Changes are measured from its reference parameters.
        max_kl: The limit, in nats for each prediction, on the sum over the old tasks.
        every: Projects only on every k-th step, which saves time. The steps between may exceed the
            limit, so call `project_params` before you evaluate or save. `update(..., project=flag)`
            overrides this for one step.
        free: Parameters to leave unprotected: globs on "/"-joined paths, or an optax-style mask.
        frozen: Parameters to freeze, given in the same way.
        stateless: Whether to read `curvature` directly and keep no state, as in
            `project_gradients`. Nothing then counts steps or detects the mistakes below.

    Returns:
        An optax transformation whose `update` needs `params`. Call `init` for each task. If the
        state is an earlier task's, or the optimizer comes later in the chain, `update` raises.
        Under `jit` it returns only NaN instead, since it never calls the host.
    """
    check_type("curvature", curvature, Curvature, "collect_curvature")
    check_max_kl(max_kl)
    if not is_traced(every):
        check_count("every", every if np.ndim(every) else np.asarray(every).item())
    if stateless and every != 1:
        raise InputError("A stateless limit counts no steps. Pass project= to update, not every=.")
    identity = None if stateless else fingerprints(curvature)

    def init(params: PyTree) -> optax.OptState:
        # `optax.tree_map_params` calls `init` on a stand-in without leaves.
        if leaves_by_path(params):
            protected_leaves(curvature, params, free=free, frozen=frozen)  # Raises on a mismatch.
            check_none_hidden(curvature.layout, params, free=free, place="before the limit")
            if not stateless:
                parts = protected_leaves(curvature, params, free=free)
                _check_frozen_unchanged(frozen_changes(curvature, *parts))
        if identity is None:
            return optax.EmptyState()
        reference = {p: curvature.reference[p] for p in (*curvature.layers, *curvature.diagonals)}
        rows = {p: jnp.zeros(value.shape[-1:], jnp.float32) for p, value in reference.items()}
        stored, zero = curvature.replace(reference=reference), jnp.int32(0)
        state = LimitForgettingState(zero, stored, jnp.asarray(identity[0]), rows, rows, zero)
        # A copy, so that a step that donates its state does not delete the user's curvature.
        return jax.tree.map(jnp.copy, state)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        project: Array | bool | None = None,
        **_: Any,
    ) -> tuple[PyTree, Any]:
        if params is None:
            raise InputError(
                "limit_forgetting needs the parameters. Call update(updates, state, params)."
            )
        if project is None:
            project = stateless or (isinstance(every, int) and every == 1)
            project = project or (state.steps + 1) % every == 0
        current = curvature if stateless else state.curvature
        limited, fixed = protected_leaves(current, updates, free=free, frozen=frozen)
        weights = leaves_by_path(params)
        limited = _limit(current, {p: weights[p] for p in limited}, limited, max_kl, project)
        updates = replace_leaves(updates, limited | optax.tree.zeros_like(fixed))
        if identity is None:
            return updates, state
        state = _advance(state, weights, limited)
        faults = (
            check_current(current, state.fingerprint, curvature.task_count, identity),
            check_complete(current, state.fingerprint),
            refuse_if(state.reversals >= _MAX_REVERSALS, _MISPLACED),
        )
        return poison(updates, *faults), state

    return optax.GradientTransformationExtraArgs(init, update)


def _limit(
    curvature: Curvature,
    weights: Mapping[str, Array],
    updates: Mapping[str, Array],
    max_kl: Array | float,
    project: Array | bool,
) -> dict[str, Array]:
    """Zeroes the frozen entries of the updates, and if `project` brings them within the limit."""
    leaves = curvature.layout.by_path

    def without_frozen() -> dict[str, Array]:
        return {p: jnp.where(curvature.is_frozen(leaves[p]), 0, u) for p, u in updates.items()}

    def projected() -> dict[str, Array]:
        steps = without_frozen()
        changes = changes_from(
            curvature, {p: weights[p] for p in steps if p not in curvature.lookups}
        )
        changes = {
            path: change + steps[path].astype(jnp.float32) for path, change in changes.items()
        }
        removed = excess(curvature, changes, max_kl)
        return {p: (step - removed.get(p, 0)).astype(step.dtype) for p, step in steps.items()}

    if is_traced(project):
        return jax.lax.cond(project, projected, without_frozen)
    return projected() if project else without_frozen()


def _advance(
    state: LimitForgettingState, weights: Mapping[str, Array], updates: Mapping[str, Array]
) -> LimitForgettingState:
    """Counts the step, and whether the last update was reversed, as a later optimizer would."""

    def first_rows(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {p: arrays[p][(0,) * (arrays[p].ndim - 1)].astype(jnp.float32) for p in arrays}

    watched = state.last_params.keys() & updates.keys()
    now, moves = (
        with_auto_axes(first_rows, {path: tree[path] for path in watched})
        for tree in (weights, updates)
    )
    agreement = sum(jnp.sum((now[p] - state.last_params[p]) * state.last_updates[p]) for p in now)
    return state._replace(
        steps=optax.safe_increment(state.steps),
        last_params=state.last_params | jax.tree.map(jnp.copy, now),
        last_updates=state.last_updates | jax.tree.map(jnp.copy, moves),
        # A step that moves nothing, as while gradients accumulate, shows nothing either way.
        reversals=jnp.where(agreement > 0, 0, state.reversals + (agreement < 0)),
    )


@eager_check
def _check_frozen_unchanged(changed: Mapping[str, Array]) -> None:
    if paths := [path for path, flag in changed.items() if flag]:
        raise InputError(
            f"Frozen parameters, {some_of(paths)}, have changed since the curvature was collected, "
            "and the limit does not cover that change. Start from the parameters that it was "
            "collected with, or from the result of jaxcl.project_params."
        )
