"""Measures what a model has learnt, and how far it has moved on text that it never saw."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from experiments.language.pretrained import Model
from experiments.language.texts import sample_batches
from experiments.language.training import divergence
from experiments.store import Results
from jaxcl.tuning import rows


@jax.jit
def _answer(model: Model, batch: rows.Rows) -> tuple[Array, Array]:
    logits = rows.logits(model, batch)
    is_wrong = logits.argmax(axis=-1) != jax.numpy.roll(batch.tokens, -1, axis=1)
    return rows.token_losses(logits, batch).sum(), is_wrong & batch.is_scored


def answers(model: Model, examples: Sequence[rows.Example]) -> Results:
    """Returns the loss on the completions, and the percentage that greedy decoding would write."""
    loss, mistakes = 0.0, []
    for batch in rows.batches(model, examples):
        total, is_wrong = _answer(model, batch)
        loss += float(total)
        starts = np.flatnonzero(batch.positions[batch.is_real] == 0)
        mistakes += np.logical_or.reduceat(np.asarray(is_wrong)[batch.is_real], starts).tolist()
    scored = sum(int(example.is_scored.sum()) for example in examples)
    return {"loss": loss / scored, "accuracy": 100 * (1 - float(np.mean(mistakes)))}


def drift(old: Model, new: Model, text: str, count: int) -> float:
    """Returns the mean KL(old ‖ new) on `count` tokens of a text, in windows of 128."""
    length = min(rows.SHORT, old.design.context)
    (windows,) = sample_batches(np.array(old.tokenizer.encode(text)), (1, count // length, length))
    batches = rows.batches(old, [rows.Example.of(window) for window in windows])
    values = [jax.jit(divergence)(old, new, batch) for batch in batches]
    return float(np.average(values, weights=[batch.is_scored.sum() for batch in batches]))
