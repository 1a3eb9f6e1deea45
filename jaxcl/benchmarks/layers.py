"""Layers that behave as PyTorch's do, with which the published results were obtained."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

# Uniform in ±1/√fan_in.
TORCH_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
Dense = functools.partial(nn.Dense, use_bias=False, kernel_init=TORCH_INIT)


def conv(features: int, size: int, stride: int = 1, padding: int = 0, *, name: str) -> nn.Conv:
    """A square convolution with no bias, and the same zero padding on every side."""
    return nn.Conv(
        features, (size, size), stride, padding, use_bias=False, kernel_init=TORCH_INIT, name=name
    )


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
        mean, variance = rows.mean(axis=0), rows.var(axis=0)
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
        return (inputs - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + bias


class Heads(nn.Module):
    """One head for each task, stacked so that one compiled step serves all tasks."""

    tasks: int
    classes: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, features: Array, task: Array) -> Array:
        """The logits (batch, classes) of the head `task`."""

        def uniform(key: Array, shape: tuple[int, ...]) -> Array:
            return jax.random.uniform(key, shape, minval=-1) / features.shape[-1] ** 0.5

        kernel = self.param("kernel", uniform, (self.tasks, features.shape[-1], self.classes))
        logits = features @ kernel[task]
        if self.use_bias:
            logits += self.param("bias", uniform, (self.tasks, self.classes))[task]
        return logits


def pool(inputs: Array, reduce: Callable[..., Array]) -> Array:
    """Reduces 2 × 2 windows, and drops an odd last row or column."""
    count, height, width, channels = inputs.shape
    windows = inputs[:, : height // 2 * 2, : width // 2 * 2]
    return reduce(windows.reshape(count, height // 2, 2, width // 2, 2, channels), axis=(2, 4))
