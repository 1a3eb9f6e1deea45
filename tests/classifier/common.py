import csv
from pathlib import Path

import numpy as np

from tests.made_up import save_image

COLOURS = {"blue": (20, 20, 220), "green": (20, 220, 20), "red": (220, 20, 20)}
REQUESTS = [("cat cat", "cats"), ("cat", "cats"), ("dog dog", "dogs"), ("dog", "dogs")]


def write_photos(root, names=COLOURS, *, count=6, seed=0):
    rng = np.random.default_rng(seed)
    for name in names:
        for index in range(count):
            image = COLOURS[name] + rng.integers(-20, 20, (16, 20, 3))
            save_image(Path(root, name, f"{index}.png"), image.astype(np.uint8))
    return root


def write_table(path, rows, header=("text", "label")):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def vectors(names="abc", *, count=20, seed=0, noise=0.2):
    """Class "a" lies along the first axis, and so on."""
    labels = np.repeat(list(names), count)
    centres = np.eye(5)[[ord(label) - ord("a") for label in labels]]
    return centres + noise * np.random.default_rng(seed).normal(size=centres.shape), labels
