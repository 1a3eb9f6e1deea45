"""Counts the programs that XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """Yields a list that gains the name of each program compiled, or read from the disk cache."""
    names = []

    def listen(event, duration_secs, *, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
