"""Compares a tuned model with the one that it came from."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl.pretrained import LanguageModel
from jaxcl.tuning import rows
from jaxcl.tuning.kept import Kept
from jaxcl.tuning.rows import Example

_CHANGES = 10


@dataclasses.dataclass(frozen=True)
class Drift:
    """How far the predictions on one kind of kept text have moved, in nats for each token.

    Attributes:
        name: Such as "own text", "own answers", "tune 1", or a file's name.
        max_kl: Its limit.
        probe_kl: The KL divergence on its probe, which training held within the limit.
        fresh_kl: That on other examples, or on other continuations of a small file's prompts. It is
            None if there are neither.
    """

    name: str
    max_kl: float
    probe_kl: float
    fresh_kl: float | None


@dataclasses.dataclass(frozen=True)
class Change:
    """The prediction that moved most in one kept input.

    Attributes:
        kl: Its KL divergence.
        text: The input up to there.
        old: The token that was likeliest to follow, and its probability.
        new: Those of the tuned model.
    """

    kl: float
    text: str
    old: tuple[str, float]
    new: tuple[str, float]


@dataclasses.dataclass(frozen=True)
class Report:
    """What a tune has changed. It is saved as `OUTPUT.report.json`.

    The folder may be published, so its own `jaxcl_report.json` has no `changes`.

    Attributes:
        steps: The number of steps.
        examples: The number of examples that were trained on. A text counts for each window.
        held_out: The number that were held out.
        train_loss: The loss on some of the former, before and after, in nats for each token.
        held_out_loss: That on the latter, if there are any.
        drifts: The change on each kind of kept text.
        changes: The ten kept inputs that changed most.
    """

    steps: int
    examples: int
    held_out: int
    train_loss: tuple[float, float] | None
    held_out_loss: tuple[float, float] | None
    drifts: list[Drift]
    changes: list[Change]


class _Comparison(NamedTuple):
    """Figures for each token. All but the first have a last axis for the old and the new model."""

    kl: np.ndarray
    loss: np.ndarray
    likeliest: np.ndarray
    probability: np.ndarray


@jax.jit
def _compare_batch(models: Sequence[LanguageModel], batch: rows.Rows) -> tuple[Array, ...]:
    with jax.default_matmul_precision("highest"):
        old, new = (jax.nn.log_softmax(rows.logits(model, batch)) for model in models)
    kl = optax.losses.kl_divergence_with_log_targets(new, old) * batch.is_scored
    each = [(rows.token_losses(x, batch), x.argmax(-1), jnp.exp(x.max(-1))) for x in (old, new)]
    return kl, *(jnp.stack(pair, axis=-1) for pair in zip(*each, strict=True))


def _compare(models: Sequence[LanguageModel], examples: Sequence[Example]) -> Iterator[_Comparison]:
    """Yields each example's figures."""
    for batch in rows.batches(models[0], examples):
        starts = np.flatnonzero(batch.positions[batch.is_real] == 0)[1:]
        figures = (np.asarray(x)[batch.is_real] for x in _compare_batch(models, batch))
        yield from map(_Comparison, *(np.split(x, starts) for x in figures))


def _scored(examples: Sequence[Example]) -> int:
    return sum(int(example.is_scored.sum()) for example in examples)


def losses(
    models: Sequence[LanguageModel], examples: Sequence[Example]
) -> tuple[float, float] | None:
    """Returns the old and the new model's loss, or None if there is no example."""
    if not examples:
        return None
    totals = np.concatenate([one.loss for one in _compare(models, examples)]).sum(axis=0)
    return float(totals[0] / _scored(examples)), float(totals[1] / _scored(examples))


def drifts(
    models: Sequence[LanguageModel],
    samples: Sequence[tuple[str, Kept]],
    limits: Sequence[float],
    measured: Sequence[float],
) -> tuple[list[Drift], list[Change]]:
    """Measures the fresh examples of each source, and finds the inputs that changed most."""
    found, changes, decode = [], {}, models[0].tokenizer.decode
    for (name, kept), limit, probe_kl in zip(samples, limits, measured, strict=True):
        probed = {example.tokens.tobytes() for example in kept.probe}
        fresh = [example for example in kept.fresh if example.tokens.tobytes() not in probed]
        examples, totals = [*fresh, *kept.probe], []
        for example, one in zip(examples, _compare(models, examples), strict=True):
            totals.append(float(one.kl.sum()))
            worst = one.kl.argmax()
            tokens = [decode([token]) for token in one.likeliest[worst]]
            old, new = zip(tokens, one.probability[worst].tolist(), strict=True)
            text = decode(example.tokens[: worst + 1])
            changes[text] = Change(float(one.kl[worst]), text, old, new)
        fresh_kl = sum(totals[: len(fresh)]) / _scored(fresh) if fresh else None
        found.append(Drift(name, limit, probe_kl, fresh_kl))
    return found, sorted(changes.values(), key=lambda change: -change.kl)[:_CHANGES]
