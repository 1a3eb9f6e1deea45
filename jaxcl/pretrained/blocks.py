"""The transformer block that the vision and text encoders share, and their compiled inference."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcl.pretrained.checkpoint import Settings

T = TypeVar("T")


def layer_norm(config: Settings, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """Returns a layer norm that computes its variance in two passes, as PyTorch's does."""
    width, epsilon = config["hidden_size"], config["layer_norm_eps"]
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


class Block(nnx.Module):
    """Self-attention and an MLP, each with a residual connection and a layer norm."""

    def __init__(self, config: Settings, *, has_scales: bool = False, rngs: nnx.Rngs) -> None:
        width, self.heads = config["hidden_size"], config["num_attention_heads"]
        hidden = int(width * config["mlp_ratio"]) if has_scales else config["intermediate_size"]
        # A checkpoint replaces the kernels, and tracing a random initializer takes a second.
        dense = functools.partial(nnx.Linear, kernel_init=nnx.initializers.zeros, rngs=rngs)
        has_bias = config.get("qkv_bias", True)
        self.query, self.key, self.value = (dense(width, width, use_bias=has_bias) for _ in "qkv")
        self.out = dense(width, width)
        self.fc1, self.fc2 = dense(width, hidden), dense(hidden, width)
        self.norm1, self.norm2 = layer_norm(config, rngs), layer_norm(config, rngs)
        self.scale1, self.scale2 = (nnx.Param(jnp.ones(width)) if has_scales else 1.0 for _ in "12")

    def _attend(self, queries: Array, x: Array, mask: Array | None = None) -> Array:
        query, key, value = (
            y.reshape(*y.shape[:-1], self.heads, -1)
            for y in (self.query(queries), self.key(x), self.value(x))
        )
        attended = nnx.dot_product_attention(query, key, value, mask=mask)
        return self.out(attended.reshape(queries.shape))

    def _mlp(self, x: Array) -> Array:
        x = self.fc1(x)
        return self.fc2(x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2)  # JAX's GELU has the slower erfc.

    def pre_norm(self, x: Array, *, keep: int | None = None) -> Array:
        """Runs ViT's order on x (n, tokens, width), and computes only the first `keep` tokens."""
        normed = self.norm1(x)
        x = x[:, :keep] + self.scale1 * self._attend(normed[:, :keep], normed)
        return x + self.scale2 * self._mlp(self.norm2(x))

    def post_norm(self, x: Array, mask: Array) -> Array:
        """Runs BERT's order on x (n, tokens, width). The mask (n, tokens) is false at padding."""
        x = self.norm1(x + self._attend(x, x, mask[:, None, None]))
        return self.norm2(x + self._mlp(x))


def embed_groups(
    model: nnx.Module, prepare: Callable[[T], Any], groups: Iterable[T]
) -> list[np.ndarray]:
    """Returns `model(prepare(group))` for each group, compiled and at full precision.

    Two groups are in hand at a time, so that decoding overlaps with the model. On two cores, two
    batches side by side are also a quarter faster than one after the other.
    """
    graph, params = nnx.split(model)
    leaves, structure = jax.tree.flatten(params)
    run = _compiled(graph, structure)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda group: np.array(run(leaves, prepare(group))), groups))


@functools.lru_cache(maxsize=4)
def _compiled(graph: nnx.GraphDef[Any], structure: Any) -> Callable[..., Array]:
    """Returns the model as a function of its arrays, which is cheaper to call than `nnx.jit`."""

    def run(leaves: list[Array], batch: Any) -> Array:
        with jax.default_matmul_precision("highest"):
            return nnx.merge(graph, structure.unflatten(leaves))(batch)

    return jax.jit(run)
