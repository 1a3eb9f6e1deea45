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
