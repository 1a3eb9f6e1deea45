"""The life of a task under TRGP, CUBER and LMSP, which differ only in how they find spaces."""

import functools
import warnings
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import Array

from jaxcl._protection.protected_spaces import grow_subspaces
from jaxcl._protection.statistics import layer_keys
from jaxcl._utils.checks import PerLayer
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.methods.base import Method, MethodState, Task, Variables, check_finished
from jaxcl.methods.measuring import probe, task_layout, task_lookups
from jaxcl.methods.projection.accounting import report_memory
from jaxcl.methods.projection.records import (
    Candidates,
    Choice,
    Columns,
    LearntTask,
    Memory,
    Vectors,
)
from jaxcl.methods.projection.regimes import RegimeOptions, choose, correlate, release
from jaxcl.methods.projection.step import CONSTRAINED_STEP, Constraint, Release, scale_params
from jaxcl.subspaces.basis import Subspace
from jaxcl.subspaces.scaling import identity_scalings
from jaxcl.subspaces.similarity import summarize_gradient, summarize_gradients

# (key, path, protected, rows, **per-layer options) -> the layer's new protected subspace, the
# task's candidates, and the weight (spaces, n) of each row in each candidate's gradient, or None
# for one space with the layer's own gradient.
FindSpaces = Callable[..., tuple[Subspace, Candidates, Array | None]]
# (key, protected, rows, **per-layer options) -> the new protected subspace. It runs under `vmap`.
Cover = Callable[..., Subspace]


def transfer_method(
    find_spaces: FindSpaces,
    cover: Cover,
    options: RegimeOptions,
    **per_layer: Callable[[int], PerLayer[float]],
) -> Method:
    """A method with regimes and scaling, whose spaces come from `find_spaces`.

    A layer with groups offers no spaces. Each group is only protected, by `cover`. Both take the
    options `per_layer`, each of which is a function of the task's index.
    """

    def init(params: PyTree, task: Task) -> MethodState:
        layout = task_layout(params, task)
        for name in ("samples", "scaling_rank", "scaling_rate"):
            layout.per_layer(name, getattr(options, name))
        for name, value in per_layer.items():
            layout.per_layer(name, value(0))
        if grouped := [path for path, leaf in layout.layers.items() if leaf.stack]:
            warnings.warn(
                f"The layers {grouped} have groups, so they are protected but not scaled.",
                stacklevel=2,
            )
        return MethodState(Memory())

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        memory: Memory = state.memory
        if not memory.tasks:
            return state
        subspaces = memory.protected()
        signals = probe(key, params, task, samples=options.samples)
        joint = subspaces.layout.tightened(signals.layout.leaves)
        if lost := subspaces.layers.keys() - joint.layers.keys():
            raise ValueError(f"This task uses {sorted(lost)} in another way than earlier tasks.")
        scaling_ranks = signals.layout.per_layer("scaling_rank", options.scaling_rank)
        choices = {
            path: choose(
                memory.candidates(path),
                subspaces.layers[path],
                signals.rows[path],
                signals.gradient(path),
                options=options,
                scaling_rank=scaling_ranks[path],
            )
            for path in signals.layout.layers
            if memory.candidates(path)
        }
        memory = memory.replace(choices=choices)
        weights, leaves = leaves_by_path(params), subspaces.layout.layers
        starts = {path: leaves[path].to_matrix(weights[path]) for path in choices}
        scaled, diagonal = memory.scaled_bases(choices), options.scaling == "diagonal"
        plan = Constraint(
            subspaces,
            scaled,
            penalty_weight=options.penalty_weight,
            scaling_rates=signals.layout.per_layer("scaling_rate", options.scaling_rate),
        )
        extra = {
            path: identity_scalings(bases, diagonal=diagonal) for path, bases in scaled.items()
        }
        return MethodState(memory, _with_releases(plan, memory, starts, options), extra)

    def after_epoch(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        if not options.degenerate or state.plan is None or not state.plan.released:
            return state
        memory: Memory = state.memory
        signals = probe(key, _current_params(state, params), task, samples=options.samples)
        choices = dict(memory.choices)
        for path in state.plan.released:
            gradient = signals.gradient(path)
            cosines = correlate(memory.candidates(path), memory.protected().layers[path], gradient)
            still = choices[path].released & (cosines >= options.correlation_threshold)
            choices[path] = choices[path].replace(released=still)
        if all(np.array_equal(choices[p].released, memory.choices[p].released) for p in choices):
            return state
        memory = memory.replace(choices=choices)
        starts = {path: part.start for path, part in state.plan.released.items()}
        return state.replace(
            memory=memory, plan=_with_releases(state.plan, memory, starts, options)
        )

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        memory: Memory = state.memory
        probe_key, spaces_key = jax.random.split(key)
        # Through W̃, so that the spaces describe the network that serves this task.
        scaled_params = _current_params(state, params)
        signals = probe(probe_key, scaled_params, task, samples=options.samples)
        lookups = task_lookups(scaled_params, task, signals.layout)
        keys = layer_keys(spaces_key, signals.layout)
        spread = {
            name: signals.layout.per_layer(name, value(len(memory.tasks)))
            for name, value in per_layer.items()
        }
        offered: dict[str, Candidates] = {}

        def grow(path: str, old: Subspace) -> Subspace:
            rows, own_options = signals.rows[path], {name: spread[name][path] for name in spread}
            if signals.layout.layers[path].stack:
                return jax.vmap(functools.partial(cover, **own_options))(keys[path], old, rows)
            new, offered[path], row_weights = find_spaces(
                keys[path], path, old, rows, **own_options
            )
            if options.has_regime_3 and path in signals.deltas:
                bases = offered[path].spaces.bases(new)
                if row_weights is None:
                    gradients = summarize_gradient(bases[0], signals.gradient(path))[None]
                else:
                    gradients = summarize_gradients(bases, rows, signals.deltas[path], row_weights)
                offered[path] = offered[path].replace(gradients=gradients)
            return new

        subspaces = grow_subspaces(memory.subspaces, signals.layout, lookups, grow)
        learnt = LearntTask(memory.choices, state.extra or {}, offered)
        # With a plan that protects, a loop that skips `before_task` loses transfer and no more.
        return MethodState(Memory(subspaces, (*memory.tasks, learnt)), Constraint(subspaces), {})

    return Method(
        init=init,
        before_task=before_task,
        step=CONSTRAINED_STEP,
        after_epoch=after_epoch,
        after_task=after_task,
        task_params=_finished_params,
        needs_task_id=options.top_k > 0,
        report=lambda state: report_memory(state.memory),
        records=(Constraint, Release, Memory, LearntTask, Choice, Candidates, Vectors, Columns),
    )


def _with_releases(
    plan: Constraint, memory: Memory, starts: Mapping[str, Array], options: RegimeOptions
) -> Constraint:
    """The plan with all protected but what the memory's current choices release."""
    subspaces = memory.protected()
    protected, released = dict(subspaces.layers), {}
    for path, choice in memory.choices.items():
        if choice.released.any():
            # A copy, in case the user's step donates the weights.
            start = jax.numpy.copy(starts[path])
            protected[path], released[path] = release(
                memory.candidates(path), protected[path], choice.released, start, options=options
            )
    return plan.replace(protected=subspaces.replace(layers=protected), released=released)


def _current_params(state: MethodState, params: PyTree) -> PyTree:
    return CONSTRAINED_STEP.effective_params(state.plan, Variables(params, state.extra))


def _finished_params(state: MethodState, params: PyTree, index: int) -> PyTree:
    memory: Memory = state.memory
    check_finished(index, len(memory.tasks))
    task = memory.tasks[index]
    bases = memory.scaled_bases(task.choices)
    return scale_params(params, memory.protected().layout, bases, task.scalings)
