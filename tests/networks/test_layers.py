"""The benchmarks' layers against the plain definitions that they are faster than."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from jaxcl._networks.convolution import convolve
from jaxcl._networks.layers import Conv, Norm, dropout, max_pool, mean_pool
from tests.common import KEY, normal


def assert_same_values_and_gradients(ours, plain, *args, atol=1e-5):
    def both(function):
        return jax.jit(jax.value_and_grad(lambda args: jnp.sin(function(*args)).sum()))(args)

    chex.assert_trees_all_close(both(ours), both(plain), atol=atol, rtol=1e-4)


def test_padding_is_symmetric_and_initialisation_is_pytorchs():
    layer, image = Conv(64, 3, 2, 1), jnp.ones((1, 4, 4, 1))
    assert abs(layer.init(KEY, image)["params"]["kernel"]).max() == pytest.approx(1 / 3, rel=0.02)
    outputs = layer.apply({"params": {"kernel": jnp.ones((3, 3, 1, 64))}}, image)
    np.testing.assert_array_equal(outputs[0, :, :, 0], [[4, 6], [6, 9]])


@pytest.mark.parametrize(
    ("size", "stride", "padding", "width", "channels", "features"),
    [
        (4, 1, 0, 19, 2, 64),
        (2, 1, 0, 19, 32, 64),
        (3, 1, 1, 20, 3, 16),
        (3, 1, 1, 18, 16, 16),
        (3, 1, 1, 19, 16, 16),
        (3, 1, 0, 14, 32, 8),
        (3, 2, 1, 19, 2, 5),
        (1, 2, 0, 19, 2, 5),
        (7, 3, 3, 20, 2, 5),
        (2, 3, 0, 19, 2, 5),
    ],
)
def test_a_convolution_has_the_gradients_of_laxs(size, stride, padding, width, channels, features):
    rng = np.random.default_rng(0)
    plain = nn.Conv(features, (size, size), stride, padding, use_bias=False)
    assert_same_values_and_gradients(
        lambda images, kernel: convolve(
            images, kernel, stride=stride, padding=padding, training=True
        ),
        lambda images, kernel: plain.apply({"params": {"kernel": kernel}}, images),
        normal(rng, 6, 22, width, channels),
        normal(rng, size, size, channels, features) / 10,
        atol=1e-3,
    )


def test_a_large_convolution_is_collected_like_any_other():
    images, layer = normal(np.random.default_rng(0), 2, 12, 12, 2), Conv(64, 3)
    params = layer.init(KEY, images)
    ours, plain = (
        jaxcl.collect_moments(
            functools.partial(model.apply, rngs={"dropout": KEY}), params, [images]
        )
        for model in (layer, nn.Conv(64, (3, 3), padding=0, use_bias=False))
    )
    assert jax.tree.leaves(ours)
    chex.assert_trees_all_close(ours, plain, atol=1e-5)


def test_running_statistics_are_unbiased_and_used_only_in_evaluation():
    norm, inputs = Norm(running=True), normal(np.random.default_rng(0), 5, 3) + 2
    variables = norm.init(KEY, inputs)
    np.testing.assert_allclose(norm.apply(variables, inputs), inputs, rtol=1e-4)
    outputs, kept = norm.apply(variables, inputs, mutable="batch_stats")
    np.testing.assert_allclose(outputs, (inputs - inputs.mean(0)) / inputs.std(0), atol=1e-3)
    expected = {"mean": 0.1 * inputs.mean(0), "variance": 0.9 + 0.1 * inputs.var(0, ddof=1)}
    chex.assert_trees_all_close(kept["batch_stats"], expected, rtol=1e-5)


def test_batch_norm_has_the_gradients_of_its_definition():
    rng = np.random.default_rng(0)
    assert_same_values_and_gradients(
        lambda x, scale, bias: Norm().apply({"params": {"scale": scale, "bias": bias}}, x),
        lambda x, scale, bias: (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5) * scale + bias,
        normal(rng, 7, 3) + 2,
        normal(rng, 3),
        normal(rng, 3),
    )


@pytest.mark.parametrize(("pool", "reduce"), [(max_pool, jnp.max), (mean_pool, jnp.mean)])
def test_pooling_drops_an_odd_last_row_as_pytorchs_does(pool, reduce):
    images = normal(np.random.default_rng(0), 2, 5, 6, 3)
    assert_same_values_and_gradients(
        pool, lambda x: reduce(x[:, :4].reshape(2, 2, 2, 3, 2, 3), axis=(2, 4)), images
    )


@pytest.mark.parametrize("one_in", [2, 5])
def test_dropout_keeps_the_mean_and_treats_examples_independently(one_in):
    outputs = np.asarray(dropout(KEY, jnp.ones((11, 100_000)), one_in=one_in))
    np.testing.assert_allclose((outputs == 0).mean(axis=1), 1 / one_in, atol=0.01)
    np.testing.assert_allclose(outputs.mean(axis=1), 1, atol=0.02)
    np.testing.assert_allclose(np.corrcoef(outputs), np.eye(11), atol=0.02)
