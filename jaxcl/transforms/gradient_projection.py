"""Projects gradients off the old tasks' subspaces, as optax transformations."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._protection.collect.marks import is_real
from jaxcl._protection.collect.sharding import weight_shardings
from jaxcl._protection.extension.adapter_checks import check_adapters
from jaxcl._protection.overrides import check_none_hidden, resolve_policies
from jaxcl._protection.projection.spaces import Subspaces, check_subspaces
from jaxcl._tracing.layout import Policy
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.selectors import Selector, matching_paths, selected
from jaxcl.errors import InputError
from jaxcl.transforms.fingerprints import checksums, fingerprints
from jaxcl.transforms.guard import (
    MESSAGES,
    Fault,
    check_current,
    check_no_copy_ahead,
    check_sound,
    poison,
    recorded,
    refuse_if,
)
from jaxcl.transforms.state import (
    ProjectGradientsState,
    ProjectionState,
    sharded_like_weights,
    without_bases,
)
from jaxcl.transforms.watch import find_probes

# The default of `params`. A chain or a wrapper always passes them on, if only as None, so an
# `update` that is given none has nothing behind it that a guard would have to watch.
CALLED_DIRECTLY = optax.EmptyState()


class Projection(optax.GradientTransformationExtraArgs):
    """A transformation that is idempotent, as `constrain` needs."""


def _project_tree(
    subspaces: Subspaces,
    updates: PyTree,
    is_frozen: Mapping[str, Array],
    policies: Mapping[str, Policy],
    *,
    free: Selector,
    frozen: Selector,
) -> PyTree:
    """Projects the updates of layers, and zeroes those of frozen parameters."""
    declared = selected("free", free, updates) | selected("frozen", frozen, updates)
    traced, leaves = subspaces.layout.by_path, leaves_by_path(updates)

    def project(path: str, update: Array) -> Array:
        if policies[path] == Policy.PROJECTED:
            return subspaces.project(traced[path], update)
        if getattr(update, "dtype", None) == jax.dtypes.float0:
            return update
        if path in is_frozen and path not in declared:
            leaf = traced[path]
            kept = subspaces.project(leaf, update) if leaf.old_shape else jnp.zeros_like(update)
            return jnp.where(is_frozen[path], kept, update)
        return update if policies[path] == Policy.FREE else jnp.zeros_like(update)

    return replace_leaves(updates, {path: project(path, leaves[path]) for path in leaves})


def is_narrow(array: Any) -> bool:
    """Returns whether an array holds floating-point numbers of fewer than 32 bits."""
    return is_real(array) and jnp.result_type(array).itemsize < 4


def _widened(
    layers: Collection[str],
    updates: PyTree,
    weights: Mapping[str, Array],
    residuals: Collection[str],
) -> PyTree:
    """Returns the layers' updates in at least float32, since rounding would undo the projection."""
    steps = {path: step for path, step in leaves_by_path(updates).items() if path in layers}
    for path, step in steps.items():
        if is_narrow(weights.get(path, step)) and path not in residuals:
            raise InputError(
                f"{path!r} is {weights.get(path, step).dtype}, and rounding each step to so few "
                "digits would change the old outputs. Use jaxcl.constrain(projection, optimizer) "
                "with a projection that is not stateless, which makes up for the rounding. Or keep "
                "the parameters in float32, and cast them inside the model."
            )
    wide = {path: step.astype(jnp.float32) for path, step in steps.items() if is_narrow(step)}
    return replace_leaves(updates, wide)


def project_gradients(
    subspaces: Subspaces, *, free: Selector = None, frozen: Selector = None, stateless: bool = False
) -> Projection:
    """Removes from each gradient the part that would change the old tasks' outputs.

    A layer's gradient G (width, outputs) becomes G − U Uᵀ G, so that x ΔW = 0 for every x in the
    span of U. The rows of an embedding that the old tasks read get a zero gradient, and so do
    parameters that they use in another way, such as biases. Those that reach no old output, such
    as a new head, pass unchanged.

    Chained before the optimizer, this is exact for SGD, and for momentum that starts each task at
    zero. Adam, weight decay and element-wise clipping turn the step back into the protected space:
    use `constrain` with those. A guard watches the weights, and refuses whatever moves them there.

    Args:
        subspaces: From `principal_subspaces` or `local_subspaces`.
        free: Parameters to leave unprotected: globs on "/"-joined paths, or an optax-style mask.
        frozen: Parameters to freeze, given in the same way. The state leaves out their bases.
        stateless: Whether to read `subspaces` directly, and keep nothing in the optimizer's state.
            This suits a transformation that is built inside a jitted step, from subspaces that are
            an argument of the step. There is then no guard.

    Returns:
        An optax transformation whose state holds the subspaces. In a chain, it needs `params`.
        For each task call `init` or `replace_subspaces`. `update` raises if protected directions
        move, if the weights are not the collected ones, or if the state is an earlier task's or was
        restored only in part. A compiled step gives NaN, and raises when it returns its state.
    """
    check_subspaces("subspaces", subspaces)
    return make_projection(
        subspaces, None if stateless else ProjectGradientsState, free=free, frozen=frozen
    )


def make_projection(
    subspaces: Subspaces,
    state_type: type[ProjectionState] | None,
    *,
    free: Selector,
    frozen: Selector,
    is_watched: bool = True,
) -> Projection:
    """Returns the projection off `subspaces`, with a state of the given type or with none."""
    sums = checksums(subspaces) if state_type else None
    probes = find_probes(subspaces) if state_type else {}
    # `optax.tree_map_params` calls `init` on a stand-in without leaves, and needs the same state.
    last_frozen = matching_paths(frozen, subspaces.layout.by_path)

    def init(params: PyTree) -> optax.OptState:
        nonlocal last_frozen
        if leaves_by_path(params):
            resolve_policies(subspaces.layout, params, free=free, frozen=frozen)
            check_none_hidden(subspaces.layout, params, free=free)
            check_adapters(subspaces, params, free=free, frozen=frozen)
            last_frozen = selected("frozen", frozen, params)
        if state_type is None:
            return optax.EmptyState()
        held = without_bases(subspaces, last_frozen)
        return state_type.of(sharded_like_weights(held, weight_shardings(params)))

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = CALLED_DIRECTLY,
        *,
        residuals: Mapping[str, Array] | None = None,
        **_: Any,
    ) -> tuple[PyTree, Any]:
        check_no_copy_ahead()
        current = state.subspaces if state_type else subspaces
        policies = resolve_policies(current.layout, updates, free=free, frozen=frozen)
        weights, residuals = leaves_by_path(params), residuals or {}
        layers = [path for path in current.layers if policies.get(path) == Policy.PROJECTED]
        updates = _widened(layers, updates, weights, residuals)
        if state_type is None:
            if jax.tree.leaves(state):
                raise TypeError("A stateless projection would ignore the subspaces in this state.")
            paths = [leaf.path for leaf in subspaces.layout.leaves if leaf.policy == Policy.FROZEN]
            # Subspaces of no task freeze nothing.
            is_frozen = dict.fromkeys(paths, subspaces.task_count > 0)
            return _project_tree(
                subspaces, updates, is_frozen, policies, free=free, frozen=frozen
            ), state

        left_out = selected("frozen", frozen, updates)
        identity = fingerprints(subspaces, sums, frozen=left_out)
        is_alike = state.watch.has_probes({p: x for p, x in probes.items() if p not in left_out})
        is_stale = check_current(
            current, state.fingerprints, subspaces.task_count, identity, is_alike=is_alike
        )
        sees_weights = is_watched and params is not CALLED_DIRECTLY
        is_incomplete = state.check_watched() if sees_weights else state.check_complete()
        faults = {Fault.STALE: is_stale, Fault.INCOMPLETE: is_incomplete}
        # `MultiSteps` drops most states, and NaN weights would show no cause. So what the weights
        # show poisons only the steps after the one whose state records it.
        poisons = [*faults.values(), check_sound(state.watch.fault)]
        projected = _project_tree(
            current, updates, state.is_frozen, policies, free=free, frozen=frozen
        )
        if sees_weights:
            watched = [path for path in policies if policies[path] != Policy.FREE]
            state, found = state.watching(watched, params, updates, residuals)
            flags = {Fault.OTHER_WEIGHTS: found.differs, Fault.MOVED: found.has_moved}
            faults |= {fault: refuse_if(flag, MESSAGES[fault]) for fault, flag in flags.items()}
            # The round-off of a gradient that is all protected would recur in every step.
            steps = leaves_by_path(projected)
            spent = {p: jnp.where(flag, 0, steps[p]) for p, flag in found.is_spent.items()}
            projected = replace_leaves(projected, spent)
        state = state.replace(watch=state.watch.replace(fault=recorded(state.watch.fault, faults)))
        return poison(projected, *poisons), state

    return Projection(init, update)
