"""Splits a run's time into phases, with compilation counted apart."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax

Seconds = collections.defaultdict[str, float]


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of a union of intervals. Nested functions are traced within their callers."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


@contextlib.contextmanager
def timed(seconds: Seconds, phase: str) -> Iterator[None]:
    """Adds the block's time to `seconds[phase]`, but what JAX spent compiling to "compile"."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(listen)
    start = time.perf_counter()
    try:
        yield
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
        compiling = _covered(spans)
        seconds["compile"] += compiling
        seconds[phase] += time.perf_counter() - start - compiling
