import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcl.methods.projection.step import identity_scalings, scale_weights
from jaxcl.subspaces import basis
from jaxcl.testing import assert_orthonormal
from tests.common import (
    WIDTH,
    normal,
    orthonormal,
    padded_subspace,
    projector,
    seeds,
)

EYE = np.eye(WIDTH, dtype=np.float32)


@given(seeds, st.integers(0, WIDTH))
def test_projection_is_idempotent_and_orthogonal(seed, rank):
    rng = np.random.default_rng(seed)
    subspace, vectors = padded_subspace(orthonormal(rng, WIDTH, rank)), normal(rng, WIDTH, 5)
    outside = basis.project_off(subspace, vectors)
    np.testing.assert_allclose(basis.project_off(subspace, outside), outside, atol=1e-5)
    np.testing.assert_allclose(subspace.basis.T @ outside, 0, atol=1e-5)
    np.testing.assert_allclose(outside + basis.project_onto(subspace, vectors), vectors, atol=1e-5)


class UnionTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_shared_direction_counts_once(self):
        spaces = np.stack([EYE[:, [0, 1]], EYE[:, [0, 2]], EYE[:, [0, 3]]])
        result = self.variant(basis.union)(basis.Subspace.empty(WIDTH), spaces, cut=0.5)
        assert_orthonormal(result)
        np.testing.assert_allclose(projector(result.basis), projector(EYE[:, :4]), atol=1e-6)
        np.testing.assert_allclose(abs(result.basis[0, 0]), 1, atol=1e-6)

    @chex.variants(with_jit=True, without_jit=True)
    def test_a_full_subspace_leaves_exactly_nothing(self):
        rng = np.random.default_rng(0)
        full = padded_subspace(orthonormal(rng, WIDTH, WIDTH))
        np.testing.assert_array_equal(
            self.variant(basis.project_off)(full, normal(rng, WIDTH, 3)), 0
        )


@pytest.mark.parametrize(("cut", "rank"), [(0.25, 2), (0.35, 1)])
def test_cut_is_on_the_singular_value_of_what_is_new(cut, rank):
    tilted = (np.sqrt(1 - 0.3**2) * EYE[:, :1] + 0.3 * EYE[:, 1:2]).astype(np.float32)
    assert basis.union(padded_subspace(EYE[:, :1]), tilted[None], cut=cut).rank == rank


@given(seeds, st.integers(0, WIDTH), st.sampled_from([2, 6]))
def test_union_keeps_old_columns_and_nearly_holds_each_space(seed, old_rank, count):
    rng, cut = np.random.default_rng(seed), 0.25
    old = padded_subspace(orthonormal(rng, WIDTH, old_rank))
    spaces = np.stack([orthonormal(rng, WIDTH, 3) for _ in range(count)])
    new = basis.union(old, spaces, cut=cut)
    assert_orthonormal(new)
    np.testing.assert_array_equal(new.basis[:, :old_rank], old.basis[:, :old_rank])
    assert np.linalg.norm(basis.project_off(new, spaces), 2, axis=(1, 2)).max() <= cut + 1e-4


@given(seeds)
def test_contained_bases_are_orthonormal_inside_and_close(seed):
    rng = np.random.default_rng(seed)
    columns = orthonormal(rng, WIDTH, 8)
    nearly = np.linalg.qr(columns[:, :3] + 0.03 * normal(rng, WIDTH, 3))[0]
    (inside,) = basis.contain(padded_subspace(columns), np.pad(nearly, ((0, 0), (0, 1)))[None])
    assert_orthonormal(basis.Subspace(inside, 3))
    np.testing.assert_allclose(projector(columns) @ inside, inside, atol=1e-5)
    assert np.all(np.sum(inside[:, :3] * nearly, axis=0) > 0.9)


@given(seeds, st.integers(0, 6))
def test_difference_is_the_rest(seed, rank):
    rng = np.random.default_rng(seed)
    whole = orthonormal(rng, WIDTH, 6)
    part = whole @ orthonormal(rng, 6, rank)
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
    spaces = jnp.asarray([[orthonormal(rng, WIDTH, 2)] for _ in range(3)])
    unions = jax.vmap(lambda s: basis.union(basis.Subspace.empty(WIDTH), s, cut=0.5))(spaces)
    for index in range(3):
        np.testing.assert_allclose(
            projector(unions.basis[index]), projector(spaces[index, 0]), atol=1e-5
        )
