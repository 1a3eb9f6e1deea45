"""The models of `jaxcl.pretrained` as the experiments use them: in float32, and on arrays."""

from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxcl import pretrained

Model = pretrained.LanguageModel


def load_model(name_or_folder: str | Path) -> Model:
    """Reads a language model that computes in float32 on every device."""
    model = pretrained.load(name_or_folder)
    model.dtype = jnp.float32
    return model


def load_tokenizer(name_or_folder: str | Path) -> Callable[[str], np.ndarray]:
    """Returns a function from a text to its tokens (n,)."""
    tokenizer = pretrained.load(name_or_folder, weights=False).tokenizer
    return lambda text: np.array(tokenizer.encode(text), np.int32)


def with_lora(model: Model, *, rank: int, rngs: nnx.Rngs) -> Model:
    """Returns a copy of the model with adapters that are drawn from `rngs`."""
    return model.with_lora(rngs.params(), rank=rank)
