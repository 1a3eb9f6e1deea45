"""Fine-tunes a language model on new.txt with LoRA, projected off what old.txt uses."""

from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxcl
from jaxcl import pretrained

original = pretrained.load("distilbert/distilgpt2")
apply_fn = type(original).__call__


def batches(file: str) -> np.ndarray:
    """Reads 17 small batches. For real use, collect on as much old text as you can."""
    tokens = original.tokenizer.encode(Path(file).read_text("utf-8"))
    return np.reshape(tokens[: 17 * 4 * 64], (17, 4, 64))


def loss(model: pretrained.LanguageModel, batch: np.ndarray) -> jax.Array:
    """The cross-entropy of each next token."""
    return optax.softmax_cross_entropy_with_integer_labels(
        model(batch[:, :-1]), batch[:, 1:]
    ).mean()


(held_out, *old), (unseen, *new) = batches("old.txt"), batches("new.txt")
moments = jaxcl.collect_moments(apply_fn, original, old, layers="blocks/*", normalize=True)
spaces = jaxcl.principal_subspaces(moments, energy=0.9, previous=None)
model = original.with_lora(jax.random.key(0), rank=8)
spaces, model = jaxcl.extend_protection(spaces, apply_fn, model, new[0], trainable="*lora_*")
constrained = jaxcl.constrain(jaxcl.project_gradients(spaces), optax.adamw(3e-3))
optimizer = nnx.Optimizer(model, constrained, wrt=nnx.LoRAParam)


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: np.ndarray) -> None:
    """An ordinary step, which trains only the adapters."""
    optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, batch))


for batch in new:
    train_step(model, optimizer, batch)

assert loss(model, unseen) < loss(original, unseen)
print("KL on old text:", jaxcl.testing.measure_kl(apply_fn, original, model, [held_out]))
model.save("tuned")
