"""An ordinary training loop for a language model, and the measurements on held-out text.

A batch has shape (size, length + 1). The model reads all of its tokens but the last.
"""

import functools
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from experiments.language.pretrained import Model

Batch = np.ndarray | Array


def next_token_loss(model: Model, batch: Batch) -> Array:
    """Returns the cross-entropy in nats a token."""
    logits = model(jnp.asarray(batch[:, :-1]))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


class Training(NamedTuple):
    """A model to start from, the filter of its trainable parameters, and their optimizer."""

    model: Model
    trainable: Any
    optimizer: optax.GradientTransformation


def make_step(training: Training) -> Callable[[Batch], nnx.State]:
    """Returns a function that takes the next step on a batch, and returns the trainable weights.

    Each step reuses the buffers of the weights that the step before it returned.
    """
    graph, weights = nnx.split(training.model)
    params, frozen = nnx.split_state(weights, training.trainable, ...)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, frozen: nnx.State, batch: Batch) -> Any:
        def loss(params: nnx.State) -> Array:
            return next_token_loss(nnx.merge(graph, params, frozen), batch)

        params, opt_state = state
        updates, opt_state = training.optimizer.update(jax.grad(loss)(params), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    # A copy is donated, so that other runs can start from the same model.
    state = jax.tree.map(jnp.copy, (params, training.optimizer.init(params)))

    def step(batch: Batch) -> nnx.State:
        nonlocal state
        state = update(state, frozen, batch)
        return state[0]

    return step


def fine_tune(training: Training, batches: Iterable[Batch]) -> Model:
    """Returns a copy of the model after one step on each batch."""
    model, step = nnx.clone(training.model), make_step(training)
    for batch in batches:
        nnx.update(model, jax.block_until_ready(step(batch)))
    return model


@jax.jit
def _log_probabilities(model: Model, batch: Batch) -> Array:
    return jax.nn.log_softmax(model(jnp.asarray(batch[:, :-1])))


@jax.jit
def _loss(log_probabilities: Array, batch: Batch) -> Array:
    return -jnp.take_along_axis(log_probabilities, batch[:, 1:, None], axis=-1).mean()


@jax.jit
def _kl(log_probabilities: Array, reference: Array) -> Array:
    return optax.losses.kl_divergence_with_log_targets(log_probabilities, reference).mean()


def make_evaluation(
    pretrained: Model, *, old: np.ndarray, new: np.ndarray
) -> Callable[[Model], dict[str, float]]:
    """Returns a function that measures a model on batches of old and of new text.

    It gives the loss on each, and KL(pretrained ‖ model) on the old text, all in nats a token.
    """
    references = [_log_probabilities(pretrained, batch) for batch in old]

    def evaluate(model: Model) -> dict[str, float]:
        losses, divergences = [], []
        for batch, reference in zip(old, references, strict=True):
            predicted = _log_probabilities(model, batch)
            losses.append(float(_loss(predicted, batch)))
            divergences.append(float(_kl(predicted, reference)))
        return {
            "new_loss": fmean(float(_loss(_log_probabilities(model, x), x)) for x in new),
            "old_loss": fmean(losses),
            "old_kl": fmean(divergences),
        }

    return evaluate
