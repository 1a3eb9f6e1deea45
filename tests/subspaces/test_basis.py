import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxcl.methods.projection.step import identity_scalings, scale_weights
from jaxcl.subspaces import basis
from jaxcl.testing import assert_orthonormal
from tests.common import WIDTH, normal, orthonormal, padded_subspace, projector, seeds
from tests.subspaces.strategies import ranks, widths, with_rank
from tests.variants import VariantsTest, both_variants

EYE = np.eye(WIDTH, dtype=np.float32)
EMPTY = basis.Subspace.empty(WIDTH)
project_off, project_onto = jax.jit(basis.project_off), jax.jit(basis.project_onto)


@settings(max_examples=50)
@given(seeds, with_rank(widths), st.sampled_from([5, 1]))
def test_projection_is_idempotent_and_orthogonal(seed, size, count):
    rng, (width, rank) = np.random.default_rng(seed), size
    columns, vectors = orthonormal(rng, width, rank), normal(rng, width, count)
    subspace = padded_subspace(columns)
    outside = np.asarray(project_off(subspace, vectors))
    np.testing.assert_allclose(outside, vectors - projector(columns) @ vectors, atol=1e-5)
    np.testing.assert_allclose(project_off(subspace, outside), outside, atol=1e-5)
    np.testing.assert_allclose(columns.T @ outside, 0, atol=1e-5)
    inside = np.asarray(project_onto(subspace, vectors))
    np.testing.assert_allclose(outside + inside, vectors, atol=1e-5)


class UnionTest(VariantsTest):
    @both_variants
    def test_a_shared_direction_counts_once(self):
        spaces = np.stack([EYE[:, [0, 1]], EYE[:, [0, 2]], EYE[:, [0, 3]]])
        result = jax.device_get(self.call(basis.union, EMPTY, spaces, cut=0.5))
        assert_orthonormal(result)
        np.testing.assert_allclose(projector(result.basis), projector(EYE[:, :4]), atol=1e-6)
        np.testing.assert_allclose(abs(result.basis[0, 0]), 1, atol=1e-6)

    @both_variants
    def test_a_full_subspace_leaves_exactly_nothing(self):
        rng = np.random.default_rng(0)
        full = padded_subspace(orthonormal(rng, WIDTH, WIDTH))
        np.testing.assert_array_equal(self.call(basis.project_off, full, normal(rng, WIDTH, 6)), 0)


@pytest.mark.parametrize(("cut", "rank"), [(0.25, 2), (0.35, 1)])
def test_cut_is_on_the_singular_value_of_what_is_new(cut, rank):
    tilted = (np.sqrt(1 - 0.3**2) * EYE[:, :1] + 0.3 * EYE[:, 1:2]).astype(np.float32)
    assert basis.union(padded_subspace(EYE[:, :1]), tilted[None], cut=cut).rank == rank


@pytest.mark.parametrize(("width", "count", "cut"), [(64, 4000, 0.01), (256, 200, 0), (64, 10, 0)])
def test_the_round_off_of_many_equal_spaces_does_not_spoil_the_old_basis(width, count, cut):
    columns = orthonormal(np.random.default_rng(0), width, width // 2 + 1)
    old, space = columns[:, 1:], (columns[:, :1] + columns[:, 1:2]) / np.float32(np.sqrt(2))
    new = jax.device_get(basis.union(padded_subspace(old), np.stack([space] * count), cut=cut))
    assert_orthonormal(new)
    np.testing.assert_allclose(projector(new.basis) @ columns, columns, atol=1e-5)


# (width, spaces, columns of each): fewer columns in all than the width, more, and as many.
UNIONS = [(WIDTH, 2, 3), (WIDTH, 6, 3), (1, 1, 1)]


@settings(max_examples=50)
@given(seeds, st.sampled_from(UNIONS), st.data())
def test_union_keeps_old_columns_and_nearly_holds_each_space(seed, shape, data):
    rng, cut, (width, count, capacity) = np.random.default_rng(seed), 0.25, shape
    old = orthonormal(rng, width, data.draw(ranks(width)))
    spaces = np.stack([orthonormal(rng, width, capacity) for _ in range(count)])
    for space in spaces:
        space[:, data.draw(ranks(capacity)) :] = 0
    new = jax.device_get(basis.union(padded_subspace(old), spaces, cut=cut))
    assert_orthonormal(new)
    np.testing.assert_array_equal(new.basis[:, : old.shape[1]], old)
    outside = spaces - projector(new.basis) @ spaces
    assert np.linalg.norm(outside, 2, axis=(1, 2)).max() <= cut + 1e-4
    values = np.linalg.svd(np.hstack(spaces - projector(old) @ spaces), compute_uv=False)
    assert np.sum(values > cut + 1e-4) <= new.rank - old.shape[1] <= np.sum(values > cut - 1e-4)


@settings(max_examples=50)
@given(seeds, with_rank(widths), ranks(4))
@example(0, (WIDTH, 8), 3)
def test_contained_bases_are_orthonormal_inside_and_close(seed, size, rank):
    rng, rank = np.random.default_rng(seed), min(size[1], rank)
    columns = orthonormal(rng, *size)
    nearly = np.linalg.qr(columns[:, :rank] + 0.03 * normal(rng, size[0], rank))[0]
    padded = np.pad(nearly, ((0, 0), (0, 4 - rank)))
    (inside,) = np.asarray(basis.contain(padded_subspace(columns), padded[None]))
    assert_orthonormal(basis.Subspace(inside, rank))
    np.testing.assert_allclose(projector(columns) @ inside, inside, atol=1e-5)
    assert np.all(np.sum(inside[:, :rank] * nearly, axis=0) > 0.9)


@settings(max_examples=50)
@given(seeds, with_rank(widths), st.data())
def test_difference_is_the_rest(seed, size, data):
    rng = np.random.default_rng(seed)
    whole = orthonormal(rng, *size)
    part = whole @ orthonormal(rng, size[1], data.draw(ranks(size[1])))
    rest = basis.difference(padded_subspace(whole), padded_subspace(part))
    assert_orthonormal(rest)
    np.testing.assert_allclose(projector(rest.basis), projector(whole) - projector(part), atol=1e-5)


def test_strongest_keeps_the_directions_with_most_energy():
    rows = np.diag(np.array([1, 5, 0, 3] + [9] * 12, np.float32))
    subspace = padded_subspace(EYE[:, :4])
    for rank, columns in ((2, [1, 3]), (8, [0, 1, 2, 3])):
        kept = basis.strongest(subspace, rows, rank=rank)
        assert_orthonormal(kept)
        np.testing.assert_allclose(projector(kept.basis), projector(EYE[:, columns]), atol=1e-6)


def test_buckets_are_few_and_large_enough():
    sizes = [basis.bucket(rank, 784) for rank in range(785)]
    assert all(size >= rank for rank, size in enumerate(sizes))
    assert sorted(set(sizes)) == [0, 32, 64, 128, 192, 256, 384, 512, 768, 784]


@pytest.mark.parametrize("diagonal", [False, True])
def test_scaling_multiplies_the_weights_inside_its_space(diagonal):
    weights, spaces = normal(np.random.default_rng(0), WIDTH, 3), EYE[None, :, :2]
    identity = identity_scalings(spaces, diagonal=diagonal)
    np.testing.assert_array_equal(scale_weights(weights, spaces, identity), weights)
    expected = np.vstack([3 * weights[:2], weights[2:]])
    np.testing.assert_allclose(scale_weights(weights, spaces, 3 * identity), expected, rtol=1e-6)


def test_union_runs_under_vmap():
    rng = np.random.default_rng(0)
    spaces = np.array([[orthonormal(rng, WIDTH, 2)] for _ in range(3)])
    unions = jax.vmap(lambda s: basis.union(EMPTY, s, cut=0.5))(spaces)
    for union, (space,) in zip(np.asarray(unions.basis), spaces, strict=True):
        np.testing.assert_allclose(projector(union), projector(space), atol=1e-5)
