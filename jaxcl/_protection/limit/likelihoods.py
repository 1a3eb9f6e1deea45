"""The distributions as which a model's outputs can be read."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# The Fisher matrix is taken at predictions with this share spread evenly. A class that is
# improbable on old inputs would otherwise have no curvature, and its logit could overtake the rest.
_SMOOTHING = 0.1
# Among thousands of classes, that share is too little. So the rise of any one logit by d costs at
# least half of this times d², which stops it at 4.5 under a limit of 0.1.
_LEAST_CURVATURE = 0.01
# A logit below this has been masked out of the softmax.
MASKED = -1e6


class Likelihood(NamedTuple):
    """A family of distributions, each given by the last axis of a model's output.

    Attributes:
        score: `(outputs, signs) -> gradient`. For random signs ±1, it has the mean and covariance
            of the log-likelihood's gradient under labels drawn from the smoothed predictions.
            Labels would be noisier, because a confident model rarely draws one that has a gradient.
        kl: `(old, new) -> KL(old ‖ new)`, without the last axis. `new` may have further classes at
            its end. They count only in a softmax, by the probability that they take.
    """

    score: Callable[[Array, Array], Array]
    kl: Callable[[Array, Array], Array]


def _categorical_score(logits: Array, signs: Array) -> Array:
    uniform = jax.nn.softmax(jnp.where(logits > MASKED, 0, MASKED).astype(logits.dtype))
    roots = jnp.sqrt((1 - _SMOOTHING) * jax.nn.softmax(logits) + _SMOOTHING * uniform)
    return roots * (signs - roots * jnp.sum(roots * signs, axis=-1, keepdims=True))


def missing_curvature(classes: int, depth: Array) -> Array:
    """Returns what each logit of a softmax lacks of the least curvature, before the factor L."""
    return jnp.maximum(_LEAST_CURVATURE / depth - _SMOOTHING / classes, 0).astype(jnp.float32)


def _categorical_kl(old: Array, new: Array) -> Array:
    old, new = jax.nn.log_softmax(old), jax.nn.log_softmax(new)[..., : old.shape[-1]]
    # A masked class has the logit −∞, and adds nothing.
    return jnp.sum(jnp.where(jnp.isneginf(old), 0, jnp.exp(old) * (old - new)), axis=-1)


def _bernoulli_score(logits: Array, signs: Array) -> Array:
    smoothed = (1 - _SMOOTHING) * jax.nn.sigmoid(logits) + _SMOOTHING / 2
    return signs * jnp.sqrt(smoothed * (1 - smoothed))


def _bernoulli_kl(old: Array, new: Array) -> Array:
    new = new[..., : old.shape[-1]]
    pairs = (jnp.stack([logits, jnp.zeros_like(logits)], axis=-1) for logits in (old, new))
    return jnp.sum(_categorical_kl(*pairs), axis=-1)


def _gaussian_kl(old: Array, new: Array) -> Array:
    return jnp.sum((new[..., : old.shape[-1]] - old) ** 2, axis=-1) / 2


LIKELIHOODS: Mapping[str, Likelihood] = {
    "categorical": Likelihood(_categorical_score, _categorical_kl),
    "bernoulli": Likelihood(_bernoulli_score, _bernoulli_kl),
    "gaussian": Likelihood(lambda means, signs: signs, _gaussian_kl),
}
