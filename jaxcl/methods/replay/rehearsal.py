"""What the methods that keep old examples share.

They score a stored example with the current task's `apply_fn`. So all tasks need the same one,
which reads any task's index from its inputs.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxcl._utils.checks import check_count
from jaxcl._utils.pytrees import PyTree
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
from jaxcl.methods.replay.buffer import Buffer, share_with

_WITNESSES = 32


class Replay(struct.PyTreeNode):
    """The plan.

    Attributes:
        buffer: The stored examples.
        offered: (), the number of examples that a reservoir has seen.
        finished: The number of finished tasks.
    """

    buffer: Buffer
    offered: Array
    finished: int = struct.field(pytree_node=False, default=0)


def replay_key(step: Step) -> Array:
    """A key apart from those that the step's own loss splits off."""
    return jax.random.split(step.key, 3)[2]


@jax.jit
def _newest_loss(plan: Replay, params: PyTree, like: Task) -> Array:
    """The loss of some stored examples of the newest task that has any."""
    among = plan.buffer.owners == jnp.max(plan.buffer.owners)
    return plan.buffer.draw(jax.random.key(0), like, _WITNESSES, among=among).loss(params)


def replay_method(
    step: StepRule, store: Callable[[Array, Replay, Task], Buffer], *, capacity: int
) -> Method:
    """A method that keeps `store(key, plan, task)` after each task.

    Its memory is the loss of some stored examples, by which it notices another `apply_fn`.
    """
    check_count("capacity", capacity)

    def init(params: PyTree, task: Task) -> MethodState:
        return MethodState(plan=Replay(Buffer.empty(task, capacity), jnp.int32(0)))

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        example = task.take(np.arange(1))
        state = state.replace(plan=state.plan.replace(buffer=state.plan.buffer.admitting(example)))
        if state.memory is not None:
            loss = _newest_loss(state.plan, params, example)
            if not np.isclose(loss, state.memory, rtol=0.01, atol=1e-4):
                warnings.warn(
                    f"The stored examples had a loss of {state.memory:.3g} under their own task's "
                    f"apply_fn, and have {loss:.3g} under this one's. Replay protects nothing "
                    "unless all tasks share an apply_fn that reads the task from its inputs.",
                    stacklevel=2,
                )
        return state

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        plan: Replay = state.plan
        plan = plan.replace(buffer=store(key, plan, task), finished=plan.finished + 1)
        return MethodState(float(_newest_loss(plan, params, task.take(np.arange(1)))), plan)

    return Method(
        init=init,
        before_task=before_task,
        step=step,
        after_task=after_task,
        report=lambda state: Report(0, state.plan.buffer.nbytes, {}),
        records=(Replay, Buffer),
    )


def loss_and_gradient(key: Array, params: PyTree, batch: Task) -> tuple[Array, PyTree]:
    """In training mode. The batch leaves the running statistics as they are."""
    (loss, _), gradient = jax.value_and_grad(batch.training_loss, has_aux=True)(params, key)
    return loss, gradient


def surgery_method(
    surgery: optax.GradientTransformationExtraArgs,
    arguments: Callable[[Array, Replay, PyTree, Task], dict[str, PyTree]],
    *,
    capacity: int,
) -> Method:
    """Stores equal shares of all tasks, and from the second passes each gradient through `surgery`.

    That takes `arguments(key, plan, params, batch)`, and has no state.
    """

    def wrap(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        inner = on_params(optimizer)

        def update(
            gradients: Variables,
            state: optax.OptState,
            variables: Variables,
            *,
            plan: Replay,
            step: Step,
            **extra: Any,
        ) -> tuple[Variables, optax.OptState]:
            if plan.finished:
                given = arguments(replay_key(step), plan, variables.params, step.batch)
                turned, _ = surgery.update(gradients.params, optax.EmptyState(), **given, **extra)
                gradients = gradients._replace(params=turned)
            return inner.update(gradients, state, variables, **extra)

        return optax.GradientTransformationExtraArgs(inner.init, update)

    def store(key: Array, plan: Replay, task: Task) -> Buffer:
        return share_with(plan.buffer, key, task, owner=plan.finished)

    method = replay_method(StepRule(optimizer=wrap), store, capacity=capacity)

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        if state.plan.finished >= capacity:
            raise ValueError(f"capacity={capacity} leaves no example for one more task.")
        return method.before_task(key, state, params, task)

    return method._replace(before_task=before_task)


def one_reference(batch_size: int) -> Callable[[Array, Replay, PyTree, Task], dict[str, PyTree]]:
    """The `arguments` of A-GEM and MEGA: the loss and gradient of a batch of all old tasks."""
    check_count("batch_size", batch_size)

    def arguments(key: Array, plan: Replay, params: PyTree, like: Task) -> dict[str, PyTree]:
        draw_key, model_key = jax.random.split(key)
        count = min(batch_size, len(plan.buffer.owners))
        batch = plan.buffer.draw(draw_key, like, count, among=plan.buffer.is_filled)
        loss, gradient = loss_and_gradient(model_key, params, batch)
        return {"reference": gradient, "reference_value": loss}

    return arguments
