"""Trust Region Gradient Projection (TRGP), and CUBER, which adds regime 3 to it."""

import functools

import jax
import numpy as np
from jax import Array

from jaxcl._protection.projection.rules import task_subspaces
from jaxcl._protection.projection.spaces import nothing_protected
from jaxcl._utils.checks import PerLayer, check_count, check_layers
from jaxcl._utils.eager import is_traced
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, MethodState, Task
from jaxcl.methods.merging import with_merging
from jaxcl.methods.projection import regimes
from jaxcl.methods.projection.accounting import report_memory
from jaxcl.methods.projection.gpm import rising_energy
from jaxcl.methods.projection.records import (
    RECORDS,
    Candidates,
    Columns,
    Memory,
    add_task,
    init_memory,
)
from jaxcl.methods.projection.step import CONSTRAINED_STEP
from jaxcl.methods.task_statistics import Probe, with_task_lookups
from jaxcl.subspaces.basis import widen


def trgp(
    *,
    energy: PerLayer[float] = 0.97,
    energy_step: float = 0.0,
    samples: PerLayer[int] = 300,
    top_k: int = 2,
    projection_threshold: float = 0.5,
    scaling_rate: PerLayer[float] = 1.0,
    max_rank: int | None = None,
    merge: bool = False,
) -> Method:
    """Projects gradients as GPM does, and rescales the weights in the most similar old subspaces.

    Each task learns a full scaling matrix Q on the subspaces of those old tasks. From Lin et al.,
    "TRGP: Trust Region Gradient Projection for Continual Learning" (ICLR 2022).

    Args:
        energy: The share of each layer's input energy in a task's subspace, as in
            `principal_subspaces`.
        energy_step: What is added to that share with each task.
        samples: The number of examples from which subspaces and gradients are measured, for all
            layers or for each.
        top_k: The most old tasks whose subspaces a layer scales.
        projection_threshold: ε₁, the share of the gradient's norm that those must hold.
        scaling_rate: Q's learning rate as a multiple of the weights', for all layers or for each.
        max_rank: The most directions that a layer protects. It fixes all shapes, as in `gpm`.
        merge: As in `gpm`.
    """
    options = regimes.RegimeOptions(
        top_k=top_k,
        projection_threshold=projection_threshold,
        scaling_rate=scaling_rate,
        max_rank=max_rank,
    )
    method = _trust_region_method(energy, energy_step, samples, options)
    return with_merging(method) if merge else method


def cuber(
    *,
    energy: PerLayer[float] = 0.97,
    energy_step: float = 0.0,
    samples: PerLayer[int] = 300,
    top_k: int = 2,
    projection_threshold: float = 0.5,
    correlation_threshold: float = 0.0,
    penalty_weight: float = 2.0,
    scaling_rate: PerLayer[float] = 1.0,
    max_rank: int | None = None,
    merge: bool = False,
) -> Method:
    """Extends TRGP by also training in the subspaces of old tasks whose gradient agrees.

    The agreement is tested again after each epoch, and a subspace that fails is protected for the
    rest of the task. From Lin et al., "Beyond Not-Forgetting: Continual Learning with Backward
    Knowledge Transfer" (NeurIPS 2022).

    Args:
        energy: As in `trgp`.
        energy_step: As in `trgp`.
        samples: As in `trgp`.
        top_k: As in `trgp`.
        projection_threshold: As in `trgp`.
        correlation_threshold: ε₂, the cosine from which a scaled subspace is released.
        penalty_weight: λ, the weight of the penalty on changes within released subspaces.
        scaling_rate: As in `trgp`.
        max_rank: As in `trgp`.
        merge: As in `gpm`.
    """
    options = regimes.RegimeOptions(
        top_k=top_k,
        projection_threshold=projection_threshold,
        correlation_threshold=correlation_threshold,
        penalty_weight=penalty_weight,
        scaling_rate=scaling_rate,
        max_rank=max_rank,
    )

    def after_epoch(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        memory: Memory = state.memory
        released = {path: choice.released for path, choice in memory.choices.items()}
        if not options.has_regime_3 or not _may_hold_any(released):
            return state
        gradients = (
            Probe.draw(key, task, samples).gradients(regimes.current_params(state, params)).weights
        )
        choices = dict(memory.choices)
        for path in state.plan.released:
            protected = memory.protected().layers[path]
            _, cosines = regimes.compare(memory.candidates(path), protected, gradients[path])
            still_agree = choices[path].released & (cosines >= correlation_threshold)
            choices[path] = choices[path].replace(released=still_agree)
        if not _may_hold_any({path: released[path] & ~choices[path].released for path in choices}):
            return state
        memory = memory.replace(choices=choices)
        starts = {path: release.start for path, release in state.plan.released.items()}
        plan = regimes.release_regime_3(state.plan, memory, starts, options)
        return state.replace(memory=memory, plan=plan)

    method = _trust_region_method(energy, energy_step, samples, options)
    method = method._replace(after_epoch=after_epoch)
    return with_merging(method) if merge else method


def _may_hold_any(masks: dict[str, Array]) -> bool:
    """Returns whether any mask has a true entry. Traced masks are assumed to have one."""
    return is_traced(masks) or any(np.any(mask) for mask in masks.values())


def _trust_region_method(
    energy: PerLayer[float],
    energy_step: float,
    samples: PerLayer[int],
    options: regimes.RegimeOptions,
) -> Method:
    """Builds a method in which each old task has one subspace, and each subspace has a regime."""
    energy_after = rising_energy(energy, energy_step)
    check_layers(check_count, "samples", samples)

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        memory: Memory = state.memory
        if not memory.tasks:
            return state
        gradients, _, layout = Probe.draw(key, task, samples).gradients(params)
        choices = {}
        for path, old, protected in memory.shared_layers(layout):
            shares, cosines = regimes.compare(old, protected, gradients[path])
            choices[path] = regimes.choose_regimes(old, protected, shares, cosines, options)
        return regimes.start_task(memory.replace(choices=choices), params, layout, options)

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        # The key is split as in LMSP, so that a seed gives both methods the same examples.
        probe = Probe.draw(jax.random.split(key, 3)[0], task, samples)
        learnt, previous = regimes.current_params(state, params), state.memory.subspaces
        moments = with_task_lookups(probe.moments(learnt), learnt, task)
        subspaces, masks = task_subspaces(
            moments,
            energy=energy_after(previous),
            robust=False,  # The published rule.
            previous=previous or nothing_protected(moments.layout),  # As in GPM.
            max_rank=options.max_rank,
            warn_if_full=False,
        )
        candidates = {
            path: Candidates(Columns.of(mask, max_rank=options.max_rank))
            for path, mask in masks.items()
        }
        if options.has_regime_3:
            gradients = probe.gradients(learnt)
            for path in gradients.outputs:  # Only plain layers can be released.
                bases = candidates[path].spaces.bases(widen(subspaces.layers[path]))
                summary = regimes.summarize_gradient(bases[0], gradients.weights[path])
                candidates[path] = candidates[path].replace(gradients=summary[None])
        return add_task(state, subspaces, candidates)

    return Method(
        init=functools.partial(
            init_memory, samples=samples, scaling_rate=options.scaling_rate, energy=energy
        ),
        before_task=before_task,
        step=CONSTRAINED_STEP,
        after_task=after_task,
        task_params=regimes.task_params,
        needs_task_id=options.top_k > 0,
        report=report_memory,
        records=RECORDS,
    )
