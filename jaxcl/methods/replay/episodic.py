"""GEM, A-GEM and MEGA, which correct each gradient with the gradients of stored examples."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl import transforms
from jaxcl._utils.checks import check_choice, check_count
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods.base import Method, MethodState, Step, StepRule, Task
from jaxcl.methods.chains import train_params
from jaxcl.methods.replay.buffer import Buffer, share_with
from jaxcl.methods.replay.rehearsal import Replay, replay_key, replay_method

_MEGA_RULES = {"add": transforms.add_reference, "turn": transforms.turn_to_reference}


def gem(*, capacity: int = 1000, batch_size: int = 256, margin: float = 0.5) -> Method:
    """Projects each gradient so that it raises the loss of no old task's stored examples.

    A step takes one more gradient for every old task. From Lopez-Paz and Ranzato, "Gradient
    Episodic Memory for Continual Learning" (NeurIPS 2017).

    Args:
        capacity: The number of stored examples, of which each task has an equal share.
        batch_size: The most examples that each step draws of each task. The paper takes all.
        margin: The least weight of each old gradient, when the new one is projected.
    """
    return _episodic_method(
        transforms.project_to_cone(margin=margin), _per_task_references, capacity, batch_size
    )


def agem(*, capacity: int = 1000, batch_size: int = 256) -> Method:
    """Removes the part of each gradient that would raise the loss of a batch of stored examples.

    From Chaudhry et al., "Efficient Lifelong Learning with A-GEM" (ICLR 2019).

    Args:
        capacity: The number of stored examples, of which each task has an equal share.
        batch_size: How many of them each step draws.
    """
    return _episodic_method(
        transforms.project_to_half_space(), _one_reference, capacity, batch_size
    )


def mega(*, capacity: int = 1000, batch_size: int = 256, rule: str = "turn") -> Method:
    """Mixes each gradient with that of stored examples, by the ratio of their losses.

    From Guo et al., "Improved Schemes for Episodic Memory-based Lifelong Learning" (NeurIPS 2020).

    Args:
        capacity: The number of stored examples, of which each task has an equal share.
        batch_size: How many of them each step draws.
        rule: "add" for MEGA-I, or "turn" for MEGA-II.
    """
    check_choice("rule", rule, _MEGA_RULES)
    return _episodic_method(_MEGA_RULES[rule](), _one_reference, capacity, batch_size)


def _reference(
    key: Array, buffer: Buffer, params: PyTree, like: Task, count: int, among: Array
) -> tuple[Array, PyTree]:
    """Computes the training loss and gradient of stored examples, leaving running statistics."""
    draw_key, model_key = jax.random.split(key)
    batch = buffer.draw(draw_key, like, count, among=among)
    (loss, _), gradient = jax.value_and_grad(batch.training_loss, has_aux=True)(params, model_key)
    return loss, gradient


def _one_reference(plan: Replay, params: PyTree, step: Step, batch_size: int) -> dict[str, PyTree]:
    """Measures one batch that is drawn from all old tasks."""
    buffer, count = plan.buffer, min(batch_size, len(plan.buffer.owners))
    loss, gradient = _reference(
        replay_key(step), buffer, params, step.batch, count, buffer.is_filled
    )
    return {"reference": gradient, "reference_value": loss}


def _per_task_references(
    plan: Replay, params: PyTree, step: Step, batch_size: int
) -> dict[str, PyTree]:
    """Measures one batch of each old task."""
    buffer, count = plan.buffer, min(batch_size, len(plan.buffer.owners) // plan.finished)

    def gradient(owner: Array) -> PyTree:
        key = jax.random.fold_in(replay_key(step), owner)
        return _reference(key, buffer, params, step.batch, count, buffer.owners == owner)[1]

    return {"references": jax.lax.map(gradient, jnp.arange(plan.finished))}


def _episodic_method(
    correction: optax.GradientTransformationExtraArgs,
    measure: Callable[[Replay, PyTree, Step, int], dict[str, PyTree]],
    capacity: int,
    batch_size: int,
) -> Method:
    """Stores equal shares of all tasks, and chains `correction` with what `measure` gives."""
    check_count("batch_size", batch_size)

    def corrected(
        optimizer: optax.GradientTransformation,
        *,
        params: PyTree,
        plan: Replay,
        step: Step,
        **_: Any,
    ) -> optax.GradientTransformation:
        if not plan.finished:
            return optimizer
        update = functools.partial(correction.update, **measure(plan, params, step, batch_size))
        return optax.chain(
            optax.GradientTransformationExtraArgs(correction.init, update), optimizer
        )

    step = StepRule(optimizer=functools.partial(train_params, wrap=corrected))
    method = replay_method(step, capacity=capacity)

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        if state.plan.finished >= capacity:
            raise InputError(f"capacity={capacity} leaves no example for one more task.")
        return method.before_task(key, state, params, task)

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        buffer = share_with(state.plan.buffer, key, task, owner=state.plan.finished)
        plan = state.plan.replace(buffer=buffer)
        return method.after_task(key, state.replace(plan=plan), params, task)

    return method._replace(before_task=before_task, after_task=after_task)
