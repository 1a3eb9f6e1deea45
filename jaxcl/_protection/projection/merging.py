"""Merges moments or subspaces that were made from separate data sets."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.linalg import norm

from jaxcl._protection.collect.marks import SAME_WEIGHTS
from jaxcl._protection.collect.statistics import Moments
from jaxcl._protection.projection.spaces import Subspaces, protect_task, warn_of_full_layers
from jaxcl._utils.eager import eager_check, is_traced
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError
from jaxcl.subspaces.basis import Subspace, as_subspace, span, widen

T = TypeVar("T", Moments, Subspaces)


def merge(first: T, *others: T, max_rank: int | None = None) -> T:
    """Merges moments or subspaces from several data sets, collected with the same parameters.

    Moments add up, as if their data had been collected together. A rule then keeps a share of the
    total energy, so a small data set may be outweighed. Merged subspaces keep all that each does.

    Args:
        first: Moments or subspaces.
        *others: More of the same type.
        max_rank: Fixes the size of every merged basis, as in `principal_subspaces`.

    Raises:
        InputError: If they were made for different models, or at different weights.
    """
    kinds = {type(part) for part in (first, *others)}
    if kinds not in ({Moments}, {Subspaces}):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"merge takes only Moments or only Subspaces, as arguments; got {names}.")
    if isinstance(first, Moments):
        if max_rank is not None:
            raise InputError("max_rank applies to subspaces, not to moments.")
        merged: Any = functools.reduce(Moments.joined, others, first)  # type: ignore[arg-type]
    else:
        merged = functools.reduce(functools.partial(_join, max_rank=max_rank), others, first)
        warn_of_full_layers(first, merged)
    _check_same_weights([first, *others])
    return merged


@eager_check
def _check_same_weights(parts: Sequence[Any]) -> None:
    """Compares the marks of all moments or subspaces, except those of no task."""
    known: dict[str, np.ndarray] = {}
    marks = [part.marks or {} for part in parts if getattr(part, "task_count", 1)]
    for name, mark in (item for own in marks for item in own.items()):
        first = known.setdefault(name, mark := np.asarray(mark))
        if norm(mark - first) > SAME_WEIGHTS * norm(first):
            raise InputError(
                f"These were collected at different values of {name.partition('/')[2]!r}, so one "
                "of them would not protect its data. Collect all at the same weights. To add a "
                "task that was learnt later, pass previous= to the rule."
            )


def _join(first: Subspaces, second: Subspaces, *, max_rank: int | None) -> Subspaces:
    """Returns the smallest subspaces that contain both arguments."""
    leaves = second.layout.layers

    def grow(path: str, old: Subspace) -> Subspace:
        return leaves[path].over_groups(span)(
            widen(old), as_subspace(gathered(second.layers[path]))
        )

    joined = protect_task(
        first,
        second.layout,
        second.lookups,
        grow,
        marks=(second if is_traced(second) or second.task_count else first).marks,
        identify=lambda path: id(second.layers[path]),
        max_rank=max_rank,
    )
    return joined.replace(task_count=first.task_count + second.task_count)
