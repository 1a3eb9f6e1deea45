"""Tasks that seek out where the estimate could be too low. It must hold within a factor of 3."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl._networks.layers import cross_entropy
from jaxcl.testing import measure_kl
from tests.common import WIDTH, mlp, normal
from tests.limit.common import OLD, PARAMS, curvature_of, trained

RNG = np.random.default_rng(0)
SHIFTED = normal(RNG, 256, WIDTH) + 1


def share_used(apply_fn, params, old, *, target, max_kl=0.01, new=None, **options):
    """Trains old inputs to predict `target`, and returns the real divergence over the limit."""
    curvature = curvature_of(apply_fn, params, np.split(old, 2), **options)
    inputs = old if new is None else new

    def loss(params):
        logits = apply_fn(params, inputs)
        return cross_entropy(logits, jnp.full(logits.shape[:-1], target))

    limit = jaxcl.limit_forgetting(curvature, max_estimated_kl=max_kl)
    tuned, _ = trained(optax.chain(optax.sgd(0.02), limit), params, loss)
    assert loss(tuned) < loss(params)
    return measure_kl(apply_fn, params, tuned, [old]) / max_kl


@pytest.mark.parametrize(("rank", "max_kl"), [(None, 0.01), (None, 0.1), (2, 0.01)])
def test_a_task_with_the_same_inputs_and_other_labels(rank, max_kl):
    assert 0.1 < share_used(mlp, PARAMS, SHIFTED, target=0, max_kl=max_kl, rank=rank) < 3


def test_tokens_that_are_pooled():
    def pooled(params, x):
        return jax.nn.relu(x @ params["hidden"]).mean(1) @ jnp.asarray(PARAMS["head"])

    sequences = SHIFTED[:, None] + 0.3 * normal(RNG, 256, 32, WIDTH)
    assert 0.1 < share_used(pooled, {"hidden": PARAMS["hidden"]}, sequences, target=0) < 3


@pytest.mark.parametrize("classes", [4, 3000])
def test_a_class_that_was_improbable(classes):
    def model(params, x):
        return x @ params["head"] - 8 * (np.arange(classes) == 0)

    params = {"head": normal(np.random.default_rng(1), WIDTH, classes) / 2}
    assert share_used(model, params, SHIFTED, target=0, max_kl=0.1) < 3


def test_units_that_were_dead():
    def model(params, x):
        return jax.nn.relu(x @ params["hidden"] - 6.0 * (np.arange(WIDTH) % 2)) @ params["head"]

    options = {"target": 0, "new": 3 * SHIFTED}
    assert share_used(model, PARAMS, SHIFTED, **options) < 3
    assert share_used(model, PARAMS, SHIFTED, damping=(0, 0), **options) > 3


def test_a_path_whose_gradient_is_stopped():
    def model(params, x):
        logits = mlp(params, x)
        return 0.1 * logits + jax.lax.stop_gradient(0.9 * logits)

    assert 0.1 < share_used(model, PARAMS, SHIFTED, target=0) < 3


def test_a_straight_through_estimator_keeps_its_gradient():
    def rounded(params, x):
        hidden = 20 * x @ params["hidden"]
        return (hidden + jax.lax.stop_gradient(jnp.round(hidden) - hidden)) / 20 @ params["head"]

    assert not curvature_of(rounded, PARAMS, [OLD]).blind["hidden"]


def test_one_feature_that_hides_the_others():
    scales = np.where(np.arange(WIDTH) == 0, 3000, 1).astype(np.float32)
    params = {"w": PARAMS["head"] / scales[:, None]}
    curvature = curvature_of(lambda p, x: x @ p["w"], params, [OLD * scales])
    far = {"w": params["w"] + (scales == 1)[:, None] * PARAMS["hidden"][:, :4]}
    kept = jaxcl.project_params(curvature, far, max_estimated_kl=0.01)
    assert measure_kl(lambda p, x: x @ p["w"], params, kept, [OLD * scales]) < 0.03


def test_rows_that_a_sample_of_a_large_vocabulary_has_missed():
    def model(params, tokens):
        return params["table"][tokens] @ params["head"]

    params = {"table": normal(np.random.default_rng(1), 500, WIDTH), "head": PARAMS["head"]}
    assert curvature_of(model, params, [np.arange(100)]).lookups["table"].all()
    assert curvature_of(model, params, [np.arange(400) % 100]).lookups["table"].sum() == 100
