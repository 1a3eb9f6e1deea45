"""One network for each task."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves, tree_nbytes, within
from jaxcl.methods.base import (
    Method,
    MethodState,
    Report,
    StepRule,
    Task,
    Variables,
    check_finished,
)
from jaxcl.transforms.gradient_projection import with_extra_args


def _network(plan: None, variables: Variables) -> PyTree:
    """The extra leaves are all but the running statistics, which steps write to the parameters."""
    return replace_leaves(variables.params, variables.extra)


def _optimizer(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """It is shown the task's network in the model's own tree, for which it may hold a mask."""
    inner = with_extra_args(optimizer)

    def update(
        gradients: Variables, state: optax.OptState, variables: Variables, **extra_args: Any
    ) -> tuple[Variables, optax.OptState]:
        updates, state = inner.update(
            _network(None, gradients), state, _network(None, variables), **extra_args
        )
        own = {
            path: leaf for path, leaf in leaves_by_path(updates).items() if path in variables.extra
        }
        return Variables(optax.tree.zeros_like(gradients.params), own), state

    return optax.GradientTransformationExtraArgs(
        lambda start: inner.init(_network(None, start)), update
    )


def separate() -> Method:
    """Trains a copy of the initial network for each task, and so neither forgets nor transfers."""

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        leaves, statistics = leaves_by_path(params), task.statistics_paths(params)
        own = {path: jnp.copy(leaf) for path, leaf in leaves.items() if path not in statistics}
        return state.replace(extra=own)

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        network = jax.tree.map(jnp.copy, leaves_by_path(params) | state.extra)
        return MethodState((*state.memory, network))

    def task_params(state: MethodState, params: PyTree, index: int) -> PyTree:
        check_finished(index, len(state.memory))
        return replace_leaves(
            params, jax.tree.map(within, leaves_by_path(params), state.memory[index])
        )

    def report(state: MethodState) -> Report:
        """The first task's network stands for the model. The initial one serves only to learn."""
        return Report(tree_nbytes(state.memory[1:]), tree_nbytes(state.memory[:1]), {})

    return Method(
        init=lambda params, task: MethodState(memory=()),
        before_task=before_task,
        step=StepRule(effective_params=_network, optimizer=_optimizer),
        after_task=after_task,
        task_params=task_params,
        needs_task_id=True,
        report=report,
    )
