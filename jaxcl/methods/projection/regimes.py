"""Sorts one layer's old spaces into the three regimes, and works out what follows from them.

| Regime | The new gradient | Gradient projected | Q learnt |
|---|---|---|---|
| 1 | has little in the space, or is not in the top k | yes | no |
| 2 | has enough in the space | yes | yes |
| 3 | also agrees with the old gradient there | no, but penalised | yes |
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax import Array

from jaxcl._protection.rules import check_cut
from jaxcl._utils.checks import PerLayer, check_choice, check_count, check_interval, option_values
from jaxcl.methods.measuring import check_samples
from jaxcl.methods.projection.records import Candidates, Choice, Spaces, Vectors, gather
from jaxcl.methods.projection.step import Release
from jaxcl.subspaces.basis import Subspace, difference, shrink_to_bucket, strongest, union, widen
from jaxcl.subspaces.similarity import (
    assign_regimes,
    correlations,
    projection_shares,
    relative_orthogonality,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegimeOptions:
    """The options that TRGP, CUBER and LMSP have in common. `lmsp` describes most of them.

    Attributes:
        degenerate: Whether a space leaves regime 3 once an epoch ends with its correlation below
            the threshold.
    """

    samples: PerLayer[int]
    top_k: int
    projection_threshold: float
    scaling_rate: PerLayer[float]
    correlation_threshold: float = 1.0
    penalty_weight: float = 0.0
    scaling: str = "full"
    scaling_rank: PerLayer[int] = 1
    cut: float = 0.5
    degenerate: bool = False

    def __post_init__(self) -> None:
        check_samples(self.samples)
        check_count("top_k", self.top_k, minimum=0)
        check_interval("projection_threshold", self.projection_threshold, "[0, 1]")
        check_interval("correlation_threshold", self.correlation_threshold, "[-1, 1]")
        check_interval("penalty_weight", self.penalty_weight, "[0, inf)")
        check_choice("scaling", self.scaling, ("diagonal", "full", "merged"))
        for rank in option_values(self.scaling_rank):
            check_count("scaling_rank", rank)
        for rate in option_values(self.scaling_rate):
            check_interval("scaling_rate", rate, "[0, inf)")
        check_cut(self.cut)

    @property
    def has_regime_3(self) -> bool:
        """Whether old gradients are needed at all."""
        return self.correlation_threshold < 1 and self.top_k > 0


def correlate(candidates: Sequence[Candidates], protected: Subspace, gradient: Array) -> np.ndarray:
    """The correlation of every candidate with a gradient, or −∞ where no old one was kept."""
    return np.concatenate(
        [
            np.full(len(group.spaces.array), -np.inf, np.float32)
            if group.gradients is None
            else correlations(group.spaces.bases(protected), group.gradients, gradient)
            for group in candidates
        ]
    )


def choose(
    candidates: Sequence[Candidates],
    protected: Subspace,
    rows: Array,
    gradient: Array,
    *,
    options: RegimeOptions,
    scaling_rank: int,
) -> Choice:
    """Gives each candidate its regime, and picks the spaces that Q scales.

    Args:
        candidates: What each earlier task offers in this layer.
        protected: The layer's protected subspace.
        rows: The layer's inputs on the new task, (n, width).
        gradient: The gradient of its weight there, (width, outputs).
        options: The method's options.
        scaling_rank: This layer's limit on a merged space.
    """
    protected = widen(protected)
    groups = [group.spaces for group in candidates]
    shares = [np.asarray(projection_shares(group.bases(protected), gradient)) for group in groups]
    regimes = np.asarray(
        assign_regimes(
            np.concatenate(shares),
            correlate(candidates, protected, gradient),
            top_k=options.top_k,
            projection_threshold=options.projection_threshold,
            correlation_threshold=options.correlation_threshold,
        )
    )
    choice = Choice(regimes, regimes == 3)

    best = max(range(len(groups)), key=lambda task: shares[task].max())
    if isinstance(groups[best], Vectors):
        ratios = relative_orthogonality(groups[best].bases(protected), gradient, cut=options.cut)
        choice = choice.replace(orthogonality=float(np.asarray(ratios)[shares[best].argmax()]))
    if not np.any(regimes > 1):
        return choice

    scaled: Spaces = gather(groups, regimes > 1).contained(protected)
    if options.scaling == "merged":
        merged = strongest(_span(scaled.bases(protected), options.cut), rows, rank=scaling_rank)
        scaled = Vectors(shrink_to_bucket(merged).basis[None])
    return choice.replace(scaled=scaled)


def release(
    candidates: Sequence[Candidates],
    protected: Subspace,
    released: np.ndarray,
    start: Array,
    *,
    options: RegimeOptions,
) -> tuple[Subspace, Release]:
    """Takes the `released` candidates out of a layer's protected subspace.

    A direction that they share with a candidate in another regime is released too.

    Returns:
        What stays protected, and the layer's penalty, which is measured from the weights `start`.
    """
    spaces = gather([group.spaces for group in candidates], released).contained(widen(protected))
    bases = spaces.bases(protected)
    directions = shrink_to_bucket(_span(bases, options.cut))
    held = directions.basis[None] if options.scaling == "merged" else bases
    remaining = shrink_to_bucket(difference(widen(protected), widen(directions)))
    return remaining, Release(directions, held, start)


def _span(bases: Array, cut: float) -> Subspace:
    return widen(union(widen(Subspace.empty(bases.shape[1])), bases, cut=cut))
