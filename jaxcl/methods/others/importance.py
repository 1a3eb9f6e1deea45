"""What EWC and MAS share: a penalty that holds each parameter by its importance."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxcl._utils.checks import check_count
from jaxcl._utils.devices import replicated, sharded
from jaxcl._utils.pytrees import PyTree, leaves_by_path, tree_nbytes, within
from jaxcl.methods.base import (
    Method,
    MethodState,
    Report,
    Step,
    StepRule,
    Task,
    Variables,
    on_params,
)
from jaxcl.transforms.gradient_projection import with_extra_args

# (key, params, batch) -> the batch's part of the sum that is divided by the task's size.
Measure = Callable[[Array, PyTree, Task], PyTree]


class Anchors(struct.PyTreeNode):
    """The plan: {path: Ω} and {path: θ*}. Running statistics are not among them."""

    importance: dict[str, Array]
    values: dict[str, Array]


@functools.partial(jax.jit, static_argnames="measure", donate_argnames="total")
def _add(total: PyTree, key: Array, params: PyTree, batch: Task, measure: Measure) -> PyTree:
    part = leaves_by_path(replicated(measure(key, params, sharded(batch))))
    return {path: total[path] + part[path] for path in total}


def _anchored(params: PyTree, task: Task) -> Anchors:
    """At these parameters, with no importance."""
    statistics = task.statistics_paths(params)
    values = {path: leaf for path, leaf in leaves_by_path(params).items() if path not in statistics}
    # A copy, in case the user's step donates the weights.
    return Anchors(optax.tree.zeros_like(values, jnp.float32), jax.tree.map(jnp.copy, values))


def importance_method(
    measure: Measure, *, weight: float, batch_size: int, averages: bool, max_norm: float | None
) -> Method:
    """Adds weight · Σ Ω ⊙ (θ − θ*)² to the loss, with θ* from the end of the last task.

    Args:
        measure: Gives a task's importance, in batches of `batch_size`.
        weight: The penalty's weight.
        batch_size: The size of those batches.
        averages: Whether Ω is the mean over the tasks, and not their sum.
        max_norm: The norm at which the gradient is clipped, if any.
    """
    check_count("batch_size", batch_size)

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        """A table of heads may have grown."""
        return state.replace(plan=jax.tree.map(within, _anchored(params, task), state.plan))

    def penalty(plan: Anchors, variables: Variables, step: Step) -> Array | float:
        weights = leaves_by_path(variables.params)
        return weight * sum(
            jnp.sum(importance * (weights[path] - plan.values[path]) ** 2)
            for path, importance in plan.importance.items()
        )

    def clipped(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        clipping = optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()
        return on_params(optax.chain(clipping, with_extra_args(optimizer)))

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        new = _anchored(params, task)
        total = new.importance
        for batch_key, batch in task.batches(key, batch_size):
            total = jax.block_until_ready(_add(total, batch_key, params, batch, measure))
        share = 1 / (state.memory + 1) if averages else 1
        old = optax.tree.scale(1 - share if averages else 1, state.plan.importance)
        importance = optax.tree.add_scale(old, share / task.size, total)
        return MethodState(state.memory + 1, new.replace(importance=importance))

    return Method(
        # The memory is the number of finished tasks.
        init=lambda params, task: MethodState(0, _anchored(params, task)),
        before_task=before_task,
        step=StepRule(penalty=penalty, optimizer=clipped),
        after_task=after_task,
        report=lambda state: Report(0, tree_nbytes(state.plan), {}),
        records=(Anchors,),
    )
