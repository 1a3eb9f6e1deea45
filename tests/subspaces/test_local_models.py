import functools
import math
import re

import chex
import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxcl import subspaces
from jaxcl.subspaces import LocalFit, LocalModel, altmin, kernel_weights, local_basis
from jaxcl.subspaces.local_models import DISTANCES, KERNELS, kmeans_anchors, random_anchors
from jaxcl.testing import assert_orthonormal
from tests.common import (
    KEY,
    assert_full_precision,
    equations,
    normal,
    orthonormal,
    projector,
    seeds,
)
from tests.subspaces.strategies import ranks
from tests.variants import VariantsTest, both_variants

ROWS, COLUMNS, RANK = 12, 20, 3
FIT = LocalFit(anchors=4, rank=RANK)
fit_one = jax.jit(altmin, static_argnames="rank")
basis_of = jax.jit(local_basis)

# (rows, columns, the model's rank): fewer rows than columns, more, and ranks from 1 to full.
sizes = st.sampled_from([(ROWS, COLUMNS, RANK), (COLUMNS, 6, 1), (RANK, COLUMNS, RANK)])


def weighted_problem(seed, rows=ROWS, columns=COLUMNS, spectrum=(9, 7, 5, 1, 0.5, 0.2)):
    rng, rank = np.random.default_rng(seed), min(rows, columns, len(spectrum))
    left, right = orthonormal(rng, rows, rank), orthonormal(rng, columns, rank)
    matrix = left * np.float32(spectrum[:rank]) @ right.T
    return matrix, *(rng.uniform(0.1, 1, size).astype(np.float32) for size in (rows, columns))


def objective(model, matrix, ridge):
    left, right = np.float64(model.left), np.float64(model.right)
    kernel = np.outer(model.row_weights, model.column_weights)
    return np.sum(kernel * (left @ right.T - matrix) ** 2) + ridge * (
        np.sum(left**2) + np.sum(right**2)
    )


@pytest.mark.parametrize(
    ("kernel", "paper", "compact"),
    [
        ("uniform", lambda z: 1, True),
        ("logistic", lambda z: 1 / (math.exp(z) + 2 + math.exp(-z)), False),
        ("gaussian", lambda z: math.exp(-z * z / 2) / math.sqrt(2 * math.pi), False),
        ("triangular", lambda z: 1 - z, True),
        ("cosine", lambda z: math.pi / 4 * math.cos(math.pi * z / 2), True),
        ("epanechnikov", lambda z: 0.75 * (1 - z * z), True),
        (
            "silverman",
            lambda z: math.exp(-z / 2**0.5) * math.sin(z / 2**0.5 + math.pi / 4) / 2,
            False,
        ),
    ],
)
def test_kernels_are_the_papers_up_to_a_factor(kernel, paper, compact):
    angles = np.array([0, 0.2, 0.45, 0.6, 1.5], np.float32)
    vectors = 7 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    weigh = functools.partial(kernel_weights, kernel=kernel, distance="angular", bandwidth=0.5)
    weights = np.asarray(jax.jit(weigh)(vectors[:1], vectors))
    expected = [0 if compact and z >= 1 else paper(z) / paper(0) for z in angles / 0.5]
    np.testing.assert_allclose(weights[0], expected, atol=1e-3)


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_never_rise_or_go_negative(kernel):
    values = np.asarray(jax.jit(KERNELS[kernel])(np.linspace(0, 200, 4001, dtype=np.float32)))
    assert np.all(values >= 0)
    assert np.all(np.diff(values) <= 1e-7)


def test_distances():
    vectors = np.array([[3, 0], [0, 4], [0, 0], [-5, 0]], np.float32)
    right = math.pi / 2
    norms = np.linalg.norm(vectors, axis=1)
    angles = jax.jit(DISTANCES["angular"])(vectors[:1], vectors, norms)
    np.testing.assert_allclose(angles, [[0, right, right, math.pi]], atol=1e-3)
    lengths = jax.jit(DISTANCES["euclidean"])(vectors[:1], vectors, norms)
    np.testing.assert_allclose(lengths, np.array([[0, 5, 3, 8]]) / math.sqrt(12.5), atol=1e-5)


def test_random_anchors_skip_zero_rows_and_repeat_only_when_they_must():
    vectors = np.array([[0], [1], [0], [2], [3]], np.float32)
    draw, lengths = jax.jit(random_anchors, static_argnums=3), vectors[:, 0]
    assert sorted(np.asarray(draw(KEY, vectors, lengths, 3)).ravel()) == [1, 2, 3]
    assert sorted(np.asarray(draw(KEY, vectors, lengths, 6)).ravel()) == [1, 1, 2, 2, 3, 3]


def test_kmeans_anchors_are_cluster_centres():
    vectors = np.array([[1], [2], [3], [0], [101], [103]], np.float32)
    centres = jax.jit(kmeans_anchors, static_argnums=3)(KEY, vectors, vectors[:, 0], 2)
    np.testing.assert_allclose(np.sort(np.asarray(centres).ravel()), [2, 102])


@settings(max_examples=40)
@given(seeds, sizes, st.sampled_from([0.0, 0.01, 1.0]))
def test_the_objective_never_rises(seed, size, ridge):
    problem, rank = weighted_problem(seed, *size[:2]), size[2]
    models = [fit_one(KEY, *problem, rank=rank, sweeps=sweeps, ridge=ridge) for sweeps in range(9)]
    values = np.array([objective(model, problem[0], ridge) for model in models])
    if ridge == 0 and rank == min(size[:2]):
        assert np.all(values[2:] < 1e-9 * values[0])  # The fit is exact, and round-off is left.
    else:
        assert np.all(np.diff(values) <= 1e-5 * values[:-1])
        assert values[-1] < values[1] < values[0]


@settings(max_examples=40)
@given(seeds, sizes, ranks(6))
@example(0, (ROWS, COLUMNS, RANK), 6)
@example(100_000, (3, 20, 3), 6)  # The start is ill-conditioned.
def test_altmin_reaches_the_weighted_svd(seed, size, data_rank):
    rank = size[2]
    # The sweeps converge by the gap after the model's last singular value.
    spectrum = [*(9, 7, 5)[:rank], 1, 0.5, 0.2][:data_rank]
    matrix, rows, columns = weighted_problem(seed, *size[:2], spectrum)
    roots = np.sqrt(np.outer(rows, columns), dtype=np.float64)
    left, values, right = np.linalg.svd(roots * matrix)
    optimum = left[:, :rank] * values[:rank] @ right[:rank] / roots
    model = jax.device_get(fit_one(KEY, matrix, rows, columns, rank=rank, sweeps=20, ridge=0.0))
    least = pytest.approx(np.sum(values[rank:] ** 2), rel=1e-4, abs=1e-8)
    assert objective(model, matrix, 0) == least
    np.testing.assert_allclose(model.left @ model.right.T, optimum, atol=1e-3)
    overlaps = np.asarray(basis_of(model)).T @ np.linalg.svd(optimum)[0][:, :rank]
    np.testing.assert_allclose(abs(overlaps), np.diag(np.arange(rank) < data_rank), atol=1e-2)


def test_no_start_loses_a_direction():
    def misfit(seed):
        matrix, rows, columns = weighted_problem(seed, spectrum=(9, 7, 5))
        model = fit_one(KEY, matrix, rows, columns, rank=3, sweeps=3, ridge=0.0)
        return objective(model, matrix, 0)

    assert max(map(misfit, range(600))) < 1e-8


def test_a_half_step_solves_each_rows_ridge_problem():
    matrix, rows, columns = weighted_problem(0)
    model = jax.device_get(fit_one(KEY, matrix, rows, columns, rank=RANK, sweeps=1, ridge=0.3))
    left = np.float64(model.left)
    for j, weight in enumerate(columns):
        system = weight * left.T * rows @ left + 0.3 * np.eye(RANK)
        expected = np.linalg.solve(system, weight * left.T * rows @ matrix[:, j])
        np.testing.assert_allclose(model.right[j], expected, atol=1e-4)


class VmapTest(VariantsTest):
    @both_variants
    def test_vmap_equals_a_loop_over_anchors(self):
        matrix = weighted_problem(0)[0]
        rows, columns = map(
            np.stack, zip(*(weighted_problem(s)[1:] for s in range(4)), strict=True)
        )

        def fit(rows, columns):
            model = fit_one(KEY, matrix, rows, columns, rank=RANK, sweeps=4, ridge=0.01)
            return model, basis_of(model)

        models, bases = jax.device_get(self.call(jax.vmap(fit), rows, columns))
        for q in range(4):
            model, basis = fit(rows[q], columns[q])
            chex.assert_trees_all_close(jax.tree.map(lambda x, q=q: x[q], models), model, atol=1e-3)
            np.testing.assert_allclose(projector(bases[q]), projector(basis), atol=1e-4)


def test_an_anchor_with_too_few_neighbours_gets_a_smaller_space():
    matrix, rows, columns = weighted_problem(0)
    for neighbours in range(RANK):
        few = columns * (np.arange(COLUMNS) < neighbours)
        basis = basis_of(fit_one(KEY, matrix, rows, few, rank=RANK, sweeps=8, ridge=0.0))
        assert_orthonormal(subspaces.Subspace(basis, neighbours))
        np.testing.assert_allclose(
            projector(basis) @ matrix[:, :neighbours], matrix[:, :neighbours], atol=1e-3
        )


@pytest.mark.parametrize(
    "fit",
    [
        FIT,
        LocalFit(anchors=4, rank=RANK, kernel="silverman", bandwidth=0.2, anchor_rule="kmeans"),
        LocalFit(anchors=4, rank=RANK, kernel="cosine", distance="euclidean", ridge=0.1),
        LocalFit(anchors=30, rank=25, bandwidth=0.02),
    ],
    ids=["default", "silverman", "compact", "more anchors and rank than rows"],
)
def test_awkward_matrices_give_valid_bases(fit):
    matrix = weighted_problem(0)[0]
    holes = matrix * (np.arange(ROWS) % 2)[:, None] * (np.arange(COLUMNS) % 3 > 0)
    duplicated = np.tile(matrix[:, :2], 10)
    for case in (0 * matrix, 0 * matrix + 1, holes, duplicated, 1e-15 * matrix, 1e15 * matrix):
        case = case.astype(np.float32)
        models = subspaces.fit_local_models(KEY, case, fit=fit)
        found = []
        for basis in np.asarray(subspaces.local_bases(models)):
            found.append(np.any(basis, axis=0).sum())
            assert_orthonormal(subspaces.Subspace(basis, found[-1]))
        assert (max(found) > 0) == bool(case.any())
        assert np.isfinite(subspaces.reconstruction_error(models, case))


def test_reconstruction_is_the_kernel_weighted_mean_of_the_models():
    rng = np.random.default_rng(0)
    rows, columns = abs(normal(rng, 2, ROWS)), abs(normal(rng, 2, COLUMNS))
    rows[:, 0] = 0
    models = LocalModel(normal(rng, 2, ROWS, RANK), normal(rng, 2, COLUMNS, RANK), rows, columns)
    kernels = rows[:, 1:, None] * columns[:, None]
    estimates = (models.left @ models.right.swapaxes(1, 2))[:, 1:]
    expected = np.vstack([np.zeros(COLUMNS), (kernels * estimates).sum(0) / kernels.sum(0)])
    np.testing.assert_allclose(subspaces.reconstruct(models), expected, atol=1e-5)
    assert subspaces.reconstruction_error(models, 2 * expected) == pytest.approx(0.5, abs=1e-5)


def test_local_models_beat_one_global_model_on_clustered_data():
    rng = np.random.default_rng(0)
    matrix = np.zeros((ROWS, COLUMNS), np.float32)
    for block in (np.s_[:6, :10], np.s_[6:, 10:]):
        matrix[block] = 3 + normal(rng, 6, 2) @ normal(rng, 2, 10) / 2
    values = np.linalg.svd(matrix, compute_uv=False)
    models = subspaces.fit_local_models(KEY, matrix, fit=LocalFit(anchors=30, rank=RANK))
    global_error = np.linalg.norm(values[RANK:]) / np.linalg.norm(values)
    assert subspaces.reconstruction_error(models, matrix) < global_error / 2


def fit_bases(matrix):
    return subspaces.local_bases(subspaces.fit_local_models(KEY, matrix, fit=FIT))


def test_products_are_pinned_and_no_kernel_matrix_is_built():
    matrix = weighted_problem(0)[0]
    assert_full_precision(fit_bases, matrix)
    results = [v for e in equations(jax.make_jaxpr(fit_bases)(matrix)) for v in e.outvars]
    assert max(math.prod(v.aval.shape) for v in results) < FIT.anchors * matrix.size


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only the CPU's thread pool can hang.")
def test_no_decomposition_is_batched_on_a_cpu():
    traced = jax.jit(fit_bases).trace(weighted_problem(0)[0])
    program = traced.lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r'@lapack_s(\w+)_ffi.*num_batch_dims = "(\d+)"', program)
    assert {name for name, _ in calls} >= {"syevd", "geqrf", "gesdd"}  # eigh, QR and the SVD.
    assert {batch_dimensions for _, batch_dimensions in calls} == {"0"}


@pytest.mark.parametrize(
    "option",
    [{"anchors": 0}, {"rank": 2.5}, {"kernel": "box"}, {"bandwidth": 0}, {"ridge": math.nan}],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LocalFit(**option)
