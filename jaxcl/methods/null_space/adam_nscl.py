"""Adam-NSCL, which trains in the null space of the old tasks' input covariance."""

import functools
import math

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._protection.projection.null_rule import check_null_rule
from jaxcl._utils.checks import check_choice, check_count, check_interval
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, MethodState, Step, StepRule, Task, Variables
from jaxcl.methods.chains import train_params
from jaxcl.methods.merging import with_merging
from jaxcl.methods.null_space import null_step
from jaxcl.methods.null_space.null_step import NullMemory, NullPlan, NullTask
from jaxcl.methods.regularization.importance import add_importance, weighted_distance
from jaxcl.methods.task_statistics import fold_batches, task_layout


def adam_nscl(
    *,
    energy: float | None = None,
    factor: float | None = None,
    normalize: bool = False,
    batch_mean: bool = False,
    moment_batch_size: int = 32,
    norm_layers: str = "frozen",
    ewc_weight: float = 100.0,
    stages: int = 1,
    max_rank: int | None = None,
    merge: bool = False,
) -> Method:
    """Projects the optimizer's update onto the null space of the old tasks' layer inputs.

    From Wang et al., "Training Networks in Null Space of Feature Covariance for Continual Learning"
    (CVPR 2021). The defaults are a true projection; the authors' code has `factor=10`,
    `normalize=True`, `batch_mean=True` and `norm_layers="ewc"`.

    Args:
        energy: The share of the input energy to protect, as in `null_spaces`.
        factor: The papers' rule for the null space instead, as in `null_spaces`.
        normalize: Whether each layer's update is divided by the root of its null space's size.
        batch_mean: Whether the covariance is that of each batch's mean input. That is much cheaper,
            but protects only what the means span.
        moment_batch_size: The size of those batches.
        norm_layers: What happens to biases, norm scales and running statistics after the first
            task, since they cannot be projected. They are "frozen", kept "per_task", or shared
            under an "ewc" penalty, which needs logits and does not protect running statistics.
        ewc_weight: The weight of that penalty.
        stages: How often each task is trained. Two give LRFR's epochs without its pruning.
        max_rank: The most directions that a layer protects. It fixes all shapes, as in `gpm`.
        merge: As in `gpm`.
    """
    check_count("stages", stages)
    check_interval("ewc_weight", ewc_weight, "[0, inf)")
    check_null_rule(energy, factor, max_rank)
    check_count("moment_batch_size", moment_batch_size)
    check_choice("norm_layers", norm_layers, ("frozen", "per_task", "ewc"))

    def init(params: PyTree, task: Task) -> MethodState:
        task_layout(params, task)
        return MethodState(NullMemory(), NullPlan())

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        moments = null_step.task_moments(
            key, params, task, batch_size=moment_batch_size, batch_mean=batch_mean
        )
        values = null_step.unprojected_params(moments.layout, params)
        if norm_layers == "ewc" and ewc_weight and values:
            add = functools.partial(add_importance, _predicted_fisher, params)
            total = fold_batches(add, optax.tree.zeros_like(values), key, task, moment_batch_size)
            count = math.ceil(task.size / moment_batch_size)
            importance = {path: ewc_weight * total[path] / count for path in values}
            state = state.replace(plan=_add_ewc_term(state.plan, importance, values))
        rule = {"energy": energy, "factor": factor, "max_rank": max_rank}
        return null_step.finish_task(state, moments, params, norm_layers=norm_layers, **rule)

    chain = functools.partial(null_step.in_null_space, normalize=normalize)
    method = Method(
        init=init,
        later_stages=(Method().before_task,) * (stages - 1),
        step=StepRule(
            penalty=_ewc_penalty,
            optimizer=functools.partial(train_params, wrap=chain, projects_updates=True),
            freezes_statistics=lambda plan: norm_layers == "frozen" and plan.protected is not None,
        ),
        after_task=after_task,
        task_params=null_step.with_own_params,
        needs_task_id=norm_layers == "per_task",
        report=null_step.report_null_memory,
        records=(NullPlan, NullTask, NullMemory),
    )
    return with_merging(method) if merge else method


def _ewc_penalty(plan: NullPlan, variables: Variables, step: Step) -> Array | float:
    return weighted_distance(variables.params, plan.anchors, plan.importance)


def _predicted_fisher(key: Array, params: PyTree, batch: Task) -> PyTree:
    """Computes a batch's Fisher information, as the authors do, from its own predictions."""
    inputs = batch.augmented(key).inputs

    def loss(params: PyTree) -> Array:
        outputs = batch.apply_fn(params, inputs)
        return batch.loss_fn(outputs, jnp.argmax(outputs, axis=-1))

    return jax.tree.map(lambda gradient: batch.size * gradient**2, jax.grad(loss)(params))


def _add_ewc_term(plan: NullPlan, new: dict[str, Array], values: dict[str, Array]) -> NullPlan:
    """Adds a task's EWC term. A sum of quadratics is one quadratic, so the plan does not grow."""
    importance, anchors = dict(plan.importance), dict(plan.anchors)
    for path, value in values.items():
        importance[path] = importance.get(path, 0) + new[path]
        share = jnp.where(importance[path] > 0, new[path] / importance[path], 1)
        anchors[path] = optax.incremental_update(value, anchors.get(path, value), share)
    return plan.replace(importance=importance, anchors=anchors)
