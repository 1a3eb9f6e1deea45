"""Methods on models with several outputs, and on samples too large for one batch."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcl import methods
from jaxcl.methods import task_statistics
from tests.common import KEY, equations, normal

RNG = np.random.default_rng(0)


def language_model(params, tokens):
    hidden = jnp.tanh(params["table"][tokens] @ params["w"])
    halves = jnp.einsum("btei,eio->bteo", hidden.reshape(*tokens.shape, 2, 4), params["experts"])
    return halves.reshape(hidden.shape) @ params["table"].T


def loss_fn(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


SHAPES = {"table": (100, 8), "w": (8, 8), "experts": (2, 4, 4)}
PARAMS = {name: normal(RNG, *shape) for name, shape in SHAPES.items()}
TOKENS = RNG.integers(100, size=(12, 5))


def measure(apply_fn):
    # A new function, so that no trace with another part size is reused.
    task = methods.Task(lambda p, x: apply_fn(p, x), loss_fn, TOKENS, TOKENS)
    probe = task_statistics.Probe.draw(KEY, task, 12)
    return lambda p: (probe.moments(p), probe.samples(p), probe.gradients(p))


def most_examples_with_logits(function):
    results = (v.aval for e in equations(jax.make_jaxpr(function)(PARAMS)) for v in e.outvars)
    return max(result.shape[0] for result in results if result.shape[1:] == (5, 100))


def test_a_sample_in_parts_gives_what_it_gives_whole(monkeypatch):
    whole = measure(language_model)(PARAMS)
    monkeypatch.setattr(task_statistics, "_PART_BYTES", 10_000)
    in_parts = measure(language_model)
    chex.assert_trees_all_close(in_parts(PARAMS), whole, atol=1e-4, rtol=1e-5)
    assert most_examples_with_logits(in_parts) <= 3


def test_a_model_with_batch_statistics_sees_its_sample_whole(monkeypatch):
    def normalized(params, tokens):
        return jax.nn.standardize(language_model(params, tokens), axis=0)

    monkeypatch.setattr(task_statistics, "_PART_BYTES", 10_000)
    assert most_examples_with_logits(measure(normalized)) == 12


def test_lrfr_prunes_no_layer_that_gives_an_output():
    shapes = {"body": (4, 8), "policy": (8, 4), "hidden": (8, 6), "value": (6, 2), "shown": (8, 4)}
    params = {name: {"kernel": normal(RNG, *shape)} for name, shape in shapes.items()}

    def apply_fn(params, x):
        w = {name: layer["kernel"] for name, layer in params.items()}
        body = jnp.tanh(x @ w["body"])
        policy = jax.nn.softmax(body @ w["policy"])
        return body @ w["shown"], policy, jnp.tanh(body @ w["hidden"]) @ w["value"]

    task = methods.Task(apply_fn, lambda out, _: out[1].mean(), normal(RNG, 8, 4), np.zeros(8))
    lrfr = methods.lrfr()
    state = lrfr.before_task(KEY, lrfr.init(params, task), params, task)
    assert set(state.plan.masks) == {"body/kernel", "hidden/kernel"}
    with pytest.warns(UserWarning, match=r"\['policy/kernel'\], whose results are outputs"):
        methods.lrfr(units=[["policy/kernel"]]).init(params, task)
