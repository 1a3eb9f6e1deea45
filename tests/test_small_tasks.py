"""Small tasks get enough steps, a task near chance is reported, and a class has one logit."""

import csv
import warnings
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest
from scipy.special import softmax

from jaxcl import cli, runs
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.runs.results import read_results

pytestmark = pytest.mark.filterwarnings("error::jaxcl.errors.JaxclWarning")

SHARED_HEAD = ["--scenario=classes", "--config.protocol.spare_classes=2"]


def examples(*classes, count=40, signal=6):
    labels = np.repeat(classes, count)
    noise = np.random.default_rng(classes).normal(size=(len(labels), 20))
    return noise + signal * np.eye(20)[labels], labels


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(data, *flags, test=None):
    (x, y), (x_test, y_test) = data, test or data
    np.savez("a.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    Path("base.yaml").write_text("{dataset: a.npz, workdir: out, tasks: 1, method: gpm}")
    assert cli.main(["run", "--config=base.yaml", *flags]) == 0
    return read_results(Path("out"))


@pytest.mark.parametrize(
    ("count", "flags", "steps"), [(40, [], 300), (40, ["--epochs=5"], 25), (640, [], 360)]
)
def test_only_a_small_task_whose_epochs_are_not_given_gets_more_than_five(count, flags, steps):
    assert run(examples(0, 1, count=count), *flags)["steps"] == steps


@pytest.mark.parametrize("flags", [[], ["--epochs=5"]])
def test_a_few_examples_of_new_classes_are_learnt_by_default(flags):
    run(examples(0, 1), *SHARED_HEAD, *flags)
    x, y = examples(2, 3, count=8)
    assert np.mean(runs.load("out").learn(x, y).predict(x, task=None) == y) == 1
    with pytest.warns(JaxclWarning, match="Task 2 ended near chance: .* guessing gives 25.0%"):
        runs.load("out").learn(x, y, epochs=1)


def test_one_example_of_each_class_is_enough_for_a_new_head():
    run(examples(0, 1))
    x, y = examples(2, 3, 4, count=1)
    np.testing.assert_array_equal(runs.load("out").learn(x, y).predict(x, task=1), y)


@pytest.mark.parametrize(
    ("classes", "flags", "chance"),
    [
        ((0, 1), [], 50),
        ((0, 1), ["--scenario=permute"], 50),
        ((0, 1), ["--method=multitask"], 50),
        ((0, 0, 0, 1), [], 75),
    ],
)
def test_the_command_reports_a_task_that_ends_near_chance(classes, flags, chance, capsys):
    train, test = (examples(*order, count=200, signal=0) for order in (classes, classes[::-1]))
    warnings.filterwarnings("always", "Task 1 ended near chance")
    accuracy = run(train, *flags, test=test)["acc"]
    line = f"Task 1 ended near chance: {accuracy:.1f}% right, where guessing gives {chance}.0%."
    assert line in capsys.readouterr().err


@pytest.mark.parametrize("as_label", [int, str])
def test_a_class_that_is_learnt_twice_has_the_sum_of_its_probabilities(as_label):
    run(examples(0, 1))
    x, y = examples(1, 2)
    model = runs.load("out").learn(x, y.astype(as_label))
    assert list(map(str, model.all_classes)) == ["0", "1", "2"]
    apart = softmax(np.hstack([model.logits(x, task=task) for task in range(2)]), axis=1)
    expected = apart @ np.eye(3)[[0, 1, 1, 2]]
    np.testing.assert_allclose(softmax(model.logits(x, task=None), axis=1), expected, atol=1e-5)
    np.testing.assert_array_equal(model.predict(x, task=None).astype(int), expected.argmax(axis=1))

    model.save("both")
    np.save("x.npy", x)
    assert cli.main(["predict", "both", "x.npy", "--output=x.csv"]) == 0
    rows = list(csv.DictReader(Path("x.csv").read_text().splitlines()))
    shown = np.array([[row["label"], row["probability"]] for row in rows], float)
    np.testing.assert_allclose(shown.T, [expected.argmax(axis=1), expected.max(axis=1)], atol=1e-5)


def standardizing():
    return nn.Sequential([nn.Dense(8), lambda x: nn.standardize(x, axis=0)])


def test_a_network_that_normalises_by_its_batch_refuses_a_small_one():
    run(examples(0, 1), "--method=finetune", f"--network={__name__}:standardizing")
    model = runs.load("out", network=standardizing)
    x, _ = examples(0, 1)
    assert len(model.predict(x[:64], task=0)) == 64
    with pytest.raises(InputError, match="at least 64 examples at once, not 63"):
        model.predict(x[:63], task=0)
