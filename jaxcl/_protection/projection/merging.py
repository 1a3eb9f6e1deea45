"""Merges moments or subspaces that were made from separate data sets."""

import functools
from typing import TypeVar

from jaxcl._protection.collect.statistics import Moments
from jaxcl._protection.projection.spaces import Subspaces, join_subspaces, warn_of_full_layers
from jaxcl.errors import InputError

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
        InputError: If they were made for different models.
    """
    kinds = {type(part) for part in (first, *others)}
    if kinds not in ({Moments}, {Subspaces}):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"merge takes only Moments or only Subspaces, as arguments; got {names}.")
    if isinstance(first, Moments):
        if max_rank is not None:
            raise InputError("max_rank applies to subspaces, not to moments.")
        return functools.reduce(Moments.joined, others, first)  # type: ignore[arg-type]
    merged = functools.reduce(functools.partial(join_subspaces, max_rank=max_rank), others, first)
    warn_of_full_layers(first, merged)
    return merged
