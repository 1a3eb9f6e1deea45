"""The data of each column of the table: CLINC150 (Larson et al., 2019) and CIFAR-100."""

import gzip
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcl import pretrained
from jaxcl._data.published.loading import load_dataset

TEXT_BACKBONE, IMAGE_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"


class Setting(NamedTuple):
    """A data set, cut to the first few examples of each class.

    Attributes:
        title: The column's heading.
        image_size: The resolution for CIFAR-100, or None for CLINC150.
        train: The training examples of even and of odd classes.
        test: The test examples of each class.
        from_features: Whether `learn` is given the backbone's features, so that it runs only once.
    """

    title: str
    image_size: int | None
    train: tuple[int, int]
    test: int
    from_features: bool = False


SETTINGS = {
    "clinc": Setting("CLINC150", None, (100, 100), 30),
    "clinc_uneven": Setting("uneven", None, (100, 3), 30),
    "cifar": Setting("CIFAR-100, 20 a class", 112, (20, 20), 10),
    "cifar_uneven": Setting("uneven", 112, (20, 3), 10),
    "cifar_all": Setting("CIFAR-100, all", 168, (500, 500), 100, from_features=True),
}


class Split(NamedTuple):
    """Texts or images (n, ...), and their class indices (n,)."""

    inputs: np.ndarray
    labels: np.ndarray


def read_clinc(text_dir: Path, split: str) -> Split:
    """Reads the "train", "val" or "test" requests. Classes are numbered in alphabetical order."""
    with gzip.open(text_dir / f"clinc150.{split}.jsonl.gz", "rt", encoding="utf-8") as file:
        texts, labels = zip(
            *((row["text"], row["label"]) for row in map(json.loads, file)), strict=True
        )
    return Split(np.array(texts), np.unique(labels, return_inverse=True)[1])


def _first(split: Split, counts: tuple[int, int]) -> Split:
    classes = np.unique(split.labels)
    rows = np.concatenate([np.flatnonzero(split.labels == c)[: counts[c % 2]] for c in classes])
    return Split(split.inputs[rows], split.labels[rows].astype(int))


def read_splits(setting: Setting, *, data_dir: Path, text_dir: Path) -> tuple[Split, Split]:
    """Returns the training and the test examples."""
    if setting.image_size:
        train, test = (Split(*part) for part in load_dataset("cifar100", data_dir)[:2])
    else:
        train, test = read_clinc(text_dir, "train"), read_clinc(text_dir, "test")
    return _first(train, setting.train), _first(test, (setting.test, setting.test))


def features_of(setting: Setting, split: Split, cache: Path) -> Split:
    """Replaces the inputs by the features that `jaxcl learn` makes, and keeps those in `cache`."""
    if not cache.exists():
        name = IMAGE_BACKBONE if setting.image_size else TEXT_BACKBONE
        model = pretrained.load(name, image_size=setting.image_size, crop=False, with_patches=True)
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache, model.embed(list(split.inputs)))
    return Split(np.load(cache), split.labels)
