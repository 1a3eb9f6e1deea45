"""Keeps the KL divergence on old tasks within a limit, as an optax transformation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.limit.estimate import changes_from, excess, frozen_changes, protected_leaves
from jaxcl._protection.limit.measured import Limits, Probes, read_limit
from jaxcl._protection.limit.probe import Probe
from jaxcl._protection.overrides import check_none_hidden
from jaxcl._utils.checks import check_count, some_of
from jaxcl._utils.eager import eager_check, is_traced
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.selectors import Selector, selected
from jaxcl.errors import InputError
from jaxcl.transforms import guard
from jaxcl.transforms.fingerprints import fingerprints
from jaxcl.transforms.limit_control import is_due, measured_step
from jaxcl.transforms.limit_state import Control, LimitForgettingState, MeasuredLimitState

T = TypeVar("T")


def limit_forgetting(
    curvature: Curvature,
    *,
    max_kl: Limits | None = None,
    probe: Probes | None = None,
    max_estimated_kl: Array | float | None = None,
    measure_every: int = 20,
    every: int = 1,
    free: Selector = None,
    frozen: Selector = None,
    stateless: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Changes each update so that the old predictions stay within a limit on their KL divergence.

    Chain it last, after the optimizer. An update u becomes `project_params(θ + u) − θ` for a bound
    on `predicted_kl`, and passes unchanged if it stays within that. Frozen parameters get a zero
    update. The bound is either `max_estimated_kl`, or follows measurements on `probe`. A step that
    is measured ends at or below `max_kl`.

    The method is jaxcl's own. It builds on K-FAC (Martens and Grosse, 2015), on the online Laplace
    approximation (Ritter et al., 2018) and on CrispEdit, which avoids directions of high curvature.

    Args:
        curvature: From `collect_curvature`. Changes are measured from its reference parameters.
        max_kl: The limit on the divergence that `probe` measures, in nats for each prediction. For
            several probes it is one value for each, or one for all.
        probe: From `collect_probe`, or a list of several. A compiled step holds it as a constant,
            unless you pass it again as `update(..., probe=probe)`, from an argument of the step.
        max_estimated_kl: A limit on `predicted_kl`, in place of those two. It keeps no old input.
        measure_every: The most steps between two measurements. They are more frequent at first,
            and whenever the divergence is far from where it was expected.
        every: Projects only on every k-th step, which saves time. The steps between may exceed the
            limit, so call `project_params` before you evaluate or save. `update(..., project=flag)`
            overrides this for one step, and with a probe also measures that step.
        free: Parameters to leave unprotected: globs on "/"-joined paths, or an optax-style mask.
        frozen: Parameters to freeze, given in the same way.
        stateless: Whether to read `curvature` directly and keep no state, as in
            `project_gradients`. Nothing then counts steps or detects the mistakes below.

    Returns:
        An optax transformation whose `update` needs `params`. Call `init` for each task. With a
        probe, `optax.tree.get(state, "kl")` is the last measurement. If the state is an earlier
        task's, or the optimizer comes later in the chain, `update` raises. Under `jit` it gives
        NaN, and raises when its state returns to Python.
    """
    checked = read_limit(curvature, max_kl, probe, max_estimated_kl)
    for name, count in {"every": every, "measure_every": measure_every}.items():
        if not is_traced(count):
            check_count(name, count if np.ndim(count) else np.asarray(count).item())
    if stateless and (checked or every != 1):
        raise InputError(
            "A stateless limit counts no steps and adapts no bound. Give it max_estimated_kl=, and "
            "pass project= to update, not every=."
        )
    identity = None if stateless else fingerprints(curvature)

    def init(params: PyTree) -> optax.OptState:
        # `optax.tree_map_params` calls `init` on a stand-in without leaves.
        if leaves_by_path(params):
            protected_leaves(curvature, params, free=free, frozen=frozen)  # Raises on a mismatch.
            check_none_hidden(curvature.layout, params, free=free, place="before the limit")
            if not stateless:
                parts = protected_leaves(curvature, params, free=free)
                _check_frozen_unchanged(frozen_changes(curvature, *parts))
            if checked:
                checked.check_start(curvature, selected("free", free, params))
        if identity is None:
            return optax.EmptyState()
        guard.expect_arrivals()
        reference = {path: curvature.reference[path] for path in curvature.estimated_paths}
        rows = {p: jnp.zeros(value.shape[-1:], jnp.float32) for p, value in reference.items()}
        stored, zero, one = curvature.replace(reference=reference), jnp.int32(0), jnp.int32(1)
        fields = zero, stored, jnp.asarray(identity[0]), rows, rows, zero
        state = LimitForgettingState(*fields)
        if checked:
            kl = jnp.zeros(() if isinstance(probe, Probe) else len(checked.probes), jnp.float32)
            slack, unknown = jnp.float32(1), jnp.float32(0)
            state = MeasuredLimitState(*fields, Control(kl, slack, unknown, unknown, one, one))
        # A copy, so that a step that donates its state does not delete the user's curvature.
        return jax.tree.map(jnp.copy, state)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        project: Array | bool | None = None,
        probe: Probes | None = probe,
        **unused: Any,
    ) -> tuple[PyTree, Any]:
        if params is None:
            raise InputError(
                "limit_forgetting needs the parameters. Call update(updates, state, params)."
            )
        guard.check_no_copy_ahead()
        measured = read_limit(curvature, max_kl, probe, max_estimated_kl)
        is_forced = False if project is None else project
        if project is None:
            project = stateless or (isinstance(every, int) and every == 1)
            project = project or (state.steps + 1) % every == 0
        current = curvature if stateless else state.curvature
        limited, fixed = protected_leaves(current, updates, free=free, frozen=frozen)
        weights = leaves_by_path(params)
        if measured is None:
            limited, _ = _limit(current, weights, limited, max_estimated_kl, project)
        else:
            bound = state.control.slack * measured.max_kl.min()
            covered = measured.covering(current)
            limited, is_cut = _limit(covered, weights, limited, bound, project)
            control = state.control._replace(wait=state.control.wait - 1)
            step = functools.partial(measured_step, measured, covered, max_interval=measure_every)
            limited, control = _branch(
                is_forced | (project & is_due(measured, control, is_cut)),
                lambda: step(control, weights, limited),
                lambda: (limited, control),
            )
            state = state.replace(control=control)
        updates = replace_leaves(updates, limited | optax.tree.zeros_like(fixed))
        if identity is None:
            return updates, state
        is_stale = guard.check_current(current, state.fingerprint, curvature.task_count, identity)
        is_incomplete = guard.check_complete(current, state.fingerprint)
        faults = {guard.Fault.STALE: is_stale, guard.Fault.INCOMPLETE: is_incomplete}
        state = state.advanced(weights, limited, faults)
        return guard.poison(updates, guard.check_sound(state.reversals)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _branch(flag: Array | bool, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Works like `jax.lax.cond`, but traces only one branch if the flag is known."""
    if is_traced(flag):
        return jax.lax.cond(flag, if_true, if_false)
    return if_true() if flag else if_false()


def _limit(
    curvature: Curvature,
    weights: Mapping[str, Array],
    updates: Mapping[str, Array],
    bound: Any,
    project: Array | bool,
) -> tuple[dict[str, Array], Array]:
    """Zeroes the updates' frozen entries, and if `project` brings them within the bound.

    Also returns whether the bound has changed them.
    """
    leaves = curvature.layout.by_path

    def without_frozen() -> dict[str, Array]:
        return {p: jnp.where(curvature.is_frozen(leaves[p]), 0, u) for p, u in updates.items()}

    def projected() -> tuple[dict[str, Array], Array]:
        steps = without_frozen()
        removed, is_cut = excess(curvature, changes_from(curvature, weights, steps), bound)
        steps = {p: (step - removed.get(p, 0)).astype(step.dtype) for p, step in steps.items()}
        return steps, is_cut

    return _branch(project, projected, lambda: (without_frozen(), jnp.asarray(False)))


@eager_check
def _check_frozen_unchanged(changed: Mapping[str, Array]) -> None:
    if paths := [path for path, flag in changed.items() if flag]:
        raise InputError(
            f"Frozen parameters, {some_of(paths)}, have changed since the curvature was collected, "
            "and the limit does not cover that change. Start from the parameters that it was "
            "collected with, or from the result of jaxcl.project_params."
        )
