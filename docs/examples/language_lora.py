"""A protected LoRA fine-tune, from the files that docs/pretrained.md names.

Run it from the root of a clone: `python -m docs.examples.language_lora`.
"""

from pathlib import Path

import jax
import optax
from flax import nnx

import jaxcl
from experiments.language.pretrained import load_model, load_tokenizer, with_lora
from experiments.language.texts import sample_batches
from experiments.language.training import next_token_loss

pretrained, encode = load_model("checkpoint"), load_tokenizer("checkpoint")
held_out, *old = sample_batches(encode(Path("old.txt").read_text("utf-8")), (17, 4, 64))
unseen, *new = sample_batches(encode(Path("new.txt").read_text("utf-8")), (17, 4, 64))
apply_fn = type(pretrained).__call__

moments = jaxcl.collect_moments(apply_fn, pretrained, old, layers="blocks/*", normalize=True)
spaces = jaxcl.principal_subspaces(moments, energy=0.9, previous=None)
model = with_lora(pretrained, rank=8, rngs=nnx.Rngs(0))  # Wraps each dense layer in nnx.LoRA.
spaces, model = jaxcl.extend_protection(spaces, apply_fn, model, new[0], trainable="*lora_*")
constrained = jaxcl.constrain(jaxcl.project_gradients(spaces), optax.adamw(3e-3))
optimizer = nnx.Optimizer(model, constrained, wrt=nnx.LoRAParam)


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: jax.Array) -> None:
    """An ordinary step, which trains only the adapters."""
    gradients = nnx.grad(next_token_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, batch)
    optimizer.update(model, gradients)


for batch in new:
    train_step(model, optimizer, batch)

assert next_token_loss(model, unseen) < next_token_loss(pretrained, unseen)
print("KL on old text:", jaxcl.testing.measure_kl(apply_fn, pretrained, model, [held_out]))
