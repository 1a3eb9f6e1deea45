"""Hard Attention to the Task (HAT), which gives each task its own gates on the hidden units."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._utils.checks import check_interval
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves, tree_nbytes
from jaxcl.errors import InputError
from jaxcl.methods.base import (
    Method,
    MethodState,
    Report,
    Step,
    StepRule,
    Task,
    Variables,
    finished_task,
)
from jaxcl.methods.masking.gating import Link, apply_gates, find_chain, update_masks
from jaxcl.methods.task_statistics import freeze_all_but_layers
from jaxcl.subspaces.linalg import divide_or_zero
from jaxcl.transforms.constraint import with_extra_args
from jaxcl.transforms.gradient_projection import project_gradients

# The authors' limits on an embedding, on the argument of cosh, and on the gradient's norm.
_MAX_EMBEDDING, _MAX_ARGUMENT, _MAX_NORM = 6.0, 50.0, 1e4


class Gated(struct.PyTreeNode):
    """A finished task: its hidden layers, and {layer: gates (units,)}."""

    chain: tuple[Link, ...] = struct.field(pytree_node=False)
    gates: dict[str, Array]


class Attention(struct.PyTreeNode):
    """HAT's plan. Its extra leaves are the embeddings {layer: e (units,)}.

    Attributes:
        chain: The hidden layers.
        used: {layer: ā}, the largest gate of any old task.
        held: The old tasks' protection of the parameters outside the chain.
        slope: (), s in this step's gates sigmoid(s e).
        seen: (), the examples of this epoch so far.
        size: (), the number of examples in the task.
    """

    chain: tuple[Link, ...] = struct.field(pytree_node=False)
    used: dict[str, Array]
    held: Subspaces | None
    slope: Array
    seen: Array
    size: Array


def _gates(embeddings: dict[str, Array], slope: Array | float) -> dict[str, Array]:
    return jax.tree.map(lambda embedding: jax.nn.sigmoid(slope * embedding), embeddings)


def _mask_updates(plan: Attention, updates: PyTree) -> PyTree:
    """Scales the chain's updates by their masks, and freezes all else that old tasks use."""
    if plan.held is None:
        return updates
    masks, leaves = update_masks(plan.chain, plan.used, updates), leaves_by_path(updates)
    layers, head = plan.held.layout.layers, plan.chain[-1].reader
    if head not in layers:
        # The task has its own head, or its own row in a table of them.
        del masks[head]
    masks |= {path: jnp.zeros(()) for path in layers.keys() - masks.keys()}
    masked = {
        path: (mask * leaves[path]).astype(leaves[path].dtype) for path, mask in masks.items()
    }
    updates, _ = project_gradients(plan.held, stateless=True).update(updates, optax.EmptyState())
    return replace_leaves(updates, masked)


def hat(*, max_slope: float = 400.0, sparsity: float = 0.75) -> Method:
    """Learns a gate on every hidden unit for each task, and freezes the weights between open ones.

    From Serrà et al., "Overcoming Catastrophic Forgetting with Hard Attention to the Task" (ICML
    2018). The model must be a plain chain of layers, which is checked before training.

    Args:
        max_slope: s_max. In each epoch the gates' slope rises from its inverse to it.
        sparsity: c, the weight of the penalty on the share of the free units that a task opens.
    """
    check_interval("max_slope", max_slope, "[1, inf)")
    check_interval("sparsity", sparsity, "[0, inf)")

    def init(params: PyTree, task: Task) -> MethodState:
        zero = jnp.int32(0)
        return MethodState((), Attention(find_chain(params, task), {}, None, zero, zero, zero))

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        chain, old = find_chain(params, task), state.plan
        fed = {link.reader: link.layer for learnt in state.memory for link in learnt.chain}
        for link in chain if old.held else ():
            if link.reader in old.held.layout.layers and fed.get(link.reader) != link.layer:
                raise InputError(
                    f"hat cannot protect {link.reader!r}: this task feeds it from {link.layer!r}, "
                    "and earlier tasks did not."
                )
        unused = {link.layer: jnp.zeros(link.units) for link in chain}
        counts = jnp.int32(0), jnp.int32(task.size)
        plan = Attention(chain, unused | old.used, old.held, jnp.float32(max_slope), *counts)
        return MethodState(state.memory, plan, optax.tree.random_like(key, unused))

    def before_step(plan: Attention, variables: Variables, step: Step) -> tuple[Attention, Step]:
        last = plan.size - step.batch.size
        progress = jnp.where(plan.seen < last, plan.seen / jnp.maximum(last, 1), 1)
        slope = 1 / max_slope + (max_slope - 1 / max_slope) * progress
        return plan.replace(slope=slope, seen=(plan.seen + step.batch.size) % plan.size), step

    def penalty(plan: Attention, variables: Variables, step: Step) -> Array:
        gates = _gates(variables.extra, plan.slope)
        free = {path: 1 - plan.used[path] for path in gates}
        opened = optax.tree.sum(optax.tree.mul(gates, free))
        return sparsity * divide_or_zero(opened, optax.tree.sum(free))

    def wrap(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        inner = with_extra_args(optimizer)

        def update(
            gradients: Variables,
            state: Variables,
            variables: Variables,
            *,
            plan: Attention,
            **extra: Any,
        ) -> tuple[Variables, Variables]:
            def compensated(gradient: Array, embedding: Array) -> Array:
                argument = jnp.clip(plan.slope * embedding, -_MAX_ARGUMENT, _MAX_ARGUMENT)
                ratio = (jnp.cosh(argument) + 1) / (jnp.cosh(embedding) + 1)
                return gradient * ratio * (max_slope / plan.slope)

            def bounded(step: Array, embedding: Array) -> Array:
                return jnp.clip(embedding + step, -_MAX_EMBEDDING, _MAX_EMBEDDING) - embedding

            embeddings = variables.extra
            gradients = gradients._replace(
                extra=jax.tree.map(compensated, gradients.extra, embeddings)
            )
            gradients, _ = optax.clip_by_global_norm(_MAX_NORM).update(
                gradients, optax.EmptyState()
            )
            (updates, params_state), (steps, extra_state) = (
                inner.update(*part, **extra)
                for part in zip(gradients, state, variables, strict=True)
            )
            updates = Variables(
                _mask_updates(plan, updates), jax.tree.map(bounded, steps, embeddings)
            )
            return updates, Variables(params_state, extra_state)

        return optax.GradientTransformationExtraArgs(
            lambda variables: Variables(*map(inner.init, variables)), update
        )

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        plan, gates = state.plan, _gates(state.extra, max_slope)
        used = plan.used | {path: jnp.maximum(plan.used[path], gates[path]) for path in gates}
        plan = plan.replace(used=used, held=freeze_all_but_layers(plan.held, params, task))
        return MethodState((*state.memory, Gated(plan.chain, gates)), plan)

    def task_params(state: MethodState, params: PyTree, index: int) -> PyTree:
        gated = finished_task(state.memory, index)
        return apply_gates(gated.chain, gated.gates, params)

    def report(state: MethodState) -> Report:
        shares = {path: float(jnp.mean(gates > 0.5)) for path, gates in state.plan.used.items()}
        return Report(
            tree_nbytes(state.memory), tree_nbytes(state.plan.used), {"units_used": shares}
        )

    return Method(
        init=init,
        before_task=before_task,
        step=StepRule(
            before_step=before_step,
            effective_params=lambda plan, variables: apply_gates(
                plan.chain, _gates(variables.extra, plan.slope), variables.params
            ),
            penalty=penalty,
            optimizer=wrap,
            freezes_statistics=lambda plan: plan.held is not None,
        ),
        after_task=after_task,
        task_params=task_params,
        needs_task_id=True,
        report=report,
        records=(Attention, Gated, Link),
    )
