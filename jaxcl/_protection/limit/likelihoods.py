"""Reads a model's outputs as predictive distributions, and finds which of them are padding."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.padding import TokenMask
from jaxcl._tracing.program import Operand, Program
from jaxcl.errors import InputError


class Likelihood(NamedTuple):
    """A family of distributions, each given by the last axis of a model's output.

    Attributes:
        score: `(outputs, signs) -> gradient`. For random signs ±1, it has the mean and covariance
            of the log-likelihood's gradient under labels drawn from the predictions. Labels would
            be noisier, because a confident model rarely draws one that has a gradient.
        kl: `(old, new) -> KL(old ‖ new)`, without the last axis.
    """

    score: Callable[[Array, Array], Array]
    kl: Callable[[Array, Array], Array]


def _categorical_score(logits: Array, signs: Array) -> Array:
    roots = jnp.exp(jax.nn.log_softmax(logits) / 2)
    return roots * (signs - roots * jnp.sum(roots * signs, axis=-1, keepdims=True))


def _categorical_kl(old: Array, new: Array) -> Array:
    old, new = jax.nn.log_softmax(old), jax.nn.log_softmax(new)
    # A masked class has the logit −∞, and adds nothing.
    return jnp.sum(jnp.where(jnp.isneginf(old), 0, jnp.exp(old) * (old - new)), axis=-1)


def _bernoulli_score(logits: Array, signs: Array) -> Array:
    return signs * jnp.sqrt(jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits))


def _bernoulli_kl(old: Array, new: Array) -> Array:
    pairs = (jnp.stack([logits, jnp.zeros_like(logits)], axis=-1) for logits in (old, new))
    return jnp.sum(_categorical_kl(*pairs), axis=-1)


LIKELIHOODS: Mapping[str, Likelihood] = {
    "categorical": Likelihood(_categorical_score, _categorical_kl),
    "bernoulli": Likelihood(_bernoulli_score, _bernoulli_kl),
    "gaussian": Likelihood(
        lambda means, signs: signs, lambda old, new: jnp.sum((new - old) ** 2, axis=-1) / 2
    ),
}


def with_predictions(apply_fn: ApplyFn, likelihood: str) -> ApplyFn:
    """Returns the model with a list of float32 arrays (..., classes) as its outputs."""

    def prediction(output: Array) -> Array:
        output = jnp.atleast_1d(output)
        if not jnp.issubdtype(output.dtype, jnp.floating):
            raise TypeError(
                f"apply_fn must return only logits or means, but one output is {output.dtype}."
            )
        if likelihood != "categorical":
            output = output[:, None] if output.ndim == 1 else output
        elif output.ndim == 1 or output.shape[-1] == 1:
            raise InputError(
                "Categorical logits have the shape (..., classes), with a batch axis and at least "
                f"two classes, but an output has the shape {output.shape}. For a single logit pass "
                "likelihood='bernoulli', and for regression 'gaussian'."
            )
        # Masks are tracked up to the operands of operations, so each output needs a last one.
        return jnp.copy(output.astype(jnp.float32))

    return lambda params, inputs: list(map(prediction, jax.tree.leaves(apply_fn(params, inputs))))


def real_predictions(program: Program, masks: Sequence[TokenMask]) -> list[Array]:
    """Returns a mask of the predictions that are not padding, for each output of the program.

    The program must be traced from `with_predictions`. Where a mask is lost, all predictions count.
    """
    producers = {slot: step for step in program.operations for slot in step.results}
    found = []
    for last in (producers[slot] for slot in program.outputs):
        shape = last.result_type().shape[:-1]
        is_real = jnp.ones(shape, bool)
        for mask in masks:
            spread = mask.spread(Operand((last,), 0), range(len(shape)), shape)
            is_real &= True if spread is None else spread
        found.append(is_real)
    return found
