"""Learns each data set in ten calls of `learn`, and scores the baselines on the same features.

    python -m experiments.classifier.accuracy --data_dir=DIR --text_dir=DIR

Settings that --results holds already are not repeated.
"""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

from experiments.classifier.baselines import BASELINES, mean_recall
from experiments.classifier.settings import SETTINGS, Split, features_of, read_splits
from experiments.classifier.show import accuracy_table, stored
from experiments.store import Results, read_json, write_json
from jaxcl import classifier

_CALLS = 10


def learn_in_parts(train: Split, test: Split, *, image_size: int | None) -> Results:
    """Adds a tenth of the classes in each call, in a random order, and then evaluates."""
    classes = np.random.default_rng(0).permutation(np.unique(train.labels))
    with tempfile.TemporaryDirectory() as folder:
        estimates = []
        for part in np.array_split(classes, _CALLS):
            rows = np.isin(train.labels, part)
            data = train.inputs[rows], train.labels[rows]
            estimate = classifier.learn(folder, data, image_size=image_size).estimate
            estimates.append(estimate and estimate.accuracy)
        scores = classifier.evaluate(classifier.load(folder), tuple(test))  # type: ignore[arg-type]
    accuracy = 100 * float(np.mean(list(scores.recalls.values())))
    return {
        "accuracy": accuracy,
        "calibration_error": scores.calibration_error,
        "estimates": estimates,
    }


def measure(name: str, *, data_dir: Path, text_dir: Path, workdir: Path) -> Results:
    """Runs `learn` and the baselines on one setting."""
    setting = SETTINGS[name]
    train, test = read_splits(setting, data_dir=data_dir, text_dir=text_dir)
    known = features_of(setting, train, workdir / f"{name}-train.npy")
    tested = features_of(setting, test, workdir / f"{name.removesuffix('_uneven')}-test.npy")
    if setting.from_features:
        ours = learn_in_parts(known, tested, image_size=None)
    else:
        ours = learn_in_parts(train, test, image_size=setting.image_size)
    if not (baselines := read_json(path := workdir / f"{name}-baselines.json")):
        predicted = {k: fit(known, tested.inputs) for k, fit in BASELINES.items()}
        baselines = {k: mean_recall(labels, test.labels) for k, labels in predicted.items()}
        write_json(path, baselines)
    return {**ours, "baselines": baselines}


def main(argv: Sequence[str]) -> None:
    """Runs what is missing, and prints the table."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    values = flags.FLAGS
    folders = {name: Path(getattr(values, name)) for name in ("data_dir", "text_dir", "workdir")}
    for name in values.settings:
        stored(Path(values.results), name).read_or_train(
            functools.partial(measure, name, **folders)
        )
    print(accuracy_table(Path(values.results)).markdown())


if __name__ == "__main__":
    flags.DEFINE_string("data_dir", "data", "The folder with CIFAR-100.")
    flags.DEFINE_string("text_dir", "data/text", "The folder with clinc150.*.jsonl.gz.")
    flags.DEFINE_string(
        "workdir", "runs/classifier", "The folder for features and the baselines' scores."
    )
    flags.DEFINE_string("results", "runs/classifier", "The folder for the results.")
    flags.DEFINE_multi_enum("settings", list(SETTINGS), list(SETTINGS), "The columns to run.")
    app.run(main)
