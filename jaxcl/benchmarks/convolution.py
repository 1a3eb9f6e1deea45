"""A convolution whose kernel's gradient is fast on a CPU."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# With fewer of either, one image makes too small a matrix product, and XLA's own gradient wins.
_MIN_POSITIONS, _MIN_FEATURES = 100, 64


def _convolve(images: Array, kernel: Array, stride: int, padding: int) -> Array:
    return jax.lax.conv_general_dilated(
        images,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def _backward(stride: int, padding: int, saved: Any, deltas: Array) -> tuple[Array, Array]:
    """Sums Δᵀ · patches over the images, so that the patches never leave the cache."""
    images, kernel = saved
    _, height, width, features = deltas.shape

    def add_image(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        image, delta = pair
        shifted = [
            image[row::stride, column::stride][:height, :width]
            for row, column in itertools.product(*map(range, kernel.shape[:2]))
        ]
        patches = jnp.concatenate(shifted, axis=-1).reshape(height * width, -1)
        return total + jnp.einsum("no,nd->od", delta.reshape(-1, features), patches), None

    padded = jnp.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    zero = jnp.zeros_like(kernel).reshape(-1, features).T
    total, _ = jax.lax.scan(add_image, zero, (padded, deltas))
    to_images = jax.linear_transpose(lambda x: _convolve(x, kernel, stride, padding), images)
    return to_images(deltas)[0], total.T.reshape(kernel.shape)


_convolve_on_cpu = jax.custom_vjp(_convolve, nondiff_argnums=(2, 3))
_convolve_on_cpu.defvjp(lambda *args: (_convolve(*args), args[:2]), _backward)


def convolve(images: Array, kernel: Array, *, stride: int, padding: int, training: bool) -> Array:
    """Convolves images (n, height, width, channels) with a kernel (size, size, channels, features).

    It is `lax`'s convolution. In training on a CPU, large layers get their kernel's gradient in
    half the time. Only in training, because a method cannot see the outputs' gradients through it.
    """
    _, height, width, _ = images.shape
    pays = height * width >= _MIN_POSITIONS * stride**2 and kernel.shape[-1] >= _MIN_FEATURES
    is_custom = training and pays and jax.default_backend() == "cpu"
    return (_convolve_on_cpu if is_custom else _convolve)(images, kernel, stride, padding)
