"""Classifiers on the same features, each tuned on a fifth of its training examples.

Each takes training and test features, and returns the test labels that it predicts.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special

from experiments.classifier.settings import Split

# Takes training data, inputs and strengths of regularisation, and yields the labels under each.
_Fit = Callable[[Split, np.ndarray, Sequence[float]], Iterator[np.ndarray]]

_RANPAC_WIDTH = 10_000


def mean_recall(predicted: np.ndarray, labels: np.ndarray) -> float:
    """Returns the accuracy in percent, averaged over the classes."""
    return float(100 * np.mean(np.bincount(labels, predicted == labels) / np.bincount(labels)))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _one_hot(labels: np.ndarray) -> np.ndarray:
    return np.eye(labels.max() + 1, dtype=np.float32)[labels]


def _tuned(fit: _Fit, strengths: Sequence[float], train: Split, inputs: np.ndarray) -> np.ndarray:
    """Chooses a strength on every fifth example of each class, and fits all examples with it."""
    x, labels = _unit(train.inputs), train.labels
    is_held = (np.cumsum(_one_hot(labels), axis=0)[np.arange(len(labels)), labels] % 5) == 1
    attempts = fit(Split(x[~is_held], labels[~is_held]), x[is_held], strengths)
    best = strengths[int(np.argmax([mean_recall(one, labels[is_held]) for one in attempts]))]
    return next(fit(Split(x, labels), _unit(inputs), [best]))


def class_means(train: Split, inputs: np.ndarray) -> np.ndarray:
    """Takes the class whose mean has the highest cosine."""
    return (inputs @ _unit(_one_hot(train.labels).T @ _unit(train.inputs)).T).argmax(axis=1)


def ranpac(train: Split, inputs: np.ndarray) -> np.ndarray:
    """Ridge regression on random ReLU features (McDonnell et al., 2023), without its adapters."""
    shape = inputs.shape[1], _RANPAC_WIDTH
    projection = np.random.default_rng(0).standard_normal(shape, np.float32)

    def fit(train: Split, inputs: np.ndarray, strengths: Sequence[float]) -> Iterator[np.ndarray]:
        hidden, tested = (np.maximum(x @ projection, 0) for x in (train.inputs, inputs))
        targets, is_dual = _one_hot(train.labels), len(hidden) < _RANPAC_WIDTH
        gram = (hidden @ hidden.T if is_dual else hidden.T @ hidden).astype(np.float64)
        right = targets if is_dual else hidden.T @ targets
        for strength in strengths:
            factor = scipy.linalg.cho_factor(gram + strength * np.eye(len(gram)), overwrite_a=True)
            weights = scipy.linalg.cho_solve(factor, right)
            yield (tested @ (hidden.T @ weights if is_dual else weights)).argmax(axis=1)

    return _tuned(fit, [1e0, 1e1, 1e2, 1e3, 1e4, 1e5], train, inputs)


def logistic_regression(train: Split, inputs: np.ndarray) -> np.ndarray:
    """Fits a softmax to all examples at once, with each class weighted equally."""

    def fit(train: Split, inputs: np.ndarray, strengths: Sequence[float]) -> Iterator[np.ndarray]:
        centre, targets = train.inputs.mean(axis=0), _one_hot(train.labels)
        x, tested = (
            np.pad(v - centre, ((0, 0), (0, 1)), constant_values=1) for v in (train.inputs, inputs)
        )
        shares = (targets / targets.sum(axis=0) / targets.shape[1]).sum(axis=1, keepdims=True)
        shape = x.shape[1], targets.shape[1]

        def loss(flat: np.ndarray, strength: float) -> tuple[float, np.ndarray]:
            logs = scipy.special.log_softmax(x @ flat.reshape(shape).astype(np.float32), axis=1)
            value = -np.sum(shares * targets * logs, dtype=np.float64) + strength * flat @ flat / 2
            return value, (x.T @ (shares * (np.exp(logs) - targets))).ravel() + strength * flat

        weights = np.zeros(np.prod(shape))
        for strength in strengths:
            options = {"maxiter": 300, "gtol": 1e-7}
            weights = scipy.optimize.minimize(
                loss, weights, strength, "L-BFGS-B", True, options=options
            ).x
            yield (tested @ weights.reshape(shape)).argmax(axis=1)

    return _tuned(fit, [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7], train, inputs)


BASELINES = {
    "Class means": class_means,
    "RanPAC, frozen": ranpac,
    "Logistic regression, joint": logistic_regression,
}
