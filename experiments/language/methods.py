"""Builds the model, the optimizer and the batches with which each method trains."""

import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxcl
from experiments.language.pretrained import Model, with_lora
from experiments.language.settings import Projection, Protocol, Run
from experiments.language.training import Training

_BLOCKS = "blocks/*"


def _logits(model: Model, batch: Array) -> Array:
    return model(batch[:, :-1])


def plain_training(model: Model, run: Run, protocol: Protocol) -> Training:
    """Returns the training of the blocks, or of adapters on them, without protection."""
    # With these two in the optimizer's state, one compiled step serves all of their values.
    adamw = optax.inject_hyperparams(optax.adamw)(run.rate, weight_decay=run.weight_decay)
    decay = optax.scale_by_schedule(optax.cosine_decay_schedule(1.0, protocol.steps))
    optimizer = optax.chain(adamw, decay)
    if run.lora_rank is None:
        return Training(model, nnx.PathContains("blocks"), optimizer)
    adapted = with_lora(model, rank=run.lora_rank, rngs=nnx.Rngs(protocol.seed))
    return Training(adapted, nnx.LoRAParam, optimizer)


def block_moments(model: Model, old: np.ndarray, options: Projection) -> jaxcl.Moments:
    """Collects the inputs of the blocks' layers on batches of old text."""
    return jaxcl.collect_moments(
        _logits,
        model,
        list(old),
        layers=_BLOCKS,
        sketch_rank=options.sketch_rank,
        normalize=options.normalize,
    )


def block_subspaces(moments: jaxcl.Moments, options: Projection) -> jaxcl.Subspaces:
    """Chooses the directions to protect, by GPM's published rule."""
    return jaxcl.principal_subspaces(
        moments, robust=False, energy=options.energy, max_rank=options.max_rank, previous=None
    )


def projected(
    training: Training, spaces: jaxcl.Subspaces, batch: np.ndarray, options: Projection
) -> Training:
    """Returns the training with its updates kept out of the pretrained model's subspaces."""
    model, trainable, optimizer = training
    if trainable is nnx.LoRAParam:
        spaces, model = jaxcl.extend_protection(spaces, _logits, model, batch, trainable="*lora_*")
    optimizer = jaxcl.constrain(jaxcl.project_gradients(spaces), optimizer, before=options.before)
    return Training(model, trainable, optimizer)


def block_curvature(key: Array, model: Model, old: np.ndarray, *, rank: int) -> jaxcl.Curvature:
    """Collects the curvature of the blocks' layers on batches of old text."""
    return jaxcl.collect_curvature(
        key,
        _logits,
        model,
        list(old),
        rank=rank,
        layers=_BLOCKS,
        likelihood="categorical",
        previous=None,
    )


def limited(training: Training, curvature: jaxcl.Curvature, *, max_kl: float) -> Training:
    """Returns the training with a limit on its predicted KL divergence."""
    limit = jaxcl.limit_forgetting(curvature, max_estimated_kl=max_kl)
    return training._replace(optimizer=optax.chain(training.optimizer, limit))


def with_replay(new: np.ndarray, old: np.ndarray, share: float) -> np.ndarray:
    """Replaces a share of each batch in `new` (steps, size, length) by the sequences of `old`."""
    steps, size, length = new.shape
    replayed = round(share * size)
    return np.hstack([new[:, : size - replayed], np.resize(old, (steps, replayed, length))])


def interpolate(pretrained: Model, tuned: Model, share: float) -> Model:
    """Returns the model with a share of the change from `pretrained` to `tuned`.

    From Wortsman et al., "Robust Fine-Tuning of Zero-Shot Models" (2022).
    """
    return optax.incremental_update(tuned, pretrained, share)
