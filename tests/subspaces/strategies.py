"""Each new shape costs a compilation, so shapes have few values. Padded ranks are only data."""

import numpy as np
from hypothesis import strategies as st

from tests.common import WIDTH, orthonormal

widths = st.sampled_from([WIDTH, 5, 1])


def ranks(limit):
    """Any rank up to `limit`, with extra weight on 0, 1 and the limit."""
    return st.sampled_from([limit, min(1, limit), 0]) | st.integers(0, limit)


def with_rank(shapes, limit=lambda shape: shape):
    """Pairs of a shape and a rank of at most `limit(shape)`."""
    return shapes.flatmap(lambda shape: st.tuples(st.just(shape), ranks(limit(shape))))


def spanning_rows(rng, count, basis, *, padded_to):
    """`count` rows that span `basis`, then rows of zeros, so that all counts share one shape."""
    rank = basis.shape[1]
    # Random singular values can fall below the noise floor, and equal ones lift the noise above it.
    rows = orthonormal(rng, count, rank) * np.geomspace(1, 0.3, rank) @ basis.T * count**0.5
    return np.pad(rows, ((0, padded_to - count), (0, 0))).astype(np.float32)
