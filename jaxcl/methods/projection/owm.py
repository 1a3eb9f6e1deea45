"""Orthogonal Weights Modification (OWM), which learns a projector while it trains."""

from typing import Any

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._utils.checks import PerLayer, check_count, check_interval, check_layers
from jaxcl._utils.pytrees import PyTree, tree_nbytes
from jaxcl.methods.base import Method, MethodState, Report, Step, StepRule, Task, Variables
from jaxcl.methods.chains import clipped, train_params
from jaxcl.methods.task_statistics import freeze_all_but_layers, task_layout
from jaxcl.transforms.gradient_projection import project_gradients
from jaxcl.transforms.inverse_moments import absorb_batch, identities, multiply_layers


class Projectors(struct.PyTreeNode):
    """OWM's plan.

    Attributes:
        inverses: {path: P}, each layer's projector.
        held: The old tasks' protection of the parameters that have no P.
        epochs: (), the epochs of the task so far, as a fraction.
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
    check_layers(check_interval, "alpha", alpha, "(0, inf)")
    check_count("annealing_epochs", annealing_epochs, minimum=0)
    if max_norm is not None:
        check_interval("max_norm", max_norm, "(0, inf)")

    def init(params: PyTree, task: Task) -> MethodState:
        task_layout(params, task, alpha=alpha)
        return MethodState(plan=Projectors({}, None, jnp.float32(0), jnp.float32(task.size)))

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        inverses = identities(task_layout(params, task)) | state.plan.inverses
        plan = Projectors(inverses, state.plan.held, jnp.float32(0), jnp.float32(task.size))
        return MethodState(plan=plan)

    def before_step(plan: Projectors, variables: Variables, step: Step) -> tuple[Projectors, Step]:
        batch = step.batch
        alphas = task_layout(variables.params, batch).per_layer("alpha", alpha)
        if annealing_epochs:
            power = jnp.minimum(plan.epochs / annealing_epochs, 1)
            alphas = {path: value**power for path, value in alphas.items()}
        inverses, _ = absorb_batch(
            plan.inverses, batch.apply_fn, variables.params, batch.inputs, alpha=alphas
        )
        return plan.replace(inverses=inverses, epochs=plan.epochs + batch.size / plan.size), step

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        frozen = freeze_all_but_layers(state.plan.held, params, task)
        return MethodState(plan=state.plan.replace(held=frozen))

    return Method(
        init=init,
        before_task=before_task,
        step=StepRule(
            before_step=before_step,
            optimizer=lambda inner: train_params(clipped(inner, max_norm), _projected),
            freezes_statistics=lambda plan: plan.held is not None,
        ),
        after_task=after_task,
        report=lambda state: Report(0, tree_nbytes(state.plan.inverses), {}),
        records=(Projectors,),
    )


def _projected(
    optimizer: optax.GradientTransformation,
    *,
    params: PyTree,
    plan: Projectors,
    step: Step,
    **_: Any,
) -> optax.GradientTransformation:
    layout, freezing = task_layout(params, step.batch), optax.identity()
    if plan.held is not None:
        # Weight decay reaches an old head too, so the old tasks' layers are multiplied as well.
        layout = plan.held.layout.tightened(layout.leaves)
        freezing = project_gradients(plan.held, stateless=True)
    product = optax.stateless(lambda updates, _: multiply_layers(layout, plan.inverses, updates))
    return optax.chain(optimizer, freezing, product)
