"""Separates pure computations from the checks and shortcuts that need concrete values."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

P = ParamSpec("P")


def is_traced(*trees: Any) -> bool:
    """Returns whether any leaf is being traced, as under `jit` or `vmap`, and so has no value."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_tracing() -> bool:
    """Returns whether this call is inside `jit`, where even a new constant is traced."""
    return is_traced(jax.device_put(0))


def eager_check(check: Callable[P, None]) -> Callable[P, None]:
    """Decorates a function that raises or warns about values, so that tracing skips it."""

    @functools.wraps(check)
    def skipped_if_traced(*args: P.args, **options: P.kwargs) -> None:
        if not is_traced(args, options):
            check(*args, **options)

    return skipped_if_traced


def array_module(*trees: Any) -> ModuleType:
    """Returns NumPy for concrete arrays, and `jax.numpy` for traced ones.

    Padding, slicing and sorting between tasks meet new shapes with every task. NumPy does that
    work without compiling, and the same code can still be traced.
    """
    return jnp if is_traced(trees) else np


def is_finite(tree: Any) -> bool:
    """Returns whether no concrete leaf has a NaN or an infinity. A sharded one is not gathered."""
    # A signal can interrupt this wait, but not NumPy's.
    for leaf in jax.tree.leaves(jax.block_until_ready(tree)):
        xp = np if getattr(leaf, "is_fully_replicated", True) else jnp
        if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) and not xp.isfinite(leaf).all():
            return False
    return True


def first_indices(mask: Any, count: int) -> Any:
    """Returns the indices of the first `count` true entries of a mask (n,), padded with −1."""
    xp = array_module(mask)
    mask = xp.pad(xp.asarray(mask), (0, count))
    indices = xp.argsort(~mask, stable=True)[:count]
    return xp.where(mask[indices], indices, -1).astype(np.int32)


def is_among_largest(values: Any, count: int) -> Any:
    """Marks the `count` largest of `values` (n,), and the earlier ones among equals."""
    xp = array_module(values)
    return xp.argsort(xp.argsort(-xp.asarray(values), stable=True)) < count
