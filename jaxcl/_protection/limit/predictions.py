"""Reads a model's outputs as predictions, finds the padding among them, and refuses all else."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcl._protection.limit.likelihoods import LIKELIHOODS, MASKED
from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.padding import MaskFn, TokenMask, follow_masks
from jaxcl._tracing.program import Operand, Operation, Program, trace_program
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
        evidence: (heads,), their `evidence_of_probabilities`.
    """

    outputs: list[Array]
    masks: list[Array]
    evidence: Array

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
    return Predictions(outputs, masks, evidence_of_probabilities(outputs, masks))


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
        if all(mask is None for mask in spread):
            _check_no_mask_lost(last, masks)
        known = [jnp.ones(shape, bool), *(mask for mask in spread if mask is not None)]
        found.append(jnp.all(jnp.stack(known), axis=0))
    return found


def _check_no_mask_lost(last: Operation, masks: Sequence[TokenMask]) -> None:
    """Raises if an output that no mask reaches seems to have a prediction for each token."""
    shape = last.result_type().shape
    for mask in (mask for mask in masks if mask.is_real.size > len(mask.is_real)):
        if mask.spread(Operand((last,), 0), range(len(shape)), shape) is not None:
            raise InputError(
                f"The last axis of an output of shape {shape} is that of the tokens, but would be "
                "read as classes, and padding would count. Return output[..., None]."
            )
        if 2 * math.prod(shape[:-1]) > mask.is_real.size:
            raise InputError(
                f"input_mask cannot be followed to an output of shape {shape}, so padding would "
                "dilute its divergence. Fixed slices keep a mask, but joining or padding sequences "
                "does not, so do that before apply_fn. If the predictions are for another input, "
                "such as a decoder's, give that input a mask too."
            )


def evidence_of_probabilities(outputs: Sequence[Array], masks: Sequence[Array]) -> Array:
    """Counts each output's values in (0, 1], or gives −∞ if it has others. Batches add up."""

    def count(output: Array, is_real: Array) -> Array:
        values = jnp.where(is_real[..., None] & (output > MASKED), output, 0)
        sums_to_one = jnp.all(jnp.abs(jnp.sum(values, axis=-1) - 1) < 1e-2, where=is_real)
        inside = jnp.sum(values > 0, dtype=jnp.float32) * jnp.where(sums_to_one, _ENOUGH_OUTPUTS, 1)
        return jnp.where(jnp.all((values >= 0) & (values <= 1)), inside, -jnp.inf)

    return jnp.stack(list(map(count, outputs, masks)))


@eager_check
def check_logits(evidence: ArrayLike, likelihood: str | None) -> None:
    """Raises if the evidence of all batches shows that probabilities are read as logits."""
    if likelihood != "gaussian" and np.max(evidence) >= _ENOUGH_OUTPUTS:
        raise InputError(
            "An output of apply_fn looks like probabilities, since it lies between 0 and 1. Read "
            "as logits, they would hide most of the forgetting. Return the logits, before the "
            "softmax or the sigmoid."
        )
