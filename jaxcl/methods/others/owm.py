"""Orthogonal Weights Modification."""

from typing import Any

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxcl._protection.protected_spaces import Subspaces
from jaxcl._tracing.layout import Layout
from jaxcl._utils.checks import PerLayer, check_count, check_interval
from jaxcl._utils.pytrees import PyTree, tree_nbytes
from jaxcl.methods.base import Method, MethodState, Report, Step, StepRule, Task, Variables
from jaxcl.methods.measuring import hold_all_but_layers, task_layout
from jaxcl.transforms.gradient_projection import project_tree, with_extra_args
from jaxcl.transforms.inverse_moments import absorb_batch, check_alpha, identities, multiply_layers


class Projectors(struct.PyTreeNode):
    """OWM's plan.

    Attributes:
        inverses: {path: P}.
        held: What the old tasks hold of the parameters that have no P.
        epochs: (), how much of the task has been trained.
        size: (), the number of its examples.
    """

    inverses: dict[str, Array]
    held: Subspaces | None
    epochs: Array
    size: Array


def owm(
    *, alpha: PerLayer[float] = 1.0, annealing_epochs: int = 0, max_norm: float | None = None
) -> Method:
    """Multiplies each update by a projector that shrinks along every batch's mean input.

    From Zeng et al., "Continual Learning of Context-dependent Processing in Neural Networks"
    (2019). Biases and norm layers are frozen after the first task.

    Args:
        alpha: α, as in `jaxcl.transforms.scale_by_inverse_moments`.
        annealing_epochs: If positive, each task takes αᵖ, with p from 0 to 1 over so many epochs.
        max_norm: The norm at which the gradient is clipped, if any.
    """
    check_alpha(alpha)
    check_count("annealing_epochs", annealing_epochs, minimum=0)
    if max_norm is not None:
        check_interval("max_norm", max_norm, "(0, inf)")

    def init(params: PyTree, task: Task) -> MethodState:
        task_layout(params, task).per_layer("alpha", alpha)
        return MethodState(plan=Projectors({}, None, jnp.float32(0), jnp.float32(task.size)))

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        inverses = identities(task_layout(params, task)) | state.plan.inverses
        plan = Projectors(inverses, state.plan.held, jnp.float32(0), jnp.float32(task.size))
        return MethodState(plan=plan)

    def before_step(plan: Projectors, variables: Variables, step: Step) -> tuple[Projectors, Step]:
        batch, alphas = step.batch, _layout(variables, step).per_layer("alpha", alpha)
        if annealing_epochs:
            power = jnp.minimum(plan.epochs / annealing_epochs, 1)
            alphas = {path: value**power for path, value in alphas.items()}
        inverses, _ = absorb_batch(
            plan.inverses, batch.apply_fn, variables.params, batch.inputs, alpha=alphas
        )
        return plan.replace(inverses=inverses, epochs=plan.epochs + batch.size / plan.size), step

    def modified(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        clipping = optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()
        inner = optax.chain(clipping, with_extra_args(optimizer))

        def update(
            gradients: Variables,
            state: optax.OptState,
            variables: Variables,
            *,
            plan: Projectors,
            step: Step,
            **extra: Any,
        ) -> tuple[Variables, optax.OptState]:
            updates, state = inner.update(gradients.params, state, variables.params, **extra)
            layout = _layout(variables, step)
            if plan.held is not None:
                # Weight decay reaches an old head too.
                layout = plan.held.layout.tightened(layout.leaves)
                updates = project_tree(plan.held, updates)
            return Variables(multiply_layers(layout, plan.inverses, updates), None), state

        return optax.GradientTransformationExtraArgs(lambda start: inner.init(start.params), update)

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        held = hold_all_but_layers(state.plan.held, params, task)
        return MethodState(plan=state.plan.replace(held=held))

    return Method(
        init=init,
        before_task=before_task,
        step=StepRule(
            before_step=before_step,
            optimizer=modified,
            freezes_statistics=lambda plan: plan.held is not None,
        ),
        after_task=after_task,
        report=lambda state: Report(0, tree_nbytes(state.plan.inverses), {}),
        records=(Projectors,),
    )


def _layout(variables: Variables, step: Step) -> Layout:
    return task_layout(variables.params, step.batch)
