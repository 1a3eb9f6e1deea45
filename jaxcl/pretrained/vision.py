"""ViT and DINOv2.

From Dosovitskiy et al., "An Image is Worth 16x16 Words" (2021), and Oquab et al., "DINOv2: Learning
Robust Visual Features without Supervision" (2023).
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcl._utils.checks import check_interval
from jaxcl.errors import InputError
from jaxcl.pretrained.blocks import Block, embed_groups, layer_norm
from jaxcl.pretrained.checkpoint import Checkpoint, Origin, Settings
from jaxcl.pretrained.pixels import ImageLike, Preprocessor, read_preprocessor

KINDS = ("vit", "dinov2", "dinov2_with_registers")

_MAX_SIDE = 1024
_RENAMES = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^(classifier\..*|pooler\..*|embeddings\.mask_token)$": "",
    r"^embeddings\.patch_embeddings\.projection": "patches",
    r"^embeddings\.position_embeddings": "positions",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"attention\.output\.dense": "out",
    r"attention\.attention\.|mlp\.": "",
    r"intermediate\.dense": "fc1",
    r"output\.dense": "fc2",
    r"layer_scale(\d)\.lambda1": r"scale\1",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
}


class ImageEncoder(nnx.Module):
    """A vision transformer with its preprocessing. It comes from `load`.

    Attributes:
        width: The number of features.
        image_size: The side of its input in pixels.
        origin: Where it came from.
    """

    origin: Origin

    def __init__(
        self, config: Settings, preprocessor: Preprocessor, *, with_patches: bool, rngs: nnx.Rngs
    ) -> None:
        width, patch, kind = config["hidden_size"], config["patch_size"], config["model_type"]
        self.width, self._with_patches = 2 * width if with_patches else width, with_patches
        self.image_size, self._preprocessor = preprocessor.side, preprocessor
        self.patches = nnx.Conv(3, width, (patch, patch), patch, padding="VALID", rngs=rngs)
        self.cls_token = nnx.Param(jnp.zeros((1, 1, width)))
        self.positions = nnx.Param(jnp.zeros((1, 1 + (config["image_size"] // patch) ** 2, width)))
        registers = config["num_register_tokens"] if kind == "dinov2_with_registers" else None
        self.register_tokens = registers and nnx.Param(jnp.zeros((1, registers, width)))
        layers = range(config["num_hidden_layers"])
        self.blocks = nnx.List(Block(config, has_scales=kind != "vit", rngs=rngs) for _ in layers)
        self.norm = layer_norm(config, rngs)

    def __call__(self, pixels: Array | np.ndarray) -> Array:
        """Maps a batch from `preprocess` to its features (n, width)."""
        if not self._with_patches:
            return self._run(pixels, keep=1)[:, 0]
        x, patches = self.hidden_states(pixels), self.positions.shape[1] - 1
        return jnp.concatenate([x[:, 0], x[:, -patches:].mean(axis=1)], axis=1)

    def hidden_states(self, pixels: Array | np.ndarray) -> Array:
        """Returns (n, tokens, width): the class token, any registers, and then the patches."""
        return self._run(pixels, keep=None)

    def _run(self, pixels: Array | np.ndarray, *, keep: int | None) -> Array:
        if pixels.shape[1:] != (shape := (self.image_size, self.image_size, 3)):
            raise InputError(f"The model takes a batch of {shape}, got {pixels.shape}.")
        patches = self.patches(jnp.asarray(pixels)).reshape(len(pixels), -1, self.cls_token.size)
        leading = self.cls_token[...] + self.positions[:, :1]
        if isinstance(self.register_tokens, nnx.Param):
            leading = jnp.concatenate([leading, self.register_tokens[...]], axis=1)
        leading = jnp.broadcast_to(leading, (len(pixels), *leading.shape[1:]))
        x = jnp.concatenate([leading, patches + self.positions[:, 1:]], axis=1)
        for block in self.blocks:
            x = block.pre_norm(x, keep=keep if block is self.blocks[-1] else None)
        return self.norm(x)

    def preprocess(self, images: Sequence[ImageLike]) -> np.ndarray:
        """Turns files, Pillow images or uint8 arrays into a batch (n, side, side, 3)."""
        with ThreadPoolExecutor() as pool:
            return np.stack(list(pool.map(self._preprocessor, images)))

    def embed(self, images: Sequence[ImageLike]) -> np.ndarray:
        """Returns the features (n, width) of any number of images, computed in batches."""
        size = 2 if jax.default_backend() == "cpu" else 64

        def prepare(start: int) -> np.ndarray:
            pixels = self.preprocess(images[start : start + size])
            return np.resize(pixels, (size, *pixels.shape[1:]))  # One shape compiles once.

        outputs = embed_groups(self, prepare, range(0, len(images), size))
        empty = np.zeros((0, self.width), np.float32)
        return np.concatenate([empty, *outputs])[: len(images)]


def _bicubic_matrix(source: int, target: int, *, antialias: bool) -> np.ndarray:
    """Returns PyTorch's bicubic resizing along one axis as a matrix (target, source).

    Without antialiasing it takes a = −0.75 in Keys' kernel and repeats the edge, unlike JAX's.
    """
    if antialias:
        return np.asarray(jax.image.resize(np.eye(source), (target, source), "bicubic"))
    centres = (np.arange(target)[:, None] + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t, a = np.abs(taps - centres), -0.75
    weights = np.where(t <= 1, (a + 2) * t**3 - (a + 3) * t**2 + 1, a * (t - 1) * (t - 2) ** 2)
    return np.einsum("ik,ikj->ij", weights, np.eye(source)[taps.clip(0, source - 1)])


def _resize_positions(positions: np.ndarray, side: int, *, antialias: bool) -> np.ndarray:
    """Interpolates embeddings (1 + patches, width) to a grid of side × side patches."""
    source = math.isqrt(len(positions) - 1)
    matrix = _bicubic_matrix(source, side, antialias=antialias)
    grid = positions[1:].reshape(source, source, -1)
    grid = np.einsum("ia,jb,abw->ijw", matrix, matrix, grid, optimize=True)
    return np.concatenate([positions[:1], grid.reshape(side**2, -1)], dtype=np.float32)


def load(
    checkpoint: Checkpoint, image_size: int | None, *, crop: bool, with_patches: bool
) -> ImageEncoder:
    """Reads a vision transformer, for images of `image_size` pixels or of its own size."""
    config = checkpoint.config
    config.require(hidden_act="gelu", num_channels=3, use_swiglu_ffn=False)
    if not isinstance(patch := config["patch_size"], int):
        raise InputError(f"{config.path} has patch_size={patch}, and needs one whole number.")
    if image_size is not None:
        check_interval("image_size", image_size, f"[{patch}, {_MAX_SIDE}]")
        if image_size % patch:
            raise InputError(f"image_size must be a multiple of {patch}, got {image_size}.")
    preprocessor = read_preprocessor(checkpoint.settings("preprocessor_config.json"), image_size)
    if not crop:
        preprocessor = dataclasses.replace(
            preprocessor, resized=preprocessor.side, keeps_aspect=False
        )
    build = functools.partial(ImageEncoder, config, preprocessor, with_patches=with_patches)
    model = checkpoint.fill(checkpoint.shapes(build), _RENAMES)
    antialias = config["model_type"] == "dinov2_with_registers"
    positions = np.asarray(model.positions[...])[0]
    positions = _resize_positions(positions, model.image_size // patch, antialias=antialias)
    model.positions, model.origin = nnx.Param(jnp.asarray(positions[None])), checkpoint.origin()
    return model
