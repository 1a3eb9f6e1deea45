"""Generates tokens one at a time, with the earlier ones' keys and values in a cache."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcl._utils.checks import check_count
from jaxcl.errors import InputError
from jaxcl.pretrained.decoder import attention

# Each block's keys and values (depth, n, key heads, length, head width).
_Cache = tuple[Array, Array]


def _read(model: Any, tokens: Array, start: Array | int, cache: _Cache) -> tuple[Array, _Cache]:
    """Reads tokens (n, t) from position `start`, and returns the last one's logits."""
    positions = jnp.broadcast_to(start + jnp.arange(tokens.shape[1]), tokens.shape)
    is_visible = jnp.arange(cache[0].shape[3]) <= positions[..., None]

    def apply(carry: tuple[Array, _Cache], block: tuple[Array, nnx.State]) -> tuple[Any, None]:
        (x, cache), (index, params) = carry, block

        def attend(query: Array, *new: Array) -> Array:
            nonlocal cache
            put = functools.partial(
                jax.lax.dynamic_update_slice, start_indices=(index, 0, 0, start, 0)
            )
            keys, values = (
                put(old, x.swapaxes(1, 2)[None]) for old, x in zip(cache, new, strict=True)
            )
            cache = keys, values
            return attention(query, keys[index], values[index], is_visible)

        return (model.block(params)(x, positions, attend), cache), None

    blocks = jnp.arange(model.design.depth), nnx.state(model.blocks)
    (x, cache), _ = jax.lax.scan(apply, (model.embed(tokens, positions), cache), blocks)
    return model.logits(x[:, -1]), cache


def _choose(logits: Array, key: Array | None) -> Array:
    if key is None:
        return logits.argmax(axis=1)
    totals = jnp.cumsum(jax.nn.softmax(logits), axis=1)  # Needs one random number for each row.
    return jnp.sum(totals < totals[:, -1:] * jax.random.uniform(key, (len(logits), 1)), axis=1)


@functools.partial(jax.jit, static_argnames="shared")
def _complete(model: Any, tokens: Array, key: Array | None, *, shared: int) -> Array:
    """Fills in the tokens (n, length) that are −1. The first `shared` are given in every row."""
    design, (count, length) = model.design, tokens.shape
    empty = jnp.zeros((design.depth, count, design.groups, length, design.head_width), model.dtype)
    cache = _read(model, tokens[:, :shared], 0, (empty, empty))[1] if shared > 1 else (empty, empty)

    def step(place: Array, carry: tuple[Array, _Cache]) -> tuple[Array, _Cache]:
        tokens, cache = carry
        logits, cache = _read(model, tokens[:, place - 1, None], place - 1, cache)
        own_key = None if key is None else jax.random.fold_in(key, place)
        chosen, given = _choose(logits[:, : model.tokenizer.size], own_key), tokens[:, place]
        return tokens.at[:, place].set(jnp.where(given < 0, chosen, given)), cache

    return jax.lax.fori_loop(shared, length, step, (tokens, cache))[0]


def generate(
    model: Any, prompts: Sequence[Sequence[int]], length: int, key: Array | None
) -> list[list[int]]:
    """Does what `LanguageModel.generate` describes."""
    check_count("length", length)
    if not len(prompts) or any(isinstance(prompt, str) or not len(prompt) for prompt in prompts):
        raise InputError("Give a list of prompts, each as tokens from the model's tokenizer.")
    if (total := max(map(len, prompts)) + length) > model.design.context:
        raise InputError(f"The model reads at most {model.design.context} tokens, got {total}.")
    tokens = np.stack([np.pad(p, (0, total - len(p)), constant_values=-1) for p in prompts])
    tokens = np.asarray(
        _complete(model, tokens.astype(np.int32), key, shared=min(map(len, prompts)))
    )
    return [row[len(p) : len(p) + length].tolist() for row, p in zip(tokens, prompts, strict=True)]
