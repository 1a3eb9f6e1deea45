"""Layers and a loss that match PyTorch's, which the published results were obtained with."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl._networks.convolution import convolve
from jaxcl._utils.pytrees import PyTree, leaves_by_path

# PyTorch's default initialiser is uniform in ±1/√fan_in.
TORCH_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
Dense = functools.partial(nn.Dense, use_bias=False, kernel_init=TORCH_INIT)
mean_pool = functools.partial(nn.avg_pool, window_shape=(2, 2), strides=(2, 2))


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
    """Batch normalisation with PyTorch's defaults: a momentum of 0.1 and an epsilon of 1e-5.

    Attributes:
        running: Whether to keep running statistics, which are used unless "batch_stats" is mutable.
            Without them, the layer uses the statistics of the current batch, even in evaluation.
    """

    running: bool = False

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Normalises each channel of inputs (..., channels) over all the other axes."""
        shape, rows = inputs.shape[-1:], inputs.reshape(-1, inputs.shape[-1])
        mean = rows.mean(axis=0)
        # The variance's derivative with respect to the mean is zero, so stopping it saves a pass.
        variance = jnp.square(rows - jax.lax.stop_gradient(mean)).mean(axis=0)
        if self.running:
            running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
            running_var = self.variable("batch_stats", "variance", jnp.ones, shape)
            if not self.is_mutable_collection("batch_stats"):
                mean, variance = running_mean.value, running_var.value
            elif not self.is_initializing():
                unbiased = variance * len(rows) / max(len(rows) - 1, 1)
                running_mean.value = 0.9 * running_mean.value + 0.1 * mean
                running_var.value = 0.9 * running_var.value + 0.1 * unbiased
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        gain = scale * jax.lax.rsqrt(variance + 1e-5)
        return inputs * gain + (bias - mean * gain)


class Heads(nn.Module):
    """One linear output layer per task, stacked so that one compiled step serves all tasks."""

    tasks: int
    classes: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, features: Array, task: Array) -> Array:
        """Maps features (batch, width) to logits (batch, classes). `task` is () or (batch,)."""

        def uniform(key: Array, shape: tuple[int, ...]) -> Array:
            return jax.random.uniform(key, shape, minval=-1) / features.shape[-1] ** 0.5

        kernel = self.param("kernel", uniform, (self.tasks, features.shape[-1], self.classes))
        logits = jnp.einsum("...f,...fc->...c", features, kernel[task])
        if self.use_bias:
            logits += self.param("bias", uniform, (self.tasks, self.classes))[task]
        return logits


def apply_head(
    features: Array, task: Array | None, tasks: int, classes: int, *, use_bias: bool = False
) -> Array:
    """Within a module, applies the task's head, or one that all tasks share if `task` is None."""
    if task is None:
        return Dense(classes, use_bias=use_bias, name="head")(features)
    return Heads(tasks, classes, use_bias, name="head")(features, task)


def dropout(key: Array, inputs: Array, *, one_in: int) -> Array:
    """Applies dropout at the rate 1 / `one_in`, where `one_in` is an integer from 2 to 5.

    Drawing a random number per element would take a fifth of AlexNet's step on a CPU. So each
    32-bit word gives eight digits in base `one_in`, one per example, and a 0 drops the element.
    """
    words = jax.random.bits(key, (-(-len(inputs) // 8), *inputs.shape[1:]), jnp.uint32)
    shifts = one_in ** np.arange(8, dtype=np.uint32).reshape(8, *[1] * inputs.ndim)
    kept = (words * shifts >= np.uint32(2**32 // one_in)).reshape(-1, *inputs.shape[1:])
    return jnp.where(kept[: len(inputs)], inputs * (one_in / (one_in - 1)), 0)


def _corners(images: Array) -> list[Array]:
    """Returns one array for each corner of the 2 × 2 windows, without an odd last row or column."""
    height, width = images.shape[1] // 2 * 2, images.shape[2] // 2 * 2
    return [images[:, row:height:2, column:width:2] for row in (0, 1) for column in (0, 1)]


@jax.custom_vjp
def max_pool(images: Array) -> Array:
    """Returns the maximum of each 2 × 2 window. In a tie, the first element gets the gradient."""
    return functools.reduce(jnp.maximum, _corners(images))


def _max_pool_forward(images: Array) -> tuple[Array, tuple[Array, Array]]:
    corners, largest = _corners(images), max_pool(images)
    winners = jnp.select([corner == largest for corner in corners], [*np.arange(4, dtype=np.int8)])
    return largest, (winners, jnp.zeros((0, *images.shape[1:3])))


def _max_pool_backward(saved: tuple[Array, Array], deltas: Array) -> tuple[Array]:
    """Routes the gradient to each maximum in one pass, where autodiff makes one for each corner."""
    (winners, sides), (count, height, width, channels) = saved, deltas.shape
    corners = np.arange(4, dtype=np.int8).reshape(2, 1, 2, 1)
    spread = jnp.where(winners[:, :, None, :, None] == corners, deltas[:, :, None, :, None], 0)
    margins = [(0, 0), *((0, side % 2) for side in sides.shape[1:]), (0, 0)]
    return (jnp.pad(spread.reshape(count, 2 * height, 2 * width, channels), margins),)


max_pool.defvjp(_max_pool_forward, _max_pool_backward)


def cross_entropy(logits: Array, labels: Array) -> Array:
    """Returns the mean softmax cross-entropy of logits (batch, classes) and labels (batch,)."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def apply_in_training(
    network: nn.Module, variables: PyTree, *arguments: Any, key: Array, frozen: bool
) -> tuple[Array, Mapping[str, Array]]:
    """Applies a network in training mode, which its layers recognise by the "dropout" key.

    Returns the logits, and {path: new value} for the running statistics unless `frozen`.
    """
    # Flax draws from "params" for any stream that it is not given, whatever its name.
    rngs = {"dropout": key, "params": jax.random.fold_in(key, 0)}
    mutable = [] if frozen else ["batch_stats"]
    logits, statistics = network.apply(variables, *arguments, rngs=rngs, mutable=mutable)
    return logits, leaves_by_path(statistics)
