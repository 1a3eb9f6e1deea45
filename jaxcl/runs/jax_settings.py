"""Records the JAX settings on which a run's random numbers depend, and restores them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

# JAX's defaults, which a run that recorded none is taken to have had.
DEFAULT_JAX_SETTINGS = {"default_prng_impl": "threefry2x32", "threefry_partitionable": True}


def current_jax_settings() -> dict[str, Any]:
    """Returns the present values of the settings."""
    return {
        name: getattr(jax.config, f"jax_{name}") for name in (*DEFAULT_JAX_SETTINGS, "enable_x64")
    }


@contextlib.contextmanager
def under_jax_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    """Applies stored settings within the block, and ignores any other name among them."""
    with contextlib.ExitStack() as stack:
        for name, value in current_jax_settings().items():
            stack.enter_context(getattr(jax, name)(settings.get(name, value)))
        yield
