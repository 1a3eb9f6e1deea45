"""A Llama-style model in Flax NNX, with rotary positions and grouped-query attention.

From Touvron et al., "LLaMA: Open and Efficient Foundation Language Models" (2023).
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

Config = Mapping[str, Any]


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config["hidden_size"], epsilon=config["rms_norm_eps"], rngs=rngs)


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def _rotate(x: Array, theta: float) -> Array:
    """Applies the rotary position embedding to x (batch, length, heads, head width)."""
    first, second = jnp.split(x, 2, axis=-1)
    frequencies = theta ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    """Causal self-attention, in which groups of query heads share a key and a value head."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        width, heads = config["hidden_size"], config["num_attention_heads"]
        groups = config.get("num_key_value_heads") or heads
        self.head_width = config.get("head_dim") or width // heads
        self.theta = float(config.get("rope_theta", 10_000))
        self.q_proj = _linear(width, heads * self.head_width, rngs)
        self.k_proj = _linear(width, groups * self.head_width, rngs)
        self.v_proj = _linear(width, groups * self.head_width, rngs)
        self.o_proj = _linear(heads * self.head_width, width, rngs)

    def __call__(self, x: Array) -> Array:
        """Maps (batch, length, width) to the same shape."""
        query, key, value = (
            layer(x).reshape(*x.shape[:-1], -1, self.head_width)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = _rotate(query, self.theta), _rotate(key, self.theta)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return self.o_proj(attended.reshape(*x.shape[:-1], -1))


class Mlp(nnx.Module):
    """A gated feed-forward layer (SwiGLU)."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.gate_proj = _linear(width, hidden, rngs)
        self.up_proj = _linear(width, hidden, rngs)
        self.down_proj = _linear(hidden, width, rngs)

    def __call__(self, x: Array) -> Array:
        """Maps (batch, length, width) to the same shape."""
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    """A pre-norm transformer block."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.self_attn = _norm(config, rngs), Attention(config, rngs=rngs)
        self.post_attention_layernorm, self.mlp = _norm(config, rngs), Mlp(config, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        """Maps (batch, length, width) to the same shape."""
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """The language model that a config.json of transformers' `LlamaForCausalLM` describes."""

    # The settings that this class implements in only one way.
    FIXED: ClassVar[Config] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_scaling": None,
        "rope_type": "default",
    }

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        vocabulary, width = config["vocab_size"], config["hidden_size"]
        self.embed_tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.blocks = nnx.List(Block(config, rngs=rngs) for _ in range(config["num_hidden_layers"]))
        self.norm = _norm(config, rngs)
        is_tied = config.get("tie_word_embeddings", False)
        self.lm_head = None if is_tied else _linear(width, vocabulary, rngs)

    def __call__(self, tokens: Array) -> Array:
        """Maps tokens (batch, length) to the next tokens' logits (batch, length, vocabulary)."""
        x = self.embed_tokens(tokens)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        return self.embed_tokens.attend(x) if self.lm_head is None else self.lm_head(x)
