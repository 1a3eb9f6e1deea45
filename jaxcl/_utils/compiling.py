"""Two forms of `jax.jit` that spend less time compiling the work between tasks."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from jaxcl._utils.eager import is_traced, is_tracing

T = TypeVar("T")

_MAX_PROGRAMS = 16
_PROGRAMS: dict[Hashable, Any] = {}
# Marks of a program that depends on Python objects which its text does not show.
_HIDDEN_INPUTS = ("callback", "jax.const")


# XLA's older code generator, which JAX 0.11 dropped, halves the time again.
_QUICK_OPTIONS = {"xla_backend_optimization_level": 0} | (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
_MAX_QUICK_BYTES = 2**24


def quick_jit(
    function: Callable[..., T], *, static_argnames: str | Sequence[str] = ()
) -> Callable[..., T]:
    """Works like `jax.jit`, for a function that runs about once per task.

    Such a function spends its time in BLAS and LAPACK. On small arrays, optimising its other code
    for a CPU would take seconds and save milliseconds, so that is skipped.
    """
    usual = jax.jit(function, static_argnames=static_argnames)
    quick = jax.jit(function, static_argnames=static_argnames, compiler_options=_QUICK_OPTIONS)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> T:
        # JAX refuses compiler options inside another `jit`.
        leaves = jax.tree.leaves((arguments, options))
        is_alone_on_cpu = not (is_traced(leaves) or is_tracing()) and jax.default_backend() == "cpu"
        if is_alone_on_cpu and sum(getattr(x, "nbytes", 0) for x in leaves) <= _MAX_QUICK_BYTES:
            return quick(*arguments, **options)
        return usual(*arguments, **options)

    return call


def jit_by_content(function: Callable[..., T]) -> Callable[..., T]:
    """Works like `jax.jit`, but shares compiled code among all functions with the same program.

    `jax.jit` would find the code by the user's function alone. If that reads a variable that has
    changed since, such as the index of the current head, the old model would be run in silence.
    """
    # A program's text would not show which arguments were dropped, and so which ones it reads.
    jitted, known = jax.jit(function, keep_unused=True), {}

    def find(signature: Hashable, arguments: tuple[Any, ...]) -> Callable[..., T]:
        jaxpr = jax.make_jaxpr(jitted)(*arguments)
        if jaxpr.effects or is_traced(jaxpr.consts):  # Reading a `jax.Ref` is an effect.
            return jitted
        lowered = jitted.lower(*arguments)
        text = lowered.as_text()
        if any(mark in text for mark in _HIDDEN_INPUTS):
            return jitted
        place = jax.config.values["jax_default_device"]
        key = hashlib.sha256(text.encode()).digest(), signature, lowered.out_tree, place
        _PROGRAMS[key] = _PROGRAMS.pop(key, None) or lowered.compile()
        if len(_PROGRAMS) > _MAX_PROGRAMS:
            del _PROGRAMS[next(iter(_PROGRAMS))]
        return _PROGRAMS[key]

    def call(*arguments: Any) -> T:
        if is_traced(arguments):
            return jitted(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, *((jax.typeof(x), getattr(x, "sharding", None)) for x in leaves)
        if signature not in known:
            known[signature] = find(signature, arguments)
        return known[signature](*arguments)

    return call
