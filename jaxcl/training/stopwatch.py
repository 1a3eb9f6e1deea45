"""Splits a run's time into phases, with compilation counted apart."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax


def _covered(spans: list[tuple[float, float]]) -> float:
    """Returns the length of a union of intervals, which overlap where functions are nested."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


class Stopwatch:
    """Adds up the seconds of each phase, starting from those of an earlier part of the run."""

    def __init__(self, earlier: Mapping[str, float] | None = None) -> None:
        self._seconds = collections.defaultdict(float, earlier or {})
        self._started = time.perf_counter() - self._seconds["total"]

    def read(self) -> dict[str, float]:
        """Returns the seconds of each phase so far, and their "total"."""
        return {**self._seconds, "total": time.perf_counter() - self._started}

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Adds the block's time to a phase, except what JAX spent compiling, which is "compile"."""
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
            self._seconds["compile"] += compiling
            self._seconds[name] += time.perf_counter() - start - compiling
