import chex
import jax
import numpy as np
import pytest

from jaxcl import head as heads
from jaxcl.errors import InputError
from tests.common import assert_full_precision

WIDTHS = pytest.mark.parametrize("width", [6, 128], ids=["table", "embedding"])


def blobs(width, counts, *, seed=0, noise=1.0):
    """Classes that differ a little, under noise that is mostly in two directions."""
    fixed, rng = np.random.default_rng(width), np.random.default_rng(seed)
    means, nuisance = fixed.normal(size=(len(counts), width)), fixed.normal(size=(2, width))
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    spread = rng.normal(size=(len(labels), width)) * width**0.5 / 10
    spread += 2 * rng.normal(size=(len(labels), 2)) @ nuisance
    return (means[labels] + noise * spread).astype(np.float32), labels


def fitted(x, y):
    return heads.add(heads.empty(x.shape[1]), x, y)


def accuracy(head, x, y):
    return np.mean(np.argmax(heads.score(head, x), axis=1) == y)


def test_the_sums_are_the_counts_the_means_and_the_scatter():
    x, y = blobs(6, [5, 1, 9])
    head = heads.add(fitted(x[:4], y[:4]), x[4:], y[4:])
    means = np.stack([x[y == c].mean(axis=0) for c in range(3)])
    assert (head.counts.tolist(), head.degrees) == ([5, 1, 9], 12)
    np.testing.assert_allclose(head.sums[0].means, means, atol=1e-5)
    np.testing.assert_allclose(head.sums[0].scatter, (x - means[y]).T @ (x - means[y]), atol=1e-3)


@WIDTHS
def test_neither_order_nor_split_nor_merging_changes_the_scores(width):
    x, y = blobs(width, [20] * 4)
    tested, _ = blobs(width, [10] * 4, seed=1)
    by_class = heads.empty(width)
    for label in (2, 0, 3, 1):
        by_class = heads.add(by_class, x[y == label], y[y == label], classes=4)
    merged = heads.merge(fitted(x[y < 2], y[y < 2]), fitted(x[y > 1], y[y > 1]))
    halves = heads.merge(fitted(x[40:], y[40:]), fitted(x[:40], y[:40]))
    expected = heads.score(fitted(x, y), tested)
    for head in (by_class, merged, halves):
        np.testing.assert_allclose(heads.score(head, tested), expected, atol=1e-3)


@WIDTHS
def test_it_beats_class_means_where_noise_has_a_direction(width):
    (x, y), (tested, truth) = blobs(width, [60] * 4), blobs(width, [100] * 4, seed=1)
    means = np.stack([x[y == c].mean(axis=0) for c in range(4)])
    nearest = np.linalg.norm(tested[:, None] - means, axis=2).argmin(axis=1)
    assert accuracy(fitted(x, y), tested, truth) > max(0.9, np.mean(nearest == truth))


def test_classes_with_few_examples_are_not_swamped():
    head = fitted(*blobs(128, [200, 3, 200, 3]))
    assert accuracy(head, *blobs(128, [0, 100, 0, 100], seed=1)) > 0.9


@WIDTHS
def test_one_example_of_a_class_and_one_class_are_enough(width):
    x, y = blobs(width, [1, 1, 1], noise=0.02)
    assert accuracy(fitted(x, y), *blobs(width, [9, 9, 9], seed=1, noise=0.02)) == 1
    alone = heads.score(fitted(x[:1], [1]), x)
    np.testing.assert_array_equal(jax.nn.softmax(alone), [[0, 1]] * 3)


def test_the_units_of_a_tables_columns_do_not_matter():
    x, y = blobs(6, [20] * 4)
    changed = np.c_[x * [1e-4, 1, 1e4, 1, 1, 1] + [0, 2000, 0, 0, 0, 0]]
    scores = heads.score(fitted(changed, y), changed)
    np.testing.assert_allclose(scores, heads.score(fitted(x, y), x), atol=0.02)


@pytest.mark.parametrize("difference", ["magnitude", "line"])
def test_a_wide_table_whose_classes_differ_in_degree_is_not_scored_by_angle(difference):
    rng, y = np.random.default_rng(0), np.arange(600) % (2 if difference == "magnitude" else 3)
    base = rng.uniform(1, 2, 128)
    step = base if difference == "magnitude" else rng.choice([-1.5, 1.5], 128)
    x = base + 0.1 * y[:, None] * step + 0.1 * rng.normal(size=(600, 128))
    assert accuracy(fitted(x[:300], y[:300]), x[300:], y[300:]) > 0.98
    assert heads.solve(fitted(*blobs(128, [20] * 3))).is_embedding


def test_constant_and_repeated_columns_do_no_harm():
    x, y = blobs(6, [60] * 4)
    x = np.c_[x, x[:, :2], np.full(len(x), 0.1)]
    assert accuracy(fitted(x, y), x, y) > 0.9


def test_relabelling_joins_and_removes_classes():
    x, y = blobs(6, [20] * 4)
    joined = heads.relabel(fitted(x, y), [1, 0, 1, 0])
    chex.assert_trees_all_close(joined, fitted(x, 1 - y % 2), rtol=1e-4, atol=1e-4)
    removed = heads.relabel(fitted(x, y), [0, -1, 2, 3])
    assert removed.counts.tolist() == [20, 0, 20, 20]
    assert not removed.sums[0].means[1].any()
    assert 1 not in heads.score(removed, x).argmax(axis=1)


def test_everything_runs_under_jit_and_padding_is_left_out():
    x, y = blobs(128, [20] * 4)

    def run(x, y):
        head = heads.add(heads.empty(128), x, y, classes=4)
        return heads.score(heads.merge(head, heads.empty(128)), x[:5])

    padded = np.r_[x, np.full((3, 128), np.nan, np.float32)], np.r_[y, [-1] * 3]
    np.testing.assert_allclose(jax.jit(run)(*padded), heads.score(fitted(x, y), x[:5]), atol=1e-3)
    assert np.isnan(jax.jit(run)(x, y + 1)[:, 1:]).all()
    assert_full_precision(run, x, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: heads.empty(5000), "width"),
        (lambda x: heads.add(heads.empty(5), x, [0, 1]), r"shape \(n, 5\)"),
        (lambda x: fitted(x, [0.0, 1.5]), "whole numbers"),
        (lambda x: fitted(x, [0]), "2 whole numbers"),
        (lambda x: heads.add(heads.empty(3), x, [0, 4], classes=2), "classes"),
        (lambda x: jax.jit(fitted)(x, np.arange(2)), "Give classes="),
        (lambda x: heads.score(heads.empty(3), x), "no class"),
        (lambda x: heads.merge(heads.empty(3), heads.empty(4)), "different widths"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(np.ones((2, 3)))
