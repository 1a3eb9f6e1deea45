"""Sorts the old tasks' spaces into three regimes, as in Sections 4.2 and 4.3 of the LMSP paper.

| Regime | The new task's gradient                  | Gradient projected | Scaling Q learnt |
|--------|------------------------------------------|--------------------|------------------|
| 1      | has little in the space (Eq. 5)          | yes                | no               |
| 2      | has enough in the space (Eq. 6)          | yes                | yes              |
| 3      | also agrees with the old gradient there  | no, but penalised  | yes              |

TRGP and CUBER are the case of one space for each task. All norms are Frobenius norms.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.projection.rules import check_cut
from jaxcl._protection.projection.spaces import check_decomposed, check_max_rank
from jaxcl._tracing.layout import Layout
from jaxcl._utils.checks import PerLayer, check_choice, check_count, check_interval, check_layers
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.eager import array_module, is_among_largest, is_traced
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.methods.base import MethodState, Variables, finished_task
from jaxcl.methods.projection.records import Candidates, Choice, Memory, Spaces, gather
from jaxcl.methods.projection.step import (
    CONSTRAINED_STEP,
    Constraint,
    Release,
    identity_scalings,
    scale_params,
)
from jaxcl.subspaces.basis import (
    Subspace,
    bucket,
    difference,
    project_onto,
    resize,
    shrink_to_bucket,
    union,
    widen,
)
from jaxcl.subspaces.linalg import divide_or_zero, einsum, frobenius_norms, matmul


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegimeOptions:
    """The options that decide the regimes and what follows from them. `lmsp` describes them."""

    top_k: int
    projection_threshold: float
    scaling_rate: PerLayer[float]
    correlation_threshold: float = 1.0
    penalty_weight: float = 0.0
    scaling: str = "full"
    cut: float = 0.5
    max_rank: int | None = None

    def __post_init__(self) -> None:
        check_count("top_k", self.top_k, minimum=0)
        check_interval("projection_threshold", self.projection_threshold, "[0, 1]")
        check_interval("correlation_threshold", self.correlation_threshold, "[-1, 1]")
        check_interval("penalty_weight", self.penalty_weight, "[0, inf)")
        check_choice("scaling", self.scaling, ("diagonal", "full", "merged"))
        check_layers(check_interval, "scaling_rate", self.scaling_rate, "[0, inf)")
        check_cut(self.cut)
        check_max_rank(self.max_rank)

    @property
    def has_regime_3(self) -> bool:
        """Whether a space can reach regime 3, so that old gradients must be stored."""
        return self.correlation_threshold < 1 and self.top_k > 0

    def room_for(self, wanted: Array) -> int:
        """Returns how many spaces a stack must hold, with padding, for a mask of wanted ones."""
        if self.max_rank is not None or is_traced(wanted):
            return self.top_k
        count = int(np.sum(wanted))
        if self.scaling == "merged":  # The steps never see this stack, so padding costs little.
            return bucket(count, self.top_k)
        return count and 1 << (count - 1).bit_length()

    def compact(self, subspace: Subspace) -> Subspace:
        """Drops the padding of a subspace that lies within a protected one."""
        if self.max_rank is None:
            return shrink_to_bucket(subspace)
        return resize(subspace, capacity=min(self.max_rank, subspace.capacity))


def projection_shares(bases: Array, gradient: Array) -> Array:
    """Computes ‖S Sᵀ G‖ / ‖G‖ (Definition 3) for bases (spaces, width, rank) and a gradient G."""
    inside = einsum("kdr,do->kro", bases, gradient)
    return divide_or_zero(frobenius_norms(inside), frobenius_norms(gradient))


@jax.jit
def summarize_gradient(basis: Array, gradient: Array) -> Array:
    """Computes Sᵀ G / ‖G‖, (rank, outputs), which is all that Definition 4 needs of an old task."""
    return divide_or_zero(matmul(basis.T, gradient), frobenius_norms(gradient))


def correlations(bases: Array, old_gradients: Array, gradient: Array) -> Array:
    """Computes ⟨S Sᵀ G_old, G⟩ / (‖G_old‖ ‖G‖) (Definition 4) from summarised old gradients."""
    products = jnp.sum(old_gradients * einsum("kdr,do->kro", bases, gradient), axis=(1, 2))
    return divide_or_zero(products, frobenius_norms(gradient))


@quick_jit
def relative_orthogonality(bases: Array, gradient: Array, *, cut: float) -> Array:
    """Computes λ₃ = ‖Proj_S G‖ / ‖Proj_D G‖ (Definition 5) for each local space S of one task.

    LMSP never computes the task's global space D, so the union of `bases` at `cut` stands for it.
    """
    whole = union(Subspace.empty(gradient.shape[0]), bases, cut=cut)
    return projection_shares(bases, project_onto(whole, gradient))


@quick_jit
def _compare_task(
    spaces: Spaces, old_gradients: Array | None, protected: Subspace, gradient: Array
) -> tuple[Array, Array]:
    bases = spaces.bases(protected)
    shares = projection_shares(bases, gradient)
    if old_gradients is None:
        return shares, jnp.full_like(shares, -jnp.inf)
    return shares, correlations(bases, old_gradients, gradient)


def compare(
    candidates: Sequence[Candidates], protected: Subspace, gradient: Array
) -> tuple[Array, Array]:
    """Compares a layer's gradient (width, outputs) with the spaces of all old tasks, in order.

    One task is scored at a time, so that the same compiled code serves any number of them.

    Returns:
        The projection share of each space, and its correlation, which is −∞ if no old gradient was
        stored.
    """
    protected = widen(protected)
    scores = [_compare_task(old.spaces, old.gradients, protected, gradient) for old in candidates]
    shares, cosines = map(array_module(scores).concatenate, zip(*scores, strict=True))
    return shares, cosines


def choose_regimes(
    candidates: Sequence[Candidates],
    protected: Subspace,
    shares: Array,
    cosines: Array,
    options: RegimeOptions,
) -> Choice:
    """Gives each space of one layer its regime, and gathers the spaces that Q scales.

    A space is in regime 1 unless its share is among the `top_k` largest, is not zero and is at
    least λ₁. It is then in regime 3 if its correlation is at least λ₂, and in regime 2 if not.
    """
    is_sufficient = (shares >= options.projection_threshold) & (shares > 0)
    selected = is_among_largest(shares, options.top_k) & is_sufficient
    # A closed subspace has no basis for what would remain protected.
    released = selected & (cosines >= options.correlation_threshold) & ~protected.is_closed
    regimes = np.int32(1) + selected + released
    if not (count := options.room_for(selected)):
        return Choice(regimes, released)
    # What Q reads must not move in later tasks, so it has to lie inside the protected subspace.
    scaled = gather(candidates, selected, count).contained(widen(protected))
    return Choice(regimes, released, scaled)


def start_task(
    memory: Memory, params: PyTree, layout: Layout, options: RegimeOptions
) -> MethodState:
    """Sets up Eq. 7 for the regimes in `memory.choices`, with every Q at the identity."""
    subspaces, weights = memory.protected(), leaves_by_path(params)
    scaled, diagonal = memory.scaled_bases(memory.choices), options.scaling == "diagonal"
    plan = Constraint(
        subspaces,
        scaled,
        penalty_weight=options.penalty_weight,
        scaling_rates=layout.per_layer("scaling_rate", options.scaling_rate),
        has_fixed_shapes=options.max_rank is not None,
    )
    for path, bases in scaled.items():
        check_decomposed(path, bases)
    starts = {path: layout.layers[path].to_matrix(weights[path]) for path in memory.choices}
    scalings = {path: identity_scalings(bases, diagonal=diagonal) for path, bases in scaled.items()}
    return MethodState(memory, release_regime_3(plan, memory, starts, options), scalings)


def release_regime_3(
    plan: Constraint, memory: Memory, starts: Mapping[str, Array], options: RegimeOptions
) -> Constraint:
    """Returns the constraint without the regime-3 directions, and with a penalty on them instead.

    A direction that they share with a space in another regime is released too. The penalty
    measures the change from the weight matrices `starts`.
    """
    protected, released = dict(memory.protected().layers), {}
    for path, choice in memory.choices.items():
        if not (options.has_regime_3 and (count := options.room_for(choice.released))):
            continue
        whole = widen(protected[path])
        spaces = gather(memory.candidates(path), choice.released, count)
        bases = spaces.contained(whole).bases(whole)
        directions = options.compact(join_spaces(bases, options.cut))
        penalised = directions.basis[None] if options.scaling == "merged" else bases
        protected[path] = options.compact(difference(whole, widen(directions)))
        check_decomposed(path, protected[path])
        # The start is copied, in case the user's step donates the weights.
        released[path] = Release(directions, penalised, jnp.copy(starts[path]))
    return plan.replace(protected=plan.protected.replace(layers=protected), released=released)


@quick_jit
def join_spaces(bases: Array, cut: float) -> Subspace:
    """Returns the union of overlapping spaces (spaces, width, rank)."""
    return widen(union(widen(Subspace.empty(bases.shape[1])), bases, cut=cut))


def current_params(state: MethodState, params: PyTree) -> PyTree:
    """Returns the scaled weights W̃ of the task that is being learnt."""
    return CONSTRAINED_STEP.effective_params(state.plan, Variables(params, state.extra))


def task_params(state: MethodState, params: PyTree, index: int) -> PyTree:
    """Returns the scaled weights W̃ of a finished task, which are the output of Algorithm 1."""
    memory: Memory = state.memory
    task = finished_task(memory.tasks, index)
    bases = memory.scaled_bases(task.choices)
    return scale_params(params, memory.protected().layout, bases, task.scalings)
