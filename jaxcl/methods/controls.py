"""The lower and upper bounds: plain fine-tuning, joint training, and one network for each task."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves, tree_nbytes, within
from jaxcl.methods.base import Method, MethodState, Report, StepRule, Task, Variables, finished_task
from jaxcl.transforms.constraint import with_extra_args


def finetune() -> Method:
    """Trains on each task in turn with no protection, which is the lower baseline."""
    return Method()


def multitask() -> Method:
    """Trains one network on the shuffled examples of all tasks at once, as an upper baseline."""
    return Method(is_joint=True)


def _network(plan: None, variables: Variables) -> PyTree:
    """Returns the task's network. Steps write only its running statistics to the parameters."""
    return replace_leaves(variables.params, variables.extra)


def _optimizer(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Shows the optimizer the task's network in the model's tree, for which it may hold a mask."""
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
        network = finished_task(state.memory, index)
        return replace_leaves(params, jax.tree.map(within, leaves_by_path(params), network))

    def report(state: MethodState) -> Report:
        # The first task's network counts as the model. The initial one serves only to learn.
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
