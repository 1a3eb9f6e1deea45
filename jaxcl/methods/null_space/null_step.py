"""What Adam-NSCL and LRFR share: steps in a null space, and an answer for the other parameters.

Parameters that cannot be projected, such as norm layers and biases, are called norm layers here.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxcl._protection.null_rule import NullSpaces, check_null_rule, find_null_spaces
from jaxcl._protection.protected_spaces import Subspaces
from jaxcl._protection.statistics import Moments, update_moments
from jaxcl._tracing.layout import Layout, Policy
from jaxcl._utils.checks import check_choice, check_count, check_interval
from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves, tree_nbytes
from jaxcl.methods.base import MethodState, Report, Step, StepRule, Task, Variables, check_finished
from jaxcl.transforms.gradient_projection import init_constrained, project_tree, with_extra_args
from jaxcl.transforms.null_projection import normalize_updates


@dataclasses.dataclass(frozen=True, kw_only=True)
class NullOptions:
    """The options that Adam-NSCL and LRFR have in common. `adam_nscl` describes them."""

    energy: float | None
    factor: float | None
    normalize: bool
    batch_mean: bool
    moment_batch_size: int
    norm_layers: str
    ewc_weight: float = 0.0

    def __post_init__(self) -> None:
        check_null_rule(self.energy, self.factor)
        check_count("moment_batch_size", self.moment_batch_size)
        check_choice("norm_layers", self.norm_layers, ("frozen", "per_task", "ewc"))
        check_interval("ewc_weight", self.ewc_weight, "[0, inf)")


class NullPlan(struct.PyTreeNode):
    """The plan of one stage. Each dictionary maps a parameter's path to its value.

    Attributes:
        protected: What the updates are projected off, or None on the first task.
        importance: EWC's weight times the summed Fisher information of the norm layers.
        anchors: The mean of their old values, weighted by that information.
        masks: (units,), 1 for the units that the task uses, along the parameter's last axis.
        sparsity: (), the weight of the penalty on the norm of each of its units.
    """

    protected: Subspaces | None = None
    importance: dict[str, Array] = struct.field(default_factory=dict)
    anchors: dict[str, Array] = struct.field(default_factory=dict)
    masks: dict[str, Array] = struct.field(default_factory=dict)
    sparsity: dict[str, Array] = struct.field(default_factory=dict)


class NullTask(struct.PyTreeNode):
    """A finished task. Each dictionary maps a parameter's path to its value.

    Attributes:
        own: Its own copies of the norm layers.
        masks: The units that it uses.
        spectra: {name: {path: ()}}, on each layer's covariance after it.
    """

    own: dict[str, Array]
    masks: dict[str, Array]
    spectra: dict[str, dict[str, Array]]


class NullMemory(struct.PyTreeNode):
    """All finished tasks."""

    null: NullSpaces | None = None
    tasks: tuple[NullTask, ...] = ()


NULL_RECORDS = (NullPlan, NullTask, NullMemory)


def apply_masks(tree: PyTree, masks: Mapping[str, Array]) -> PyTree:
    """Sets the units that are masked out to zero."""
    leaves = leaves_by_path(tree)
    return replace_leaves(tree, {path: jnp.where(masks[path], leaves[path], 0) for path in masks})


def unit_norms(weights: Array) -> Array:
    """The norm of each slice along the last axis, with the zero subgradient at zero."""
    return optax.safe_norm(weights.reshape(-1, weights.shape[-1]), 0.0, axis=0)


def null_step(options: NullOptions) -> StepRule:
    """The optimizer sees raw gradients, and its update is projected. The plan is a `NullPlan`."""

    def penalty(plan: NullPlan, variables: Variables, step: Step) -> Array | float:
        weights = leaves_by_path(variables.params)
        held = (
            jnp.sum(f * (weights[p] - plan.anchors[p]) ** 2) for p, f in plan.importance.items()
        )
        thinned = (mu * jnp.sum(unit_norms(weights[p])) for p, mu in plan.sparsity.items())
        return sum(held) + sum(thinned)

    def constrained(
        optimizer: optax.GradientTransformation,
    ) -> optax.GradientTransformationExtraArgs:
        inner = with_extra_args(optimizer)

        def update(
            gradients: Variables, state: Any, variables: Variables, *, plan: NullPlan, **extra: Any
        ) -> tuple[Variables, Any]:
            updates, state = inner.update(gradients.params, state, variables.params, **extra)
            if plan.protected is not None:
                updates = project_tree(plan.protected, updates)
                updates = (
                    normalize_updates(plan.protected, updates) if options.normalize else updates
                )
            # Weight decay would take a pruned unit to zero, from where no later task could use it.
            return Variables(apply_masks(updates, plan.masks), gradients.extra), state

        return optax.GradientTransformationExtraArgs(
            lambda variables: init_constrained(inner, variables.params), update
        )

    return StepRule(
        effective_params=lambda plan, variables: apply_masks(variables.params, plan.masks),
        penalty=penalty,
        optimizer=constrained,
        freezes_statistics=lambda plan: options.norm_layers == "frozen" and bool(plan.protected),
    )


@functools.partial(jax.jit, static_argnames="batch_mean")
def _add_moments(
    moments: Moments | None, params: PyTree, key: Array, batch: Task, batch_mean: bool
) -> Moments:
    inputs = sharded(batch).augmented(key).inputs
    return update_moments(moments, batch.apply_fn, params, inputs, batch_mean=batch_mean)


@jax.jit
def _fisher(norms: dict[str, Array], params: PyTree, key: Array, batch: Task) -> Any:
    """The authors' estimate: a batch's squared gradient for its own predictions, times its size."""
    inputs = sharded(batch).augmented(key).inputs

    def loss(norms: dict[str, Array]) -> Array:
        outputs = batch.apply_fn(replace_leaves(params, norms), inputs)
        return batch.loss_fn(outputs, jnp.argmax(outputs, axis=-1))

    return jax.tree.map(
        lambda gradient: batch.size * gradient**2, replicated(jax.grad(loss)(norms))
    )


def _with_importance(
    plan: NullPlan,
    key: Array,
    params: PyTree,
    task: Task,
    norms: dict[str, Array],
    options: NullOptions,
) -> NullPlan:
    """Adds a task's EWC term. A sum of quadratics is one, so the plan does not grow."""
    batches = task.batches(key, options.moment_batch_size)
    fisher = functools.reduce(optax.tree.add, (_fisher(norms, params, *b) for b in batches))
    batch_count = math.ceil(task.size / options.moment_batch_size)
    importance, anchors = dict(plan.importance), dict(plan.anchors)
    for path, value in norms.items():
        new = options.ewc_weight * fisher[path] / batch_count
        importance[path] = importance.get(path, 0) + new
        share = jnp.where(importance[path] > 0, new / importance[path], 1)
        anchors[path] = optax.incremental_update(value, anchors.get(path, value), share)
    return plan.replace(importance=importance, anchors=anchors)


def finish_task(
    key: Array, state: MethodState, params: PyTree, task: Task, *, options: NullOptions
) -> MethodState:
    """Adds the task's covariance, as its own masked network sees it, and plans the next task."""
    memory: NullMemory = state.memory
    plan: NullPlan = state.plan
    masked, moments = apply_masks(params, plan.masks), None
    for batch in task.batches(key, options.moment_batch_size):
        moments = jax.block_until_ready(_add_moments(moments, masked, *batch, options.batch_mean))
    if moments is None:
        raise ValueError("The task has no examples.")
    null = find_null_spaces(
        moments, previous=memory.null, energy=options.energy, factor=options.factor
    )

    weights, protected = leaves_by_path(params), null.protected
    norms = {
        leaf.path: weights[leaf.path]
        for leaf in moments.layout.leaves
        if leaf.policy == Policy.FROZEN
    }
    if options.norm_layers != "frozen":
        planned = plan.protected.layout if plan.protected else None
        protected = protected.replace(
            layout=_with_free_norms(protected.layout, moments.layout, planned)
        )
    if options.norm_layers == "ewc" and options.ewc_weight and norms:
        plan = _with_importance(plan, key, masked, task, norms, options)
    spectra = {
        "covariance_ranks": null.covariance_ranks,
        "null_sizes": {path: space.width - space.rank for path, space in protected.layers.items()},
        "energy_released": null.energy_released,
    }
    # A copy, in case the user's step donates the weights.
    own = jax.tree.map(jnp.copy, norms) if options.norm_layers == "per_task" else {}
    return MethodState(
        NullMemory(null, (*memory.tasks, NullTask(own, plan.masks, spectra))),
        NullPlan(protected, plan.importance, plan.anchors),
    )


def _with_free_norms(joint: Layout, newest: Layout, planned: Layout | None) -> Layout:
    """Frees the frozen leaves, but for those that some task uses as a layer, and has no copy of."""
    held = {leaf.path for leaf in newest.leaves if leaf.policy == Policy.PROJECTED}
    held |= (
        {leaf.path for leaf in planned.leaves if leaf.policy != Policy.FREE} if planned else set()
    )
    return Layout(
        tuple(
            dataclasses.replace(leaf, policy=Policy.FREE)
            if leaf.policy == Policy.FROZEN and leaf.path not in held
            else leaf
            for leaf in joint.leaves
        )
    )


def finished_params(state: MethodState, params: PyTree, index: int) -> PyTree:
    """The shared weights, with a finished task's own norm layers and mask."""
    tasks = state.memory.tasks
    check_finished(index, len(tasks))
    return apply_masks(replace_leaves(params, tasks[index].own), tasks[index].masks)


def report_null_memory(state: MethodState) -> Report:
    """Stored bytes, and each layer's covariance rank and null space after each task."""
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
