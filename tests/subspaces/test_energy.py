import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcl.subspaces import Moment, accumulate, cover_energy
from jaxcl.subspaces.energy import pick_task_columns
from jaxcl.testing import assert_orthonormal
from tests.common import (
    WIDTH,
    normal,
    orthonormal,
    padded_subspace,
    projector,
    seeds,
)
from tests.subspaces.strategies import widths, with_rank
from tests.variants import VariantsTest, both_variants

EYE = np.eye(WIDTH, dtype=np.float32)
EMPTY = padded_subspace(EYE[:, :0])
GRAM = np.diag(np.array([50, 30, 15, 4, 1] + [0] * 11, np.float32))


class EnergyRuleTest(VariantsTest):
    @both_variants
    def test_takes_the_fewest_directions_that_reach_the_share(self):
        # The authors' code stops one short: it would give 0, 1, 2 and 3.
        for energy, rank in [(0.4, 1), (0.7, 2), (0.9, 3), (0.97, 4), (1.0, 5)]:
            result = self.call(cover_energy, EMPTY, GRAM, energy=energy)
            np.testing.assert_allclose(projector(result.basis), projector(EYE[:, :rank]), atol=1e-6)

    @both_variants
    def test_counts_what_is_protected_already(self):
        old = padded_subspace(EYE[:, [1, 9]])
        assert self.call(cover_energy, old, GRAM, energy=0.25).rank == 2
        result = self.call(cover_energy, old, GRAM, energy=0.7)
        np.testing.assert_allclose(projector(result.basis), projector(EYE[:, [0, 1, 9]]), atol=1e-6)

    @both_variants
    def test_streaming_equals_one_product(self):
        rows, moment = normal(np.random.default_rng(0), 30, WIDTH), Moment.zero(WIDTH)
        for part in np.split(rows, 3):
            moment = self.call(accumulate, moment, part)
        np.testing.assert_allclose(moment.gram, rows.T @ rows, atol=1e-4)
        assert moment.count == 30


# (rows, width). Only the width reaches compiled code.
shapes = st.tuples(st.sampled_from([40, 16, 3, 1]), widths)


@settings(max_examples=100)
@given(seeds, with_rank(shapes, lambda shape: shape[1]), st.floats(0.05, 0.999))
def test_matches_a_float64_svd(seed, size, energy):
    rng, ((count, width), old_rank) = np.random.default_rng(seed), size
    old = orthonormal(rng, width, old_rank)
    rows = normal(rng, count, width) * np.geomspace(1, 0.05, width, dtype=np.float32)
    squares = np.linalg.svd(rows - rows @ projector(old), compute_uv=False) ** 2
    left_out = np.cumsum(squares[::-1])[::-1] / np.sum(rows.astype(np.float64) ** 2)
    result = cover_energy(padded_subspace(old), rows.T @ rows, energy=energy)
    assert_orthonormal(result)
    assert result.rank == old_rank + np.sum(left_out > 1 - energy)
    assert np.sum((rows @ np.asarray(result.basis)) ** 2) >= (energy - 1e-5) * np.sum(rows**2)


@settings(max_examples=100)
@given(seeds, with_rank(shapes, min), st.sampled_from([1e-12, 1.0, 1e12]))
def test_full_energy_finds_the_true_rank_at_any_scale_and_only_once(seed, size, scale):
    rng, ((count, width), rank) = np.random.default_rng(seed), size
    # A square Gaussian matrix can have singular values below the noise floor, so these are set.
    values = np.float32(scale * 10 ** rng.uniform(-1, 1, rank))
    rows = orthonormal(rng, count, rank) * values @ orthonormal(rng, width, rank).T
    first = cover_energy(padded_subspace(np.zeros((width, 0))), rows.T @ rows, energy=1.0)
    assert first.rank == rank
    assert cover_energy(first, 10 * rows.T @ rows, energy=1.0).rank == rank


@pytest.mark.parametrize(("value", "rank"), [(0.0, 0), (3.0, 1)])
def test_zero_and_constant_inputs_give_a_valid_basis(value, rank):
    result = cover_energy(EMPTY, np.full((WIDTH, WIDTH), value, np.float32), energy=1.0)
    assert_orthonormal(result)
    assert result.rank == rank


def test_trgp_pools_old_and_new_directions_and_protects_every_new_one():
    old = padded_subspace(EYE[:, [3, 1, 9]])
    extended, mask = pick_task_columns(old, Moment(GRAM, 1.0), energy=0.9)
    assert_orthonormal(extended)
    np.testing.assert_array_equal(np.flatnonzero(mask), [1, 3, 4])
    np.testing.assert_allclose(projector(extended.basis * mask), projector(EYE[:, :3]), atol=1e-6)
    # The authors' code leaves the strongest new direction, here the first axis, unprotected.
    expected = projector(EYE[:, [0, 1, 2, 3, 9]])
    np.testing.assert_allclose(projector(extended.basis), expected, atol=1e-6)
