"""Loads a finished run, teaches it one more task, and saves the result."""

import numpy as np

from jaxcl import cli, runs


def examples(*classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Feature vectors and labels of two classes."""
    labels = np.repeat(classes, 100)
    return np.random.default_rng(0).normal(size=(200, 20)) + 6 * np.eye(20)[labels], labels


x, y = examples(0, 1)
np.savez("first.npz", x=x, y=y)
cli.main(["run", "--dataset=first.npz", "--tasks=1", "--method=gpm", "--workdir=first"])

model = runs.load("first").learn(*examples(5, 7))  # One more task, with a head of its own.
model.save("both")

model = runs.load("both")
assert model.classes == ((0, 1), (5, 7))
assert np.mean(model.predict(x, task=0) == y) > 0.95
