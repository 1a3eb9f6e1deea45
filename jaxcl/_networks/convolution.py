"""A convolution that trains fast on a CPU.

XLA's own gradients of a convolution read their operands along other axes, which it does many
times slower inside a loop. These are channels-last convolutions and matrix products.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._networks.winograd import TILE, winograd
from jaxcl._utils.devices import device_count
from jaxcl.errors import InputError

# With fewer channels, Winograd's transforms cost more than they save.
_MIN_TILED_CHANNELS = 32
# The kernel's gradient is summed over groups of images with about this many positions, so that
# their shifted copies never leave the cache.
_GROUP_POSITIONS = 1024


def _plain(images: Array, kernel: Array, stride: int, padding: int) -> Array:
    layout, margins = ("NHWC", "HWIO", "NHWC"), [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(images, kernel, (stride,) * 2, margins, None, None, layout)


def _by_patches(images: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Where the patches are small, a product is faster, because XLA gives it every core."""
    for axis in (2, 1):
        images = _shifted(images, axis=axis, size=len(kernel), stride=stride, padding=padding)
    outputs = images.reshape(-1, images.shape[-1]) @ kernel.reshape(images.shape[-1], -1)
    return outputs.reshape(*images.shape[:3], -1)


def _images_gradient(
    images: Array, kernel: Array, deltas: Array, stride: int, padding: int
) -> Array:
    """Under a stride, each of the stride² phases of the images gets channels of its own."""
    (count, *sides, channels), (size, *_, features) = images.shape, kernel.shape
    if stride == 1:
        return _plain(deltas, kernel[::-1, ::-1].swapaxes(2, 3), 1, size - 1 - padding)
    before, after = (size - 1 - padding) // stride, (stride - 1 + padding) // stride
    # Reversed and padded, the kernel's places run through the offsets, and within each the phases.
    start = stride * (before + 1) + padding - size
    margin = (start, stride * (before + 1 + after) - size - start)
    turned = jnp.pad(kernel[::-1, ::-1], [margin, margin, (0, 0), (0, 0)])
    turned = turned.reshape(*(before + 1 + after, stride) * 2, channels, features)[:, ::-1, :, ::-1]
    turned = turned.transpose(0, 2, 5, 1, 3, 4).reshape(len(turned), len(turned), features, -1)
    height, width = (-(-side // stride) for side in sides)
    margins = [(before, after + n - deltas.shape[axis]) for axis, n in ((1, height), (2, width))]
    phases = _by_patches(jnp.pad(deltas, [(0, 0), *margins, (0, 0)]), turned, 1, 0)
    phases = phases.reshape(count, height, width, stride, -1)
    whole = phases.swapaxes(2, 3).reshape(count, height * stride, width * stride, channels)
    return whole[:, : sides[0], : sides[1]]


def _shifted(array: Array, *, axis: int, size: int, stride: int, padding: int) -> Array:
    """Puts the `size` neighbours along an axis beside each other in the channels."""
    padded = jnp.pad(array, [(padding, padding) if a == axis else (0, 0) for a in range(4)])
    length = padded.shape[axis] - size + 1
    parts = [jax.lax.slice_in_dim(padded, i, i + length, stride, axis) for i in range(size)]
    return jnp.concatenate(parts, axis=-1)


def _kernel_gradient(
    images: Array, kernel: Array, deltas: Array, stride: int, padding: int
) -> Array:
    """Δᵀ · patches. Shifting Δ by rows and the images by columns copies a third as much."""
    size, _, channels, features = kernel.shape
    shifts_deltas = stride == 1 and features <= channels * size

    def product(images: Array, deltas: Array) -> Array:
        images = _shifted(images, axis=2, size=size, stride=stride, padding=padding)
        if shifts_deltas:
            deltas = _shifted(deltas, axis=1, size=size, stride=1, padding=size - 1 - padding)
        else:
            images = _shifted(images, axis=1, size=size, stride=stride, padding=padding)
        left, right = (array.reshape(-1, array.shape[-1]) for array in (deltas, images))
        return jnp.einsum("no,nd->od", left, right)

    count, height, width, _ = deltas.shape
    most = max(1, _GROUP_POSITIONS // (height * width))
    group = max(n for n in range(1, most + 1) if count % n == 0)
    total, _ = jax.lax.scan(
        lambda total, pair: (total + product(*pair), None),
        jnp.zeros_like(jax.eval_shape(product, images, deltas)),
        [array.reshape(-1, group, *array.shape[1:]) for array in (images, deltas)],
    )
    if shifts_deltas:
        return total.reshape(size, features, size, channels)[::-1].transpose(0, 2, 3, 1)
    return total.T.reshape(kernel.shape)


def _with_pull_back(images: Array, kernel: Array, stride: int, padding: int) -> tuple[Array, Any]:
    size, _, channels, _ = kernel.shape
    is_tiled = all((side + 2 * padding - 2) % TILE == 0 for side in images.shape[1:3])
    if (size, stride) == (3, 1) and is_tiled and channels >= _MIN_TILED_CHANNELS:
        return jax.vjp(functools.partial(winograd, padding=padding), images, kernel)

    def pull_back(images: Array, kernel: Array, deltas: Array) -> tuple[Array, Array]:
        arguments = images, kernel, deltas, stride, padding
        return _images_gradient(*arguments), _kernel_gradient(*arguments)

    outputs = (_plain if stride == 1 else _by_patches)(images, kernel, stride, padding)
    return outputs, jax.tree_util.Partial(pull_back, images, kernel)


# The tracer reads `_plain`. Only a gradient runs the others.
_on_cpu = jax.custom_vjp(_plain, nondiff_argnums=(2, 3))
_on_cpu.defvjp(_with_pull_back, lambda stride, padding, pull_back, deltas: pull_back(deltas))


def convolve(
    images: Array, kernel: Array, *, stride: int = 1, padding: int = 0, training: bool = False
) -> Array:
    """Convolves images (n, height, width, channels) with a kernel (size, size, channels, features).

    It is `lax`'s convolution, with other gradients in training on one CPU device. Only in training,
    because a method cannot see the outputs' gradients through them.
    """
    if kernel.ndim != 4 or kernel.shape[0] != kernel.shape[1]:
        raise InputError(f"kernel must be (size, size, channels, features), got {kernel.shape}.")
    training = training and 0 <= padding < len(kernel) and kernel.dtype == jnp.float32
    is_custom = training and jax.default_backend() == "cpu" and device_count() == 1
    return (_on_cpu if is_custom else _plain)(images, kernel, stride, padding)
