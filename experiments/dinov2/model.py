"""DINOv2 in Flax Linen, and a loader for its PyTorch checkpoint.

From Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision" (2023).
"""

import math
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from safetensors import SafetensorError
from safetensors.numpy import load_file

Params = dict[str, Any]

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Block(nn.Module):
    """A pre-norm transformer block, with a learnt scale on each residual branch."""

    head_width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps tokens (batch, tokens, width) to the same shape."""
        width = x.shape[-1]
        y = nn.LayerNorm(name="norm1")(x)
        query, key, value = (
            nn.Dense(width, name=name)(y).reshape(*x.shape[:-1], -1, self.head_width)
            for name in ("query", "key", "value")
        )
        y = nn.dot_product_attention(query, key, value).reshape(x.shape)
        y = nn.Dense(width, name="out")(y)
        x += self.param("scale1", nn.initializers.ones, (width,)) * y

        y = nn.Dense(4 * width, name="fc1")(nn.LayerNorm(name="norm2")(x))
        y = nn.Dense(width, name="fc2")(nn.gelu(y, approximate=False))
        return x + self.param("scale2", nn.initializers.ones, (width,)) * y


class Dinov2(nn.Module):
    """The backbone. The defaults are those of facebook/dinov2-small."""

    width: int = 384
    depth: int = 12
    head_width: int = 64
    patch: int = 14

    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        """Maps preprocessed images to tokens (batch, 1 + patches, width), class token first."""
        window = (self.patch, self.patch)
        x = nn.Conv(self.width, window, strides=window, padding="VALID", name="patches")(pixels)
        x = x.reshape(len(x), -1, self.width)
        class_token = self.param("class_token", nn.initializers.zeros, (1, self.width))
        x = jnp.concatenate([jnp.broadcast_to(class_token, (len(x), 1, self.width)), x], axis=1)
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        for index in range(self.depth):
            x = Block(self.head_width, name=f"block{index}")(x)
        return nn.LayerNorm(name="norm")(x)


def preprocess(images: Array | np.ndarray, resolution: int) -> Array:
    """Resizes uint8 images (batch, height, width, 3), and normalises them as in pretraining."""
    shape = (len(images), resolution, resolution, 3)
    pixels = jax.image.resize(jnp.asarray(images, jnp.float32) / 255, shape, "bicubic")
    return (pixels - _IMAGENET_MEAN) / _IMAGENET_STD


def _bicubic_matrix(source: int, target: int) -> np.ndarray:
    """Returns PyTorch's bicubic resizing along one axis as a matrix (target, source).

    It takes a = −0.75 in Keys' kernel and repeats the edge. `jax.image.resize` does neither.
    """
    centres = (np.arange(target)[:, None] + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t, a = np.abs(taps - centres), -0.75
    weights = np.where(t <= 1, (a + 2) * t**3 - (a + 3) * t**2 + 1, a * (t - 1) * (t - 2) ** 2)
    return np.einsum("ik,ikj->ij", weights, np.eye(source)[taps.clip(0, source - 1)])


def _resize_positions(positions: np.ndarray, side: int) -> np.ndarray:
    """Interpolates embeddings (1 + patches, width) to a grid of side × side patches."""
    source = math.isqrt(len(positions) - 1)
    matrix = _bicubic_matrix(source, side)
    grid = np.einsum("ia,jb,abw->ijw", matrix, matrix, positions[1:].reshape(source, source, -1))
    return np.concatenate([positions[:1], grid.reshape(side**2, -1)])


def load_backbone(path: Path, model: Dinov2, resolution: int) -> Params:
    """Reads the parameters of `model` from a safetensors file of Hugging Face's `Dinov2Model`.

    Raises:
        ValueError: If the file is not such a checkpoint, or the patches do not tile the image.
    """
    if resolution <= 0 or resolution % model.patch:
        raise ValueError(f"The resolution must be a multiple of {model.patch}, got {resolution}.")
    try:
        params = _convert(load_file(path), model.depth, resolution // model.patch)
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"{path} is not a DINOv2 checkpoint: {error!r}.") from error
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), params)


def _convert(tensors: dict[str, np.ndarray], depth: int, side: int) -> Params:
    def linear(name: str) -> Params:
        # PyTorch has (outputs, inputs, *window), and Flax (*window, inputs, outputs).
        kernel = np.moveaxis(tensors[f"{name}.weight"], (0, 1), (-1, -2))
        return {"kernel": kernel, "bias": tensors[f"{name}.bias"]}

    def norm(name: str) -> Params:
        return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    def block(name: str) -> Params:
        return {
            "norm1": norm(f"{name}.norm1"),
            "query": linear(f"{name}.attention.attention.query"),
            "key": linear(f"{name}.attention.attention.key"),
            "value": linear(f"{name}.attention.attention.value"),
            "out": linear(f"{name}.attention.output.dense"),
            "scale1": tensors[f"{name}.layer_scale1.lambda1"],
            "norm2": norm(f"{name}.norm2"),
            "fc1": linear(f"{name}.mlp.fc1"),
            "fc2": linear(f"{name}.mlp.fc2"),
            "scale2": tensors[f"{name}.layer_scale2.lambda1"],
        }

    return {
        "patches": linear("embeddings.patch_embeddings.projection"),
        "class_token": tensors["embeddings.cls_token"][0],
        "positions": _resize_positions(tensors["embeddings.position_embeddings"][0], side),
        **{f"block{index}": block(f"encoder.layer.{index}") for index in range(depth)},
        "norm": norm("layernorm"),
    }
