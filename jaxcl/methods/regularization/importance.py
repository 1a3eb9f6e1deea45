"""EWC and MAS, which penalise changes to each parameter by its importance for old tasks."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxcl._utils.checks import check_count, check_interval
from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.pytrees import PyTree, leaves_by_path, tree_nbytes, within
from jaxcl.methods.base import Method, MethodState, Report, Step, StepRule, Task, Variables
from jaxcl.methods.chains import clipped, train_params
from jaxcl.methods.task_statistics import fold_batches

# (key, params, batch) -> the batch's part of the sum that is divided by the task's size.
Measure = Callable[[Array, PyTree, Task], PyTree]

# A logit below this masks a class out, and is not an output of the network.
_MASKED = -1e20


def _fisher(key: Array, params: PyTree, batch: Task) -> PyTree:
    gradients, _ = jax.grad(batch.training_loss, has_aux=True)(params, key)
    return jax.tree.map(lambda gradient: batch.size * gradient**2, gradients)


def ewc(*, weight: float = 1000.0, batch_size: int = 20, max_norm: float | None = 100.0) -> Method:
    """Penalises changes to each parameter by its Fisher information on the old tasks.

    From Kirkpatrick et al., "Overcoming Catastrophic Forgetting in Neural Networks" (2017), in the
    form that GPM's authors ran. A task's information F is the mean squared gradient of a batch's
    training loss, and the penalty is (λ / 2) Σ F ⊙ (θ − θ*)².

    Args:
        weight: λ, the weight of the penalty.
        batch_size: The size of those batches. At 1, F is the empirical Fisher information, which is
            about `batch_size` times larger.
        max_norm: The norm at which the gradient is clipped, or None.
    """
    check_interval("weight", weight, "[0, inf)")
    if max_norm is not None:
        check_interval("max_norm", max_norm, "(0, inf)")
    return _importance_method(
        _fisher, weight=weight / 2, batch_size=batch_size, averages=True, max_norm=max_norm
    )


def _sensitivity(key: Array, params: PyTree, batch: Task) -> PyTree:
    def squared_outputs(params: PyTree) -> Array:
        outputs = batch.apply_fn(params, batch.inputs)
        return optax.tree.sum(jax.tree.map(lambda y: jnp.where(y < _MASKED, 0, y) ** 2, outputs))

    return jax.tree.map(jnp.abs, jax.grad(squared_outputs)(params))


def mas(*, weight: float = 1.0, batch_size: int = 32) -> Method:
    """Penalises changes to each parameter by how much the old tasks' outputs depend on it.

    From Aljundi et al., "Memory Aware Synapses: Learning What (Not) to Forget" (ECCV 2018). Each
    task adds the mean of |∂‖outputs‖² / ∂θ| to Ω, and the penalty is λ Σ Ω ⊙ (θ − θ*)².

    Args:
        weight: λ, the weight of the penalty.
        batch_size: The examples whose gradients are summed before the absolute value is taken, as
            in the authors' code. At 1 this is the paper's formula.
    """
    check_interval("weight", weight, "[0, inf)")
    return _importance_method(
        _sensitivity, weight=weight, batch_size=batch_size, averages=False, max_norm=None
    )


class Anchors(struct.PyTreeNode):
    """The plan: the importances {path: Ω} and old values {path: θ*} of the trained parameters."""

    importance: dict[str, Array]
    values: dict[str, Array]


@functools.partial(jax.jit, static_argnames="measure", donate_argnames="total")
def add_importance(
    measure: Measure, params: PyTree, total: PyTree, key: Array, batch: Task
) -> PyTree:
    """Adds a batch's measure to `total` {path: sum}, for only the parameters that it has."""
    part = leaves_by_path(replicated(measure(key, params, sharded(batch))))
    return {path: total[path] + part[path] for path in total}


def weighted_distance(
    params: PyTree, anchors: Mapping[str, Array], importance: Mapping[str, Array]
) -> Array | float:
    """Computes Σ Ω ⊙ (θ − θ*)² over the parameters that have an importance Ω."""
    weights = leaves_by_path(params)
    return sum(jnp.sum(importance[p] * (weights[p] - anchors[p]) ** 2) for p in importance)


def _anchored(params: PyTree, task: Task) -> Anchors:
    """Returns anchors at these parameters, with zero importance."""
    statistics = task.statistics_paths(params)
    values = {path: leaf for path, leaf in leaves_by_path(params).items() if path not in statistics}
    # Squared gradients underflow in half precision.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.promote_types(x.dtype, "float32")), values)
    # A copy, in case the user's step donates the weights.
    return Anchors(zeros, jax.tree.map(jnp.copy, values))


def _importance_method(
    measure: Measure, *, weight: float, batch_size: int, averages: bool, max_norm: float | None
) -> Method:
    """Builds a method that adds weight · Σ Ω ⊙ (θ − θ*)² to the loss, with θ* from the last task.

    Args:
        measure: Gives a task's importance, in batches of `batch_size`.
        weight: The penalty's weight.
        batch_size: The size of those batches.
        averages: Whether Ω is the mean over the tasks, and not their sum.
        max_norm: The norm at which the gradient is clipped, if any.
    """
    check_count("batch_size", batch_size)

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        # A table of heads may have grown since the last task.
        return state.replace(plan=jax.tree.map(within, _anchored(params, task), state.plan))

    def penalty(plan: Anchors, variables: Variables, step: Step) -> Array | float:
        return weight * weighted_distance(variables.params, plan.values, plan.importance)

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        new = _anchored(params, task)
        add = functools.partial(add_importance, measure, params)
        total = fold_batches(add, new.importance, key, task, batch_size)
        share = 1 / (state.memory + 1) if averages else 1
        old = optax.tree.scale(1 - share if averages else 1, state.plan.importance)
        importance = optax.tree.add_scale(old, share / task.size, total)
        return MethodState(state.memory + 1, new.replace(importance=importance))

    return Method(
        # The memory is the number of finished tasks.
        init=lambda params, task: MethodState(0, _anchored(params, task)),
        before_task=before_task,
        step=StepRule(
            penalty=penalty, optimizer=lambda inner: train_params(clipped(inner, max_norm))
        ),
        after_task=after_task,
        report=lambda state: Report(0, tree_nbytes(state.plan), {}),
        records=(Anchors,),
    )
