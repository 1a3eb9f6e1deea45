"""Cross-validates new examples, for an estimate of accuracy and for the softmax's temperature.

A model keeps no examples on which to fit a temperature later. It keeps their summed loss at each
temperature of a grid instead, and those sums add like the head's own.
"""

from typing import NamedTuple

import numpy as np
import scipy.special

from jaxcl import head as heads

# The factors on the logits that are tried, as logarithms. They are part of the stored format.
LOG_FACTORS = np.linspace(-3, 3, 121)

_FOLDS = 5
# The head is about calibrated already, so a few examples must not move it far.
_PRIOR_DEVIATION = 0.25


class Estimate(NamedTuple):
    """The accuracy on new examples that were held out in turn, with all classes competing.

    Attributes:
        accuracy: The share that are right, as a mean over their classes.
        interval: Its 95% confidence interval, with two successes and two failures added.
        classes: The number of classes in that mean. One with a single example is not.
    """

    accuracy: float
    interval: tuple[float, float]
    classes: int


def _estimate(right: np.ndarray, scored: np.ndarray) -> Estimate:
    smoothed = (right + 2 / len(right)) / (sizes := scored + 4 / len(right))
    margin = 2 * np.sqrt(np.sum(smoothed * (1 - smoothed) / sizes)) / len(right)
    low, high = np.clip(smoothed.mean() + np.array([-margin, margin]), 0, 1).tolist()
    return Estimate(float(np.mean(right / scored)), (low, high), len(right))


def probabilities(logits: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Returns the softmax of logits (n, classes), at the temperature that `losses` favours."""
    best = np.argmin(losses + (LOG_FACTORS / _PRIOR_DEVIATION) ** 2 / 2)
    return scipy.special.softmax(np.exp(LOG_FACTORS[best]) * logits.astype(np.float64), axis=1)


def cross_validate(
    rest: heads.Head, features: np.ndarray, labels: np.ndarray
) -> tuple[Estimate | None, np.ndarray]:
    """Scores each example with a head of `rest` and of the other folds' examples.

    Returns their accuracy if any could be scored, and their summed loss at each temperature.
    """
    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS  # Spreads each class evenly.
    (right, scored), losses = np.zeros((2, len(rest.counts))), np.zeros(len(LOG_FACTORS))
    for fold in np.unique(folds):
        trained = heads.add(rest, features, np.where(folds == fold, -1, labels))
        is_known = np.asarray(trained.counts) > 0
        if is_known.sum() > 1 and (is_held := (folds == fold) & is_known[labels]).any():
            rows = np.resize(np.flatnonzero(is_held), -(-len(labels) // _FOLDS))  # One shape.
            logits = np.asarray(heads.score(trained, features[rows]), np.float64)[: is_held.sum()]
            own = np.take_along_axis(logits, labels[is_held, None], axis=1)
            np.add.at(scored, labels[is_held], 1)
            np.add.at(right, labels[is_held], logits.argmax(axis=1) == labels[is_held])
            margins = (logits - own)[:, is_known]
            losses += [scipy.special.logsumexp(f * margins, 1).sum() for f in np.exp(LOG_FACTORS)]
    return _estimate(right[scored > 0], scored[scored > 0]) if scored.any() else None, losses
