"""Each new shape costs a compilation, so shapes have few values. Padded ranks are only data."""

from hypothesis import strategies as st

from tests.common import WIDTH

widths = st.sampled_from([WIDTH, 5, 1])


def ranks(limit):
    """Any rank up to `limit`, with extra weight on 0, 1 and the limit."""
    return st.sampled_from([limit, min(1, limit), 0]) | st.integers(0, limit)


def with_rank(shapes, limit=lambda shape: shape):
    """Pairs of a shape and a rank of at most `limit(shape)`."""
    return shapes.flatmap(lambda shape: st.tuples(st.just(shape), ranks(limit(shape))))
