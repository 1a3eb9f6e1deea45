"""Layers and a loss that behave as PyTorch's do, with which the published results were obtained."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl._networks.convolution import convolve

# Uniform in ±1/√fan_in.
TORCH_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
Dense = functools.partial(nn.Dense, use_bias=False, kernel_init=TORCH_INIT)


class Conv(nn.Module):
    """A square convolution with no bias, and the same zero padding on every side."""

    features: int
    size: int
    stride: int = 1
    padding: int = 0
    kernel_init: nn.initializers.Initializer = TORCH_INIT

    @nn.compact
    def __call__(self, images: Array) -> Array:
        """Maps images (n, height, width, channels) to `features` channels."""
        shape = (self.size, self.size, images.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        training = self.has_rng("dropout")
        return convolve(images, kernel, stride=self.stride, padding=self.padding, training=training)


class Norm(nn.Module):
    """Batch norm.

    Attributes:
        running: Whether it keeps running statistics, and uses them unless "batch_stats" is mutable.
            Without them it always normalises by its batch.
    """

    running: bool = False

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Normalises each channel, the last axis."""
        shape, rows = inputs.shape[-1:], inputs.reshape(-1, inputs.shape[-1])
        mean = rows.mean(axis=0)
        # The variance is stationary in the mean, so this spares a pass and keeps the gradient.
        variance = jnp.square(rows - jax.lax.stop_gradient(mean)).mean(axis=0)
        if self.running:
            kept_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
            kept_variance = self.variable("batch_stats", "variance", jnp.ones, shape)
            if not self.is_mutable_collection("batch_stats"):
                mean, variance = kept_mean.value, kept_variance.value
            elif not self.is_initializing():
                unbiased = variance * len(rows) / max(len(rows) - 1, 1)
                kept_mean.value = 0.9 * kept_mean.value + 0.1 * mean
                kept_variance.value = 0.9 * kept_variance.value + 0.1 * unbiased
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        gain = scale * jax.lax.rsqrt(variance + 1e-5)
        return inputs * gain + (bias - mean * gain)


class Heads(nn.Module):
    """One head for each task, stacked so that one compiled step serves all tasks."""

    tasks: int
    classes: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, features: Array, task: Array) -> Array:
        """The logits (batch, classes) of the head `task`, or of each example's own."""

        def uniform(key: Array, shape: tuple[int, ...]) -> Array:
            return jax.random.uniform(key, shape, minval=-1) / features.shape[-1] ** 0.5

        kernel = self.param("kernel", uniform, (self.tasks, features.shape[-1], self.classes))
        logits = jnp.einsum("...f,...fc->...c", features, kernel[task])
        if self.use_bias:
            logits += self.param("bias", uniform, (self.tasks, self.classes))[task]
        return logits


def dropout(key: Array, inputs: Array, *, one_in: int) -> Array:
    """Drops each number with probability 1 / `one_in`, which is at most 5, and scales the rest.

    Random bits would take a fifth of AlexNet's step on a CPU, so each word decides for eight
    examples: read as a fraction in base `one_in`, it drops where a digit is 0.
    """
    words = jax.random.bits(key, (-(-len(inputs) // 8), *inputs.shape[1:]), jnp.uint32)
    shifts = one_in ** np.arange(8, dtype=np.uint32).reshape(8, *[1] * inputs.ndim)
    kept = (words * shifts >= np.uint32(2**32 // one_in)).reshape(-1, *inputs.shape[1:])
    return jnp.where(kept[: len(inputs)], inputs * (one_in / (one_in - 1)), 0)


def _corners(images: Array) -> list[Array]:
    """The four corners of the 2 × 2 windows, which leave out an odd last row or column."""
    height, width = images.shape[1] // 2 * 2, images.shape[2] // 2 * 2
    return [images[:, row:height:2, column:width:2] for row in (0, 1) for column in (0, 1)]


@jax.custom_vjp
def max_pool(images: Array) -> Array:
    """The largest of each 2 × 2 window. The first of equals takes the gradient."""
    return functools.reduce(jnp.maximum, _corners(images))


def _pool_and_choose(images: Array) -> tuple[Array, tuple[Array, Array]]:
    corners, largest = _corners(images), max_pool(images)
    winners = jnp.select([corner == largest for corner in corners], [*np.arange(4, dtype=np.int8)])
    return largest, (winners, jnp.zeros((0, *images.shape[1:3])))


def _unpool(saved: tuple[Array, Array], deltas: Array) -> tuple[Array]:
    """One pass over the images, where autodiff makes one for each corner."""
    (winners, sides), (count, height, width, channels) = saved, deltas.shape
    corners = np.arange(4, dtype=np.int8).reshape(2, 1, 2, 1)
    spread = jnp.where(winners[:, :, None, :, None] == corners, deltas[:, :, None, :, None], 0)
    margins = [(0, 0), *((0, side % 2) for side in sides.shape[1:]), (0, 0)]
    return (jnp.pad(spread.reshape(count, 2 * height, 2 * width, channels), margins),)


max_pool.defvjp(_pool_and_choose, _unpool)


def mean_pool(images: Array) -> Array:
    """The mean of each 2 × 2 window."""
    return functools.reduce(jnp.add, _corners(images)) / 4


def cross_entropy(logits: Array, labels: Array) -> Array:
    """The mean softmax cross-entropy of logits (batch, classes) and integer labels (batch,)."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
