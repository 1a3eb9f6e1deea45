"""Low-Rank Feature Representation (LRFR), as its two stages.

From Liu et al., "Learning a Low-Rank Feature Representation: Achieving Better Trade-Off Between
Stability and Plasticity in Continual Learning" (ICASSP 2024). With w_j the weights of unit j, a
task minimises

    in stage 1   L(W) + μ Σ_j ‖w_j‖₂,
    in stage 2   L(W), with w_j = 0 for the units whose norm after stage 1 is small.

Every step of both stages obeys C ΔW = 0, where C = Σ F Fᵀ is the covariance of the old tasks' layer
inputs F. That is Adam-NSCL's constraint, and `jaxcl.null_spaces` finds the null space of C.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcl._tracing.model import trace_model
from jaxcl._utils.checks import check_choice, check_interval
from jaxcl._utils.eager import array_module, is_among_largest
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.errors import InputError
from jaxcl.methods.base import Method, MethodState, Report, Step, Task, Variables
from jaxcl.methods.chains import train_params
from jaxcl.methods.merging import with_merging
from jaxcl.methods.null_space import null_step
from jaxcl.methods.null_space.adam_nscl import adam_nscl
from jaxcl.methods.null_space.null_step import NullPlan
from jaxcl.methods.null_space.units import Units, find_units


def lrfr(
    *,
    ranking: str = "columns",
    sparsity: float = 1e-4,
    summed_loss: bool = False,
    keep: float = 0.5,
    units: Sequence[Sequence[str]] = (),
    energy: float | None = None,
    factor: float | None = None,
    normalize: bool = False,
    batch_mean: bool = False,
    moment_batch_size: int = 32,
    norm_layers: str = "per_task",
    max_rank: int | None = None,
    merge: bool = False,
) -> Method:
    """Prunes the network for each task, and trains only in the null space of old tasks' inputs.

    Pruned units add nothing to the input covariance, which leaves later tasks a larger null space.
    The shared weights are masked but never set to zero, so any unit can serve a later task. From
    Liu et al., "Learning a Low-Rank Feature Representation".

    Args:
        ranking: "columns" penalises the norm of each unit's weights and prunes each layer apart, as
            the paper does. "norm_scales" penalises the size of each unit's norm scale and prunes
            all layers by one threshold, as the authors' code does.
        sparsity: μ, the weight of that penalty in the first stage.
        summed_loss: Whether μ is for a loss that is summed over a task's n examples, as in the
            paper. The mean loss of a batch then gets the penalty with the weight μ / n.
        keep: The share of the units that a task keeps. A layer keeps at least one.
        units: For each layer of units, the paths of the parameters whose last axis they are: the
            kernel, the norm scale, then biases. By default every hidden kernel with its "bias".
        energy: This option and the next four are those of `adam_nscl`.
        factor: The papers' rule for the null space.
        normalize: Whether updates are divided by the root of the null space's size.
        batch_mean: Whether the covariance is that of batch means.
        moment_batch_size: The size of those batches.
        norm_layers: "per_task" or "frozen", for biases, norm scales and running statistics.
        max_rank: The most directions that a layer protects. It fixes all shapes, as in `gpm`.
        merge: As in `gpm`.
    """
    check_choice("ranking", ranking, ("columns", "norm_scales"))
    check_interval("sparsity", sparsity, "[0, inf)")
    check_interval("keep", keep, "(0, 1]")
    check_choice("norm_layers", norm_layers, ("per_task", "frozen"))
    if (ranking, norm_layers) == ("norm_scales", "frozen"):
        raise InputError("ranking='norm_scales' needs norm_layers='per_task', to learn the scales.")
    base = adam_nscl(
        energy=energy,
        factor=factor,
        normalize=normalize,
        batch_mean=batch_mean,
        moment_batch_size=moment_batch_size,
        norm_layers=norm_layers,
        ewc_weight=0.0,
        stages=1,
        max_rank=max_rank,
    )

    def task_units(params: PyTree, task: Task) -> list[Units]:
        return find_units(trace_model(task.apply_fn, params, task.inputs), units, ranking=ranking)

    def init(params: PyTree, task: Task) -> MethodState:
        state = base.init(params, task)
        task_units(params, task)
        if norm_layers == "frozen" and task.statistics_paths(params):
            raise InputError(
                "A model with running statistics needs norm_layers='per_task': a pruned unit's "
                "variance decays to zero, and a later task would divide by it."
            )
        return state

    # Stage 1: train all units, under a penalty that drives whole units towards zero.
    def sparsify(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        layers, weights = task_units(params, task), leaves_by_path(params)
        masks = {layer.ranked: np.ones(weights[layer.ranked].shape[-1], bool) for layer in layers}
        return _plan_stage(
            state, layers, masks, sparsity=sparsity / task.size if summed_loss else sparsity
        )

    # Stage 2: prune the units with small norms, and fine-tune the others without the penalty.
    def prune(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        layers, weights = task_units(params, task), leaves_by_path(params)
        norms = {layer.ranked: unit_norms(weights[layer.ranked]) for layer in layers}
        masks = keep_strongest(norms, keep=keep, jointly=ranking == "norm_scales")
        return _plan_stage(state, layers, masks, sparsity=0.0)

    # In both stages, updates lie in the null space of the old tasks' covariance.
    def constrained(
        optimizer: optax.GradientTransformation, *, plan: NullPlan, **_: Any
    ) -> optax.GradientTransformation:
        return optax.chain(
            null_step.in_null_space(optimizer, plan=plan, normalize=normalize),
            # Weight decay would take a pruned unit to zero, from where no later task could use it.
            optax.stateless(lambda updates, _: apply_masks(updates, plan.masks)),
        )

    # After the task: the pruned network has low-rank features F, and F Fᵀ joins the covariance.
    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        return base.after_task(key, state, apply_masks(params, state.plan.masks), task)

    method = base._replace(
        init=init,
        before_task=sparsify,
        later_stages=(prune,),
        step=base.step._replace(
            effective_params=lambda plan, variables: apply_masks(variables.params, plan.masks),
            penalty=sparsity_penalty,
            optimizer=functools.partial(train_params, wrap=constrained, projects_updates=True),
        ),
        after_task=after_task,
        task_params=_task_params,
        needs_task_id=True,
        report=_report,
    )
    return with_merging(method) if merge else method


@jax.jit
def unit_norms(weights: Array) -> Array:
    """Computes ‖w_j‖₂ for each unit j along the last axis, with the zero subgradient at zero."""
    return optax.safe_norm(weights.reshape(-1, weights.shape[-1]), 0.0, axis=0)


def sparsity_penalty(plan: NullPlan, variables: Variables, step: Step) -> Array | float:
    """Computes μ Σ_j ‖w_j‖₂ over all layers, the penalty of stage 1. In stage 2, μ is zero."""
    weights = leaves_by_path(variables.params)
    return sum(mu * jnp.sum(unit_norms(weights[path])) for path, mu in plan.sparsity.items())


def keep_strongest(scores: Mapping[str, Array], *, keep: float, jointly: bool) -> dict[str, Array]:
    """Returns masks of the strongest share `keep` of each layer's units, or of all units jointly.

    This sets the threshold of stage 2. Every layer keeps at least one unit.
    """

    def strongest(values: Array) -> Array:
        return is_among_largest(values, max(1, round(keep * len(values))))

    if not jointly:
        return {path: strongest(values) for path, values in scores.items()}
    xp, ends = array_module(scores), np.cumsum([len(values) for values in scores.values()])
    masks = xp.split(strongest(xp.concatenate(list(scores.values()))), ends[:-1])
    return {
        path: mask | is_among_largest(scores[path], 1)
        for path, mask in zip(scores, masks, strict=True)
    }


def apply_masks(tree: PyTree, masks: Mapping[str, Array]) -> PyTree:
    """Sets the pruned units to zero, which is the constraint w_j = 0 of stage 2."""
    leaves = leaves_by_path(tree)
    return replace_leaves(tree, {path: jnp.where(masks[path], leaves[path], 0) for path in masks})


def _plan_stage(
    state: MethodState, layers: list[Units], masks: Mapping[str, ArrayLike], *, sparsity: float
) -> MethodState:
    """Sets a stage's masks and μ. Both stages have the same shapes, and so share compiled code."""
    plan = state.plan.replace(
        masks={
            path: jax.device_put(masks[layer.ranked]) for layer in layers for path in layer.paths
        },
        sparsity={layer.ranked: jnp.float32(sparsity) for layer in layers},
    )
    return state.replace(plan=plan)


def _task_params(state: MethodState, params: PyTree, index: int) -> PyTree:
    own = null_step.with_own_params(state, params, index)
    return apply_masks(own, state.memory.tasks[index].masks)


def _report(state: MethodState) -> Report:
    shared, tasks = null_step.report_null_memory(state), state.memory.tasks
    masks = [np.concatenate([*task.masks.values(), []]).astype(bool) for task in tasks]
    overlap = [
        float(np.sum(old & new) / np.sum(new)) if old.shape == new.shape and new.any() else None
        for old, new in itertools.pairwise(masks)
    ]
    return shared._replace(diagnostics={**shared.diagnostics, "mask_overlap": overlap})
