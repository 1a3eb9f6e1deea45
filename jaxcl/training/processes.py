"""Synchronises the processes of a multi-host run. All compute, and only the first writes."""

import json
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxcl.errors import InputError

T = TypeVar("T")

_FAILED = -1


def is_first_process() -> bool:
    """Returns whether this is the process that writes files."""
    return jax.process_index() == 0


def agreed(what: str, find: Callable[[], T], describe: Callable[[T], Any]) -> T:
    """Returns `find()`, once every process has found something of the same JSON description.

    Otherwise all of them raise, so that none is left waiting, and none trains on its own.
    """
    if jax.process_count() == 1:
        return find()
    checksum = _FAILED
    try:
        found = find()
        checksum = zlib.crc32(json.dumps(describe(found), sort_keys=True).encode()) >> 1
    finally:
        checksums = multihost_utils.process_allgather(np.int32(checksum))
    if (failed := np.flatnonzero(checksums == _FAILED)).size:
        raise InputError(f"Process {failed[0]} could not start. Its own output says why.")
    if (others := np.flatnonzero(checksums != checksums[0])).size:
        raise InputError(
            f"Processes 0 and {others[0]} differ in their {what}. Give all the same flags and "
            "data, and a folder that all can read."
        )
    return found


def largest(number: int) -> int:
    """Returns the largest of the processes' numbers. All must call it at the same point."""
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())
