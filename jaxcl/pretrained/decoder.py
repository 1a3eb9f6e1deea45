"""The blocks of GPT-2 and of the Llama family, with the names that their checkpoints use.

From Radford et al., "Language Models are Unsupervised Multitask Learners" (2019), and Touvron et
al., "LLaMA: Open and Efficient Foundation Language Models" (2023).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcl.pretrained.designs import Design

# Maps queries, keys and values (n, length, heads, head width) to the attention's output.
Attend = Callable[[Array, Array, Array], Array]


def dense(design: Design, inputs: int, outputs: int, part: str, rngs: nnx.Rngs) -> nnx.Linear:
    """Returns a layer of zeros for a checkpoint to fill, which has a bias if its `part` has."""
    zeros, has_bias = nnx.initializers.zeros, part in design.biased
    return nnx.Linear(inputs, outputs, use_bias=has_bias, kernel_init=zeros, rngs=rngs)


def norm(design: Design, width: int, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    """Returns the design's kind of normalisation."""
    kind = nnx.LayerNorm if design.kind == "gpt2" else nnx.RMSNorm
    return kind(width, epsilon=design.epsilon, use_fast_variance=False, rngs=rngs)


def attention(query: Array, key: Array, value: Array, is_visible: Array) -> Array:
    """Attends from queries (n, length, heads, head width), of which several may share a key head.

    The keys and values are (n, key heads, keys, head width), and the mask is (n, length, keys).
    """
    grouped = query.reshape(*query.shape[:2], key.shape[1], -1, query.shape[-1])
    scores = jnp.einsum("ntkgh,nksh->nkgts", grouped, key, preferred_element_type=jnp.float32)
    scores = jnp.where(is_visible[:, None, None], scores / query.shape[-1] ** 0.5, -1e30)
    weights = jax.nn.softmax(scores).astype(value.dtype)
    return jnp.einsum("nkgts,nksh->ntkgh", weights, value).reshape(*query.shape[:2], -1)


def _rotate(x: Array, positions: Array, design: Design) -> Array:
    """Applies the rotary position embedding to x (n, length, heads, head width)."""
    angles = positions[..., None, None] * np.array(design.frequencies, np.float32)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Gpt2Block(nnx.Module):
    """Attention with one matrix for queries, keys and values, and an MLP with a GELU."""

    def __init__(self, design: Design, *, rngs: nnx.Rngs) -> None:
        self._design, width, hidden = design, design.width, design.hidden
        layer = functools.partial(dense, design, part="mlp", rngs=rngs)
        self.ln_1, self.ln_2 = norm(design, width, rngs), norm(design, width, rngs)
        self.attn = nnx.Dict(c_attn=layer(width, 3 * width), c_proj=layer(width, width))
        self.mlp = nnx.Dict(c_fc=layer(width, hidden), c_proj=layer(hidden, width))

    def __call__(self, x: Array, positions: Array, attend: Attend) -> Array:
        """Maps (n, length, width) to the same shape."""
        heads = self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3 * self._design.heads, -1)
        x += self.attn.c_proj(attend(*jnp.split(heads, 3, axis=2)))
        return x + self.mlp.c_proj(nnx.gelu(self.mlp.c_fc(self.ln_2(x)), approximate=True))


class LlamaBlock(nnx.Module):
    """Grouped-query attention with rotary positions, and a gated MLP. Qwen3 norms each head."""

    def __init__(self, design: Design, *, rngs: nnx.Rngs) -> None:
        self._design, width, hidden, head = design, design.width, design.hidden, design.head_width
        layer = functools.partial(dense, design, rngs=rngs)
        self.input_layernorm = norm(design, width, rngs)
        self.post_attention_layernorm = norm(design, width, rngs)
        self.self_attn: Any = nnx.Dict(
            q_proj=layer(width, design.heads * head, "attention"),
            k_proj=layer(width, design.groups * head, "attention"),
            v_proj=layer(width, design.groups * head, "attention"),
            o_proj=layer(design.heads * head, width, "output"),
        )
        if design.kind == "qwen3":
            self.self_attn.q_norm = norm(design, head, rngs)
            self.self_attn.k_norm = norm(design, head, rngs)
        self.mlp = nnx.Dict(
            gate_proj=layer(width, hidden, "mlp"),
            up_proj=layer(width, hidden, "mlp"),
            down_proj=layer(hidden, width, "mlp"),
        )

    def __call__(self, x: Array, positions: Array, attend: Attend) -> Array:
        """Maps (n, length, width) to the same shape."""
        design, layers, normed = self._design, self.self_attn, self.input_layernorm(x)
        query, key, value = (
            layer(normed).reshape(*x.shape[:2], -1, design.head_width)
            for layer in (layers.q_proj, layers.k_proj, layers.v_proj)
        )
        if design.kind == "qwen3":
            query, key = layers.q_norm(query), layers.k_norm(key)
        query, key = _rotate(query, positions, design), _rotate(key, positions, design)
        x += layers.o_proj(attend(query, key, value))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(
            nnx.silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed)
        )
