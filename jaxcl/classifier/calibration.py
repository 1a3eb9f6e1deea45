"""Cross-validates new examples, for an estimate of accuracy and for the softmax's temperature.

A model keeps no examples on which to fit a temperature later. It keeps their summed loss at each
temperature of a grid instead, and those sums add like the head's own.
"""

import numpy as np
import scipy.special

from jaxcl import head as heads

# The factors on the logits that are tried, as logarithms. They are part of the stored format.
LOG_FACTORS = np.linspace(-3, 3, 121)

_FOLDS = 5
# The head is about calibrated already, so a few examples must not move it far.
_PRIOR_DEVIATION = 0.25


def probabilities(logits: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Returns the softmax of logits (n, classes), at the temperature that `losses` favours."""
    best = np.argmin(losses + (LOG_FACTORS / _PRIOR_DEVIATION) ** 2 / 2)
    return scipy.special.softmax(np.exp(LOG_FACTORS[best]) * logits.astype(np.float64), axis=1)


def cross_validate(
    rest: heads.Head, features: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scores each example with a head of `rest` and of the other folds' examples.

    Returns:
        The labels of the examples that could be scored, which are those whose class has another
        example and a rival; whether each was right; and their summed loss at each temperature.
    """
    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS  # Spreads each class evenly.
    scored, are_right, losses = [labels[:0]], [np.zeros(0, bool)], np.zeros(len(LOG_FACTORS))
    for fold in np.unique(folds):
        trained = heads.add(rest, features, np.where(folds == fold, -1, labels))
        is_known = np.asarray(trained.counts) > 0
        if is_known.sum() > 1 and (is_held := (folds == fold) & is_known[labels]).any():
            rows = np.resize(np.flatnonzero(is_held), -(-len(labels) // _FOLDS))  # One shape.
            logits = np.asarray(heads.score(trained, features[rows]), np.float64)[: is_held.sum()]
            own = np.take_along_axis(logits, labels[is_held, None], axis=1)
            scored.append(labels[is_held])
            are_right.append(logits.argmax(axis=1) == labels[is_held])
            margins = (logits - own)[:, is_known]
            losses += [scipy.special.logsumexp(f * margins, 1).sum() for f in np.exp(LOG_FACTORS)]
    return np.concatenate(scored), np.concatenate(are_right), losses
