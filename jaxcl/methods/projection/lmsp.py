"""Local Model Space Projection (LMSP), in the order of the paper's Algorithm 1.

From Shang et al., "Divide and Orthogonalize: Efficient Continual Learning with Local Model Space
Projection" (UAI 2025). Line and equation numbers are the paper's, and docs/lmsp.md says where we
depart from it. The parts:

    subspaces/local_models.py         Section 4.1: anchors, kernels, AltMin, Eqs. 3 and 4.
    _protection/projection/rules.py   `local_subspaces`, which fits them in every layer.
    regimes.py                        Sections 4.2 and 4.3: Definitions 3 to 5, the three regimes.
    step.py                           Eqs. 5 to 7, the training step.
    union_scaling.py                  Not in the paper: one Q on the union of the selected spaces.
"""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array

from jaxcl._protection.projection.rules import local_subspaces
from jaxcl._utils.checks import PerLayer, check_choice, check_count, check_layers, option_values
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.eager import array_module
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, MethodState, Task
from jaxcl.methods.merging import with_merging
from jaxcl.methods.projection import regimes
from jaxcl.methods.projection.accounting import report_memory
from jaxcl.methods.projection.records import (
    RECORDS,
    Candidates,
    Memory,
    Vectors,
    add_task,
    gather,
    init_memory,
)
from jaxcl.methods.projection.step import CONSTRAINED_STEP
from jaxcl.methods.projection.union_scaling import (
    inherit_scalings,
    merge_scaled_spaces,
    whiten_steps,
)
from jaxcl.methods.task_statistics import Probe, draw_rows, with_task_lookups
from jaxcl.subspaces.linalg import matmul
from jaxcl.subspaces.local_models import LocalFit, reconstruction_error


def lmsp(
    *,
    anchors: int = 8,
    rank: int = 24,
    kernel: str = LocalFit.kernel,
    bandwidth: float = LocalFit.bandwidth,
    distance: str = LocalFit.distance,
    anchor_rule: str = LocalFit.anchor_rule,
    sweeps: int = LocalFit.sweeps,
    ridge: float = LocalFit.ridge,
    samples: PerLayer[int] = 300,
    max_rows: int | None = 2048,
    cut: float = 0.25,
    top_k: int = 128,
    projection_threshold: float = 0.02,
    correlation_threshold: float = 0.5,
    penalty_weight: float = 2.0,
    scaling: str = "merged",
    scaling_rank: PerLayer[int] = 128,
    scaling_rate: PerLayer[float] = 1.0,
    warm_start: bool = True,
    whiten: bool = True,
    candidate_dtype: str = "float16",
    diagnostics: bool = False,
    max_rank: int | None = None,
    merge: bool = False,
) -> Method:
    """Projects gradients off local low-rank spaces of old inputs, and reuses the most similar ones.

    Each old task leaves `anchors` spaces in each layer. A new task learns a scaling matrix Q on
    the spaces that hold much of its gradient, and may also change the weights in those where its
    gradient agrees with the old one. From "Divide and Orthogonalize: Efficient Continual Learning
    with Local Model Space Projection", Algorithm 1.

    Args:
        anchors: m, the number of local spaces. This option and the next seven are those of
            `jaxcl.subspaces.LocalFit`.
        rank: r, the rank of each local space. The paper's m = r = 25 stores several times as much.
        kernel: One of the paper's seven kernels.
        bandwidth: The kernel's bandwidth.
        distance: "angular" or "euclidean".
        anchor_rule: "random" or "kmeans".
        sweeps: The number of AltMin sweeps.
        ridge: AltMin's ridge weight.
        samples: The number of examples from which spaces and gradients are measured, for all
            layers or for each.
        max_rows: The most rows of a layer's inputs that the spaces are fitted to, or `samples` if
            that is more. A convolution has a row for every patch, so its rows are drawn at random.
        cut: The singular value above which a direction joins a union, as in `local_subspaces`.
        top_k: The most spaces that a layer scales.
        projection_threshold: λ₁, the share of the gradient's norm that a scaled space must hold.
        correlation_threshold: λ₂, the cosine with its old gradient from which a scaled space is
            released (regime 3). At 1 none is, and no old gradient is stored.
        penalty_weight: θ, the weight of the penalty on changes within released spaces.
        scaling: The form of Q: "diagonal" or "full" on each chosen space, or "merged", which is
            one full Q, and one penalty, on their union.
        scaling_rank: The largest rank of a merged space, for all layers or for each. A larger
            union is cut to the directions that hold most of the new task's input energy.
        scaling_rate: Q's learning rate as a multiple of the weights', for all layers or for each.
        warm_start: Whether a merged Q starts from the last task's, and not from the identity. Each
            task then builds on all that the one before it has learnt, as in fine-tuning.
        whiten: Whether a merged Q's steps are whitened by the weights that it scales. At a
            `scaling_rate` of 1, a task then learns as fast in those spaces as outside them.
        candidate_dtype: "float32" or "float16", for storing the local spaces and their gradients.
            What is protected, and what Q scales, is always float32.
        diagnostics: Whether to measure Eq. 3's error and Definition 5's λ₃, which only `report`
            reads. They change no result.
        max_rank: The most directions that a layer protects. It fixes all shapes, as in `gpm`.
        merge: As in `gpm`.
    """
    fit = LocalFit(
        anchors=anchors,
        rank=rank,
        kernel=kernel,
        bandwidth=bandwidth,
        distance=distance,
        anchor_rule=anchor_rule,
        sweeps=sweeps,
        ridge=ridge,
    )
    options = regimes.RegimeOptions(
        top_k=top_k,
        projection_threshold=projection_threshold,
        correlation_threshold=correlation_threshold,
        penalty_weight=penalty_weight,
        scaling=scaling,
        scaling_rate=scaling_rate,
        cut=cut,
        max_rank=max_rank,
    )
    check_choice("candidate_dtype", candidate_dtype, ("float32", "float16"))
    check_layers(check_count, "samples", samples)
    check_layers(check_count, "scaling_rank", scaling_rank)
    if max_rows is not None:
        check_count("max_rows", max_rows)
        max_rows = max(max_rows, *option_values(samples))
    inherits = warm_start and scaling == "merged"

    # Lines 1 and 2: the first task has no old spaces and no plan, so it is plain training.
    init = functools.partial(
        init_memory, samples=samples, scaling_rank=scaling_rank, scaling_rate=scaling_rate
    )

    # Lines 3 to 6: when a task ends, find its local spaces.
    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        probe_key, anchors_key, rows_key = jax.random.split(key, 3)
        probe, learnt = Probe.draw(probe_key, task, samples), regimes.current_params(state, params)
        # The representation matrices R are the layers' inputs under the learnt model W̃.
        representations = with_task_lookups(probe.samples(learnt), learnt, task)
        # Line 9 will need each space's own gradient, when the task's data is gone.
        deltas = probe.gradients(learnt).outputs if options.has_regime_3 else {}
        representations, deltas = draw_rows(rows_key, representations, deltas, count=max_rows)
        # Line 4 samples m anchors. Line 5 solves Eq. 4 at each, and extracts its basis S.
        subspaces, local_spaces = local_subspaces(
            anchors_key,
            representations,
            previous=state.memory.subspaces,
            max_rank=max_rank,
            cut=cut,
            warn_if_full=False,  # A full layer goes on learning through Q.
            return_local_spaces=True,
            **dataclasses.asdict(fit),
        )
        candidates = {}
        for path, (bases, models, energy_kept) in local_spaces.items():
            rows, weights = representations.layers[path], models.column_weights
            old = local_gradients(bases, rows, deltas[path], weights) if path in deltas else None
            measured = {"energy_kept": energy_kept}
            if diagnostics:
                measured["reconstruction_error"] = reconstruction_error(models, rows.T)
            bases, old = _cast((bases, old), candidate_dtype)
            candidates[path] = Candidates(Vectors(bases), old, measured)
        return add_task(state, subspaces, candidates)

    # Lines 7 to 9: when a new task starts, give every old space its regime.
    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        memory: Memory = state.memory
        if not memory.tasks:
            return state
        probe_key, rows_key = jax.random.split(key)
        probe = Probe.draw(probe_key, task, samples)
        # Line 8: the new task's gradient at the old weights.
        start = regimes.task_params(state, params, len(memory.tasks) - 1) if inherits else params
        gradients, _, layout = probe.gradients(start)
        inputs = {}
        if scaling == "merged":
            inputs = draw_rows(rows_key, probe.samples(start), {}, count=max_rows)[0].layers
        merged_ranks, choices = layout.per_layer("scaling_rank", scaling_rank), {}
        for path, old, protected in memory.shared_layers(layout):
            # Line 9: sufficient projection (Definition 3) and positive correlation (Definition 4).
            shares, cosines = regimes.compare(old, protected, gradients[path])
            choice = regimes.choose_regimes(old, protected, shares, cosines, options)
            if scaling == "merged":
                choice = merge_scaled_spaces(
                    choice, protected, inputs[path], merged_ranks[path], options
                )
            ratio = best_orthogonality(old, shares, gradients[path], cut) if diagnostics else None
            choices[path] = choice.replace(orthogonality=ratio)
        state = regimes.start_task(memory.replace(choices=choices), params, layout, options)
        state = whiten_steps(state, params) if whiten and scaling == "merged" else state
        return inherit_scalings(state) if inherits else state

    method = Method(
        init=init,
        after_task=after_task,
        before_task=before_task,
        step=CONSTRAINED_STEP,  # Lines 10 to 12: each step updates W and Q by Eq. 7.
        task_params=regimes.task_params,  # Line 14: the shared W under a task's own Q.
        needs_task_id=top_k > 0,
        report=report_memory,
        records=RECORDS,
    )
    return with_merging(method) if merge else method


@quick_jit
def local_gradients(bases: Array, rows: Array, deltas: Array, weights: Array) -> Array:
    """Summarises each local space's own gradient G = R diag(v) Δ as Sᵀ G / ‖G‖, for Definition 4.

    Args:
        bases: S, (spaces, width, rank).
        rows: The layer's inputs Rᵀ, (samples, width).
        deltas: Δ, the loss's gradient at the layer's outputs, (samples, outputs).
        weights: v, the kernel's weight of each sample at each anchor, (spaces, samples).

    Returns:
        The summaries, (spaces, rank, outputs).
    """

    def summarize(space: tuple[Array, Array]) -> Array:
        basis, sample_weights = space
        return regimes.summarize_gradient(basis, matmul(rows.T, sample_weights[:, None] * deltas))

    return jax.lax.map(summarize, (bases, weights))  # This holds one whole gradient at a time.


def _cast(tree: PyTree, dtype: str) -> PyTree:
    return jax.tree.map(
        lambda array: jax.device_put(array_module(array).asarray(array, dtype)), tree
    )


def best_orthogonality(
    candidates: list[Candidates], shares: Array, gradient: Array, cut: float
) -> Array:
    """Returns λ₃ (Definition 5) of the space with the largest share. It is only reported."""
    xp, counts = array_module(shares), [len(group.spaces.array) for group in candidates]
    tasks, best = xp.asarray(np.repeat(range(len(counts)), counts)), xp.argmax(shares)
    is_of_its_task = tasks == tasks[best]
    bases = gather(candidates, is_of_its_task, max(counts)).array
    ratios = regimes.relative_orthogonality(bases, gradient, cut=cut)
    return array_module(ratios).asarray(ratios)[best - xp.argmax(is_of_its_task)]
