"""What Adam-NSCL, AdNS and LRFR share: the null-space constraint, and the covariance behind it.

Biases, norm scales and running statistics cannot be projected. They are called the unprojected
parameters here, and the option `norm_layers` decides what happens to them.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxcl._protection.collect.accumulation import update_moments
from jaxcl._protection.collect.statistics import Moments
from jaxcl._protection.projection.coverage import share_outside
from jaxcl._protection.projection.null_rule import NullSpaces, null_spaces
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Layout, Policy
from jaxcl._utils.devices import sharded
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves, tree_nbytes
from jaxcl.methods.base import MethodState, Report, Task, finished_task
from jaxcl.methods.task_statistics import ANY_BATCH_NORM, fold_batches, unmarked
from jaxcl.subspaces.basis import Complement, Subspace
from jaxcl.transforms import project_to_null_space


class NullPlan(struct.PyTreeNode):
    """The constants of one stage's steps. Each dictionary maps a parameter's path to its value.

    Attributes:
        protected: The complement of the null space, or None on the first task.
        importance: EWC's weight times the summed Fisher information of unprojected parameters.
        anchors: The mean of those parameters' old values, weighted by that information.
        masks: (units,), 1 for the units that the task uses, along the parameter's last axis.
        sparsity: (), the weight of the penalty on the norm of each of its units.
        is_lifted: Whether updates may leave the null space, in the last stage of `merge=True`.
    """

    protected: Subspaces | None = None
    importance: dict[str, Array] = struct.field(default_factory=dict)
    anchors: dict[str, Array] = struct.field(default_factory=dict)
    masks: dict[str, Array] = struct.field(default_factory=dict)
    sparsity: dict[str, Array] = struct.field(default_factory=dict)
    is_lifted: bool = struct.field(pytree_node=False, default=False)


class NullTask(struct.PyTreeNode):
    """A finished task. Each dictionary maps a parameter's path to its value.

    Attributes:
        own: Its own copies of the unprojected parameters.
        masks: The units that it uses.
        spectra: {name: {path: ()}}, statistics of each layer's covariance after it.
    """

    own: dict[str, Array]
    masks: dict[str, Array]
    spectra: dict[str, dict[str, Array]]


class NullMemory(struct.PyTreeNode):
    """The null spaces of all finished tasks, and a record of each task."""

    null: NullSpaces | None = None
    tasks: tuple[NullTask, ...] = ()


def in_null_space(
    optimizer: optax.GradientTransformation, *, plan: NullPlan, normalize: bool, **_: Any
) -> optax.GradientTransformation:
    """Enforces C ΔW = 0 for the old tasks' covariance C, by projecting the optimizer's update."""
    if plan.protected is None or plan.is_lifted:
        return optimizer
    projection = project_to_null_space(plan.protected, normalize=normalize, stateless=True)
    return optax.chain(optimizer, projection)


@functools.partial(jax.jit, static_argnames="batch_mean")
def _add_batch(
    params: PyTree, moments: Moments | None, key: Array, batch: Task, *, batch_mean: bool
) -> Moments:
    inputs = sharded(batch).augmented(key).inputs
    moments = update_moments(
        moments, batch.apply_fn, params, inputs, batch_norm=ANY_BATCH_NORM, batch_mean=batch_mean
    )
    return unmarked(moments)


def task_moments(
    key: Array, params: PyTree, task: Task, *, batch_size: int, batch_mean: bool
) -> Moments:
    """Sums F Fᵀ over the layer inputs F of the whole task, augmented as in training."""
    add = functools.partial(_add_batch, params, batch_mean=batch_mean)
    return fold_batches(add, None, key, task, batch_size)


def unprojected_params(layout: Layout, params: PyTree) -> dict[str, Array]:
    """Returns the parameters that a task uses but that cannot be projected, by their paths."""
    weights = leaves_by_path(params)
    return {leaf.path: weights[leaf.path] for leaf in layout.leaves if leaf.policy == Policy.FROZEN}


def finish_task(
    state: MethodState, moments: Moments, params: PyTree, *, norm_layers: str, **rule: Any
) -> MethodState:
    """Adds a task's moments to the covariance, and finds its `null_spaces` by the given `rule`."""
    memory: NullMemory = state.memory
    plan: NullPlan = state.plan
    # The published rule, on the plain sum of the covariances.
    null = null_spaces(moments, previous=memory.null, robust=False, warn_if_full=False, **rule)
    protected, own = null.protected, {}
    if norm_layers != "frozen":
        planned = plan.protected.layout if plan.protected else None
        protected = protected.replace(layout=_unfrozen(protected.layout, moments.layout, planned))
    if norm_layers == "per_task":
        # They are copied, in case the user's step donates the weights.
        own = jax.tree.map(jnp.copy, unprojected_params(moments.layout, params))
    spectra = {
        "covariance_ranks": null.covariance_ranks,
        "null_sizes": _null_sizes(protected.layers),
        "energy_released": null.energy_released,
    }
    return MethodState(
        NullMemory(null, (*memory.tasks, NullTask(own, plan.masks, spectra))),
        NullPlan(protected, plan.importance, plan.anchors),
    )


def with_layers(state: MethodState, layers: dict[str, Subspace | Complement]) -> MethodState:
    """Replaces the subspaces that `finish_task` has just found, in the plan and in the records."""
    null, (*earlier, last) = state.memory.null, state.memory.tasks
    null = null.replace(protected=null.protected.replace(layers=layers))
    # The energy that the rule released is not that of these subspaces.
    released = {
        path: share_outside(leaf, layers[path], null.moments.layers[path])
        for path, leaf in null.protected.layout.layers.items()
    }
    spectra = {**last.spectra, "null_sizes": _null_sizes(layers), "energy_released": released}
    return MethodState(
        NullMemory(
            null.replace(energy_released=released), (*earlier, last.replace(spectra=spectra))
        ),
        state.plan.replace(protected=state.plan.protected.replace(layers=layers)),
    )


def _null_sizes(layers: dict[str, Subspace | Complement]) -> dict[str, Array]:
    return {path: space.width - space.rank for path, space in layers.items()}


def _unfrozen(joint: Layout, newest: Layout, planned: Layout | None) -> Layout:
    """Frees the frozen parameters, except those that some task uses as a layer without a copy."""
    needed = {leaf.path for leaf in newest.leaves if leaf.policy == Policy.PROJECTED}
    if planned is not None:
        needed |= {leaf.path for leaf in planned.leaves if leaf.policy != Policy.FREE}
    return Layout(
        tuple(
            dataclasses.replace(leaf, policy=Policy.FREE)
            if leaf.policy == Policy.FROZEN and leaf.path not in needed
            else leaf
            for leaf in joint.leaves
        )
    )


def with_own_params(state: MethodState, params: PyTree, index: int) -> PyTree:
    """Returns the shared weights with a finished task's own unprojected parameters."""
    return replace_leaves(params, finished_task(state.memory.tasks, index).own)


def report_null_memory(state: MethodState) -> Report:
    """Reports the stored bytes, and each layer's covariance rank and null space after each task."""
    memory: NullMemory = state.memory
    if memory.null is None:
        return Report(0, 0, {})
    leaves = memory.null.protected.layout.layers
    diagnostics = {
        name: {
            path: [
                np.max(task.spectra[name][path]).item()
                for task in memory.tasks
                if path in task.spectra[name]
            ]
            for path in leaves
        }
        for name in memory.tasks[0].spectra
    }
    return Report(
        predict_bytes=tree_nbytes([(task.own, task.masks) for task in memory.tasks]),
        learn_bytes=memory.null.nbytes + tree_nbytes((state.plan.importance, state.plan.anchors)),
        diagnostics={
            "ranks": memory.null.protected.ranks,
            "widths": memory.null.protected.widths,
            **diagnostics,
        },
    )
