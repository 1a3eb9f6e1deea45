"""Reads memory limits, so that an array that cannot fit is refused before it is allocated."""

import functools
from pathlib import Path

import jax
import psutil

from jaxcl.errors import InputError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@functools.cache
def host_memory() -> int:
    """Returns the size of main memory in bytes, or the container's limit if that is lower."""
    total = psutil.virtual_memory().total
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    return min(total, int(limit)) if limit.isdecimal() else total


def device_memory() -> int:
    """Returns the default device's memory in bytes. For a CPU, that is the host's memory."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_memory()


def check_fits(what: str, nbytes: int, *, on_device: bool = False, advice: str = "") -> None:
    """Raises if `nbytes` exceeds the total memory. `what` names the data in the message."""
    if nbytes > (limit := device_memory() if on_device else host_memory()):
        raise InputError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, and the "
            f"{'device' if on_device else 'machine'} has {limit / 1e9:,.1f} GB. {advice}".strip()
        )
