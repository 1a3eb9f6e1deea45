"""LRFR: null-space training on a pruned, low-rank feature representation."""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._utils.checks import check_choice, check_interval
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.methods.base import Method, MethodState, Report, Task
from jaxcl.methods.measuring import task_layout
from jaxcl.methods.null_space.null_step import (
    NULL_RECORDS,
    NullMemory,
    NullOptions,
    NullPlan,
    finish_task,
    finished_params,
    null_step,
    report_null_memory,
    unit_norms,
)
from jaxcl.methods.null_space.units import Units, find_units, keep_strongest


def lrfr(
    *,
    ranking: str = "columns",
    sparsity: float = 1e-4,
    keep: float = 0.5,
    units: Sequence[Sequence[str]] = (),
    energy: float | None = None,
    factor: float | None = None,
    normalize: bool = False,
    batch_mean: bool = False,
    moment_batch_size: int = 32,
    norm_layers: str = "per_task",
) -> Method:
    """Trains sparsely, prunes to a mask for the task, and fine-tunes, all in the null space.

    From Liu et al., "Learning a Low-Rank Feature Representation: Achieving Better Trade-Off Between
    Stability and Plasticity in Continual Learning". Pruned units add nothing to the covariance,
    which leaves later tasks a larger null space. The shared weights are never set to zero, so any
    unit can serve a later task.

    Args:
        ranking: "columns" penalises the norm of each unit's weights and prunes each layer apart, as
            the paper does. "norm_scales" penalises the size of each unit's norm scale and prunes
            all layers by one threshold, as the authors' code does.
        sparsity: μ, the weight of that penalty in the first stage.
        keep: The share of the units that a task keeps. A layer keeps at least one.
        units: For each layer of units, the paths of the parameters whose last axis they are: the
            kernel, the norm scale, then biases. By default every hidden kernel with its "bias".
        energy: This option and the next four are those of `adam_nscl`.
        factor: The papers' rule for the null space.
        normalize: Whether updates are divided by the root of the null space's size.
        batch_mean: Whether the covariance is that of batch means.
        moment_batch_size: The size of those batches.
        norm_layers: "per_task" or "frozen", for the parameters that cannot be projected.
    """
    check_choice("ranking", ranking, ("columns", "norm_scales"))
    check_interval("sparsity", sparsity, "[0, inf)")
    check_interval("keep", keep, "(0, 1]")
    check_choice("norm_layers", norm_layers, ("per_task", "frozen"))
    if (ranking, norm_layers) == ("norm_scales", "frozen"):
        raise ValueError("ranking='norm_scales' needs norm_layers='per_task', to learn the scales.")
    options = NullOptions(
        energy=energy,
        factor=factor,
        normalize=normalize,
        batch_mean=batch_mean,
        moment_batch_size=moment_batch_size,
        norm_layers=norm_layers,
    )

    def task_units(params: PyTree, task: Task) -> list[Units]:
        return find_units(task_layout(params, task), units, ranking=ranking)

    def init(params: PyTree, task: Task) -> MethodState:
        task_units(params, task)
        if norm_layers == "frozen" and task.statistics_paths(params):
            raise ValueError(
                "A model with running statistics needs norm_layers='per_task': a pruned unit's "
                "variance decays to zero, and a later task would divide by it."
            )
        return MethodState(NullMemory(), NullPlan())

    def planned(
        state: MethodState, layers: list[Units], masks: dict[str, np.ndarray], weight: float
    ) -> MethodState:
        """Both stages have plans of one shape, and so share their compiled step."""
        plan = state.plan.replace(
            masks={path: jnp.asarray(masks[one.ranked]) for one in layers for path in one.paths},
            sparsity={one.ranked: jnp.float32(weight) for one in layers},
        )
        return state.replace(plan=plan)

    def sparsify(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        layers, weights = task_units(params, task), leaves_by_path(params)
        everything = {one.ranked: np.ones(weights[one.ranked].shape[-1], bool) for one in layers}
        return planned(state, layers, everything, sparsity)

    def prune(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        layers, weights = task_units(params, task), leaves_by_path(params)
        scores = {one.ranked: np.asarray(unit_norms(weights[one.ranked])) for one in layers}
        masks = keep_strongest(scores, keep=keep, jointly=ranking == "norm_scales")
        return planned(state, layers, masks, 0.0)

    def report(state: MethodState) -> Report:
        shared, tasks = report_null_memory(state), state.memory.tasks
        masks = [np.concatenate([*task.masks.values(), []]).astype(bool) for task in tasks]
        overlap = [
            float(np.sum(old & new) / np.sum(new)) if old.shape == new.shape and new.any() else None
            for old, new in itertools.pairwise(masks)
        ]
        return shared._replace(diagnostics={**shared.diagnostics, "mask_overlap": overlap})

    return Method(
        init=init,
        before_task=sparsify,
        later_stages=(prune,),
        step=null_step(options),
        after_task=functools.partial(finish_task, options=options),
        task_params=finished_params,
        needs_task_id=True,
        report=report,
        records=NULL_RECORDS,
    )
