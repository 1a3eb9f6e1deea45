"""GPT-2 in Flax NNX, without dropout.

From Radford et al., "Language Models are Unsupervised Multitask Learners" (2019).
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

Config = Mapping[str, Any]


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(config["n_embd"], epsilon=config["layer_norm_epsilon"], rngs=rngs)


class Attention(nnx.Module):
    """Causal self-attention, with one matrix for the queries, keys and values."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        width, self.heads = config["n_embd"], config["n_head"]
        self.c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.c_proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        """Maps (batch, length, width) to the same shape."""
        heads = self.c_attn(x).reshape(*x.shape[:-1], 3 * self.heads, -1)
        query, key, value = jnp.split(heads, 3, axis=-2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return self.c_proj(attended.reshape(x.shape))


class Mlp(nnx.Module):
    """Two dense layers with a GELU between them."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        width = config["n_embd"]
        hidden = config.get("n_inner") or 4 * width
        self.c_fc = nnx.Linear(width, hidden, rngs=rngs)
        self.c_proj = nnx.Linear(hidden, width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        """Maps (batch, length, width) to the same shape."""
        return self.c_proj(nnx.gelu(self.c_fc(x), approximate=True))


class Block(nnx.Module):
    """A pre-norm transformer block."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        self.ln_1, self.attn = _norm(config, rngs), Attention(config, rngs=rngs)
        self.ln_2, self.mlp = _norm(config, rngs), Mlp(config, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        """Maps (batch, length, width) to the same shape."""
        x += self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt2(nnx.Module):
    """The language model that a config.json of transformers' `GPT2LMHeadModel` describes."""

    # The settings that this class implements in only one way.
    FIXED: ClassVar[Config] = {
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(config["vocab_size"], config["n_embd"], rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], config["n_embd"], rngs=rngs)
        self.blocks = nnx.List(Block(config, rngs=rngs) for _ in range(config["n_layer"]))
        self.ln_f = _norm(config, rngs)

    def __call__(self, tokens: Array) -> Array:
        """Maps tokens (batch, length) to the next tokens' logits (batch, length, vocabulary)."""
        if (length := tokens.shape[-1]) > self.wpe.num_embeddings:
            raise ValueError(
                f"The model reads at most {self.wpe.num_embeddings} tokens, got {length}."
            )
        x = self.wte(tokens) + self.wpe(jnp.arange(length))
        for block in self.blocks:
            x = block(x)
        return self.wte.attend(self.ln_f(x))
