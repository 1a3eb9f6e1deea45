"""An integer hash whose values depend on no setting or version of JAX."""

from typing import TypeVar

import numpy as np
from jax import Array

T = TypeVar("T", Array, np.ndarray)


def scramble(values: T) -> T:
    """Maps uint32 values to pseudo-random ones, one to one, and zero to zero."""
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        values = (values ^ (values >> 16)) * np.uint32(multiplier)
    return values ^ (values >> 16)
