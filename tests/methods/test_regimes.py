import chex
import jax
import numpy as np
import pytest

from jaxcl import Layout, Subspaces
from jaxcl.methods.projection import lmsp, regimes
from jaxcl.methods.projection.records import (
    Candidates,
    Choice,
    Columns,
    LearntTask,
    Memory,
    Vectors,
)
from jaxcl.methods.projection.step import Constraint
from jaxcl.methods.projection.union_scaling import merge_scaled_spaces
from jaxcl.testing import assert_orthonormal
from tests.common import WIDTH, normal, orthonormal, padded_subspace, projector

EYE = np.eye(WIDTH, dtype=np.float32)
PROTECTED = padded_subspace(EYE[:, :8])
# Four spaces of two axes each. The new gradient has norms 0.1, 2, 3 and 1 in them.
INDICES = np.arange(8, dtype=np.int32).reshape(4, 2)
BASES = np.stack([EYE[:, pair] for pair in INDICES])
GRADIENT = np.zeros((WIDTH, 1), np.float32)
GRADIENT[[0, 2, 4, 6], 0] = [0.1, 2, 3, 1]
# The old gradients agree with it, but for the second space's.
OLD_GRADIENTS = np.array([[[sign], [0]] for sign in (1, -1, 1, 1)], np.float32)
KINDS = {"vectors": Vectors(BASES), "columns": Columns(INDICES)}


def options(**changes):
    defaults = {"top_k": 4, "projection_threshold": 0.2, "correlation_threshold": 0.1}
    return regimes.RegimeOptions(scaling_rate=1.0, **{**defaults, **changes})


def chosen(spaces=KINDS["vectors"], gradient=GRADIENT, old=OLD_GRADIENTS, **changes):
    candidates = [Candidates(spaces, old)]
    shares, cosines = regimes.compare(candidates, PROTECTED, gradient)
    return regimes.choose_regimes(candidates, PROTECTED, shares, cosines, options(**changes))


class DefinitionsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_sufficient_projection_and_positive_correlation(self):
        shares = np.array([0.1, 2, 3, 1]) / np.sqrt(14.01)
        np.testing.assert_allclose(
            self.variant(regimes.projection_shares)(BASES, GRADIENT), shares, rtol=1e-5
        )
        cosines = self.variant(regimes.correlations)(BASES, OLD_GRADIENTS, GRADIENT)
        np.testing.assert_allclose(cosines, shares * [1, -1, 1, 1], rtol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_relative_orthogonality_ignores_what_is_outside_the_task(self):
        ratio_fn = self.variant(regimes.relative_orthogonality)
        with jax.disable_jit(self.variant.type == chex.ChexVariantType.WITHOUT_JIT):
            ratios = ratio_fn(BASES[1:3], GRADIENT, cut=0.5)
        np.testing.assert_allclose(ratios, np.array([2, 3]) / np.sqrt(13), rtol=1e-5)


def test_each_local_gradient_weighs_its_own_samples():
    rng = np.random.default_rng(0)
    rows, deltas, weights = normal(rng, 9, WIDTH), normal(rng, 9, 3), abs(normal(rng, 2, 9))
    bases = np.stack([orthonormal(rng, WIDTH, 2) for _ in range(2)])
    summaries = lmsp.local_gradients(bases, rows, deltas, weights)
    for basis, sample_weights, summary in zip(bases, weights, summaries, strict=True):
        gradient = rows.T @ np.diag(sample_weights) @ deltas
        np.testing.assert_allclose(
            summary, basis.T @ gradient / np.linalg.norm(gradient), atol=1e-6
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [1, 2, 3, 3]),
        ({"top_k": 2}, [1, 2, 3, 1]),
        ({"top_k": 0}, [1, 1, 1, 1]),
        ({"projection_threshold": 0.6}, [1, 1, 3, 1]),
        ({"correlation_threshold": 0.5}, [1, 2, 3, 2]),
    ],
)
def test_each_regime_is_reached_and_only_2_and_3_are_scaled(kind, changes, expected):
    choice = chosen(KINDS[kind], **changes)
    np.testing.assert_array_equal(choice.regimes, expected)
    wanted = BASES[np.array(expected) > 1]
    if len(wanted):
        bases = choice.scaled.bases(PROTECTED)
        np.testing.assert_allclose(bases[: len(wanted)], wanted, atol=1e-6)
        np.testing.assert_array_equal(bases[len(wanted) :], 0)
    else:
        assert choice.scaled is None


def test_a_zero_gradient_selects_nothing():
    choice = chosen(gradient=0 * GRADIENT, projection_threshold=0.0, correlation_threshold=0.0)
    np.testing.assert_array_equal(choice.regimes, 1)


@pytest.mark.parametrize(("rank", "axes"), [(WIDTH, slice(2, 8)), (3, slice(5, 8))])
def test_a_merged_space_is_the_union_cut_to_the_strongest_inputs(rank, axes):
    rows = np.diag(np.arange(1, WIDTH + 1, dtype=np.float32))
    choice = merge_scaled_spaces(chosen(), PROTECTED, rows, rank, options(cut=0.5))
    (basis,) = choice.scaled.bases(PROTECTED)
    np.testing.assert_allclose(projector(basis), projector(EYE[:, axes]), atol=1e-5)


def test_the_diagnostic_is_that_of_the_best_space():
    # The best space is the first of the second task.
    tasks = [Candidates(Vectors(BASES[order])) for order in ([0, 0, 0, 0], [2, 0, 1, 3])]
    shares, _ = regimes.compare(tasks, PROTECTED, GRADIENT)
    assert lmsp.best_orthogonality(tasks, shares, GRADIENT, cut=0.5) == pytest.approx(
        3 / np.sqrt(14.01), rel=1e-5
    )


@pytest.mark.parametrize("kind", KINDS)
def test_regime_3_is_released_and_the_rest_stays_protected(kind):
    released = np.array([False, False, True, True])
    subspaces = Subspaces({"w": PROTECTED}, {}, Layout(()), 1)
    old_task = LearntTask({}, {}, {"w": Candidates(KINDS[kind])})
    memory = Memory(subspaces, (old_task,), {"w": Choice(1 + 2 * released, released)})
    plan = regimes.release_regime_3(Constraint(subspaces), memory, {"w": GRADIENT}, options())
    remaining, part = plan.protected.layers["w"], plan.released["w"]
    assert_orthonormal(remaining)
    np.testing.assert_allclose(projector(remaining.basis), projector(EYE[:, :4]), atol=1e-5)
    np.testing.assert_allclose(projector(part.directions.basis), projector(EYE[:, 4:8]), atol=1e-5)
    np.testing.assert_allclose(part.held, BASES[2:], atol=1e-6)


def test_a_scaled_basis_lies_wholly_inside_what_is_protected():
    leaky = (0.98 * BASES + np.sqrt(1 - 0.98**2) * EYE[:, 8:10]).astype(np.float32)
    choice = chosen(Vectors(leaky), old=None)
    np.testing.assert_array_equal(choice.regimes, [1, 2, 2, 2])
    np.testing.assert_allclose(choice.scaled.bases(PROTECTED)[:3], BASES[1:], atol=1e-5)
