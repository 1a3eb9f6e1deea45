"""Reads a model's outputs as predictions, finds the padding among them, and refuses all else."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcl._protection.limit.likelihoods import LIKELIHOODS, MASKED
from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.padding import MaskFn, TokenMask, follow_masks
from jaxcl._tracing.program import Operand, Program, trace_program
from jaxcl._tracing.rewrites import at_full_precision
from jaxcl._tracing.topology import hidden_outputs
from jaxcl._tracing.traceable import restore_static_leaves
from jaxcl._utils.eager import eager_check
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError

# Fewer logits than this may all lie between 0 and 1 by chance.
_ENOUGH_OUTPUTS = 16
_ONLY_PREDICTIONS = "Let apply_fn return the logits or means alone."


class Predictions(NamedTuple):
    """A model's predictions on one batch.

    Attributes:
        outputs: Each head's logits or means (examples, ..., classes).
        masks: For each head, (examples, ...), which predictions are not padding.
        are_probabilities: Whether an output looks like the result of a softmax or a sigmoid.
    """

    outputs: list[Array]
    masks: list[Array]
    are_probabilities: Array

    def divergences(self, later: Sequence[Array], likelihood: str) -> tuple[Array, Array]:
        """Returns each example's summed KL(these ‖ later), and its number of predictions."""
        totals, counts = [], []
        for old, new, is_real in zip(self.outputs, later, self.masks, strict=True):
            kl, axes = LIKELIHOODS[likelihood].kl(old, new), range(1, is_real.ndim)
            totals.append(jnp.sum(jnp.where(is_real, kl, 0), axes))
            counts.append(jnp.sum(is_real, axes, jnp.float32))
        return sum(totals[1:], totals[0]), sum(counts[1:], counts[0])


def read_predictions(
    predict: ApplyFn, params: PyTree, inputs: PyTree, input_mask: MaskFn | None
) -> Predictions:
    """Runs a `traceable_model` `with_predictions` on one batch."""
    program, _ = trace_program(predict, params, inputs)
    given = input_mask and input_mask(restore_static_leaves(inputs))
    masks = real_predictions(program, follow_masks(program, params, inputs, given))
    outputs = at_full_precision(lambda: predict(params, inputs))
    return Predictions(outputs, masks, looks_like_probabilities(outputs, masks))


def with_predictions(apply_fn: ApplyFn, likelihood: str | None) -> ApplyFn:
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
    """Returns for each output of a program `with_predictions` a mask of what is not padding.

    Raises:
        InputError: If the mean over all predictions would include hidden states or padding.
    """
    producers = {slot: step for step in program.operations for slot in step.results}
    lasts = [producers[slot] for slot in program.outputs]
    shapes = [last.result_type().shape for last in lasts]
    if hidden := [shapes[index] for index in hidden_outputs(program)]:
        raise InputError(
            f"The outputs of shapes {hidden} are hidden states, and not predictions, so they would "
            f"dilute the divergence. {_ONLY_PREDICTIONS}"
        )
    if len({shape[:-1] for shape in shapes}) > 1:
        raise InputError(
            f"The outputs of shapes {shapes} hold different numbers of predictions, so one would "
            f"dilute the divergence of another. {_ONLY_PREDICTIONS} If they are heads of different "
            "kinds, collect each by itself, with previous=."
        )
    found = []
    for last, (*shape, _) in zip(lasts, shapes, strict=True):
        spread = [mask.spread(Operand((last,), 0), range(len(shape)), shape) for mask in masks]
        _check_mask_kept(shape, masks, spread)
        known = [jnp.ones(shape, bool), *(mask for mask in spread if mask is not None)]
        found.append(jnp.all(jnp.stack(known), axis=0))
    return found


def _check_mask_kept(
    shape: Sequence[int], masks: Sequence[TokenMask], spread: Sequence[Array | None]
) -> None:
    """Raises if there is about one prediction for each token, but no mask reaches them."""
    tokens = [mask.is_real.size for mask in masks if mask.is_real.size > len(mask.is_real)]
    is_per_token = any(2 * math.prod(shape) > count for count in tokens)
    if is_per_token and all(mask is None for mask in spread):
        raise InputError(
            f"input_mask cannot be followed to the predictions, of shape {tuple(shape)}, so "
            "padding would dilute their divergence. Slices keep a mask, but joining or padding "
            "sequences does not. Do that before the batch is passed to apply_fn."
        )


def looks_like_probabilities(outputs: Sequence[Array], masks: Sequence[Array]) -> Array:
    """Returns whether any output seems to have been through a softmax or a sigmoid."""

    def looks_so(output: Array, is_real: Array) -> Array:
        values = jnp.where(is_real[..., None] & (output > MASKED), output, 0)
        sums_to_one = jnp.all(jnp.abs(jnp.sum(values, axis=-1) - 1) < 1e-2, where=is_real)
        is_telling = sums_to_one | (jnp.sum(values > 0) >= _ENOUGH_OUTPUTS)
        return is_telling & jnp.all((values >= 0) & (values <= 1))

    return jnp.any(jnp.stack(list(map(looks_so, outputs, masks))))


@eager_check
def check_logits(are_probabilities: ArrayLike, likelihood: str | None) -> None:
    """Raises if outputs that are read as logits have looked like probabilities in every batch."""
    if are_probabilities and likelihood != "gaussian":
        raise InputError(
            "An output of apply_fn looks like probabilities, since it lies between 0 and 1. Read "
            "as logits, they would hide most of the forgetting. Return the logits, before the "
            "softmax or the sigmoid."
        )
