"""Masked entries and missing labels are refused, and a class that only looks missing is named."""

import decimal
import warnings

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import cli, runs
from jaxcl._networks.layers import cross_entropy
from jaxcl.benchmarks import make_dataset, read_dataset
from jaxcl.errors import DataWarning, InputError
from jaxcl.methods.base import Task
from jaxcl.methods.controls import finetune
from jaxcl.training.loop import learn_tasks
from jaxcl.training.schedule import Schedule
from jaxcl.training.task_data import TaskData
from tests.made_up import save_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = np.random.default_rng(0).integers(0, 256, (12, 4, 4), np.uint8)
LABELS = np.arange(12) % 3
MASKED_X = np.ma.masked_greater(X, 200)
MASKED_LABELS = np.ma.masked_equal(LABELS, 1)
MASKED_TEXT = np.ma.array(LABELS.astype(str), mask=LABELS == 1)
MASKED_ONE_HOT = np.ma.array(np.eye(3)[LABELS], mask=np.eye(12, 3))


class NA:
    """Like `pandas.NA`, it has no truth value."""

    def __repr__(self):
        return "<NA>"

    def __bool__(self):
        raise TypeError


def objects(items):
    return np.fromiter(items, object)


def with_second(label, first="a", third="b"):
    return [(first, label, third)[index] for index in LABELS]


def assert_refused(role, values, cause):
    for name in (f"{role}_train", f"{role}_test"):
        arrays = {"x_train": X, "y_train": LABELS, "x_test": X, "y_test": LABELS}
        with pytest.raises(InputError, match=name + cause):
            make_dataset(**arrays | {name: values})


@pytest.mark.parametrize(
    ("role", "values"),
    [
        ("x", MASKED_X),
        ("x", np.ma.masked_invalid(np.where(X > 200, np.nan, X))),
        ("x", list(MASKED_X)),
        ("x", (*X[1:], MASKED_X[0])),
        ("x", [list(image) for image in MASKED_X]),
        ("x", [list(image.ravel()) for image in MASKED_X]),
        ("y", MASKED_LABELS),
        ("y", list(MASKED_LABELS)),
        ("y", MASKED_TEXT),
        ("y", list(MASKED_TEXT)),
        ("y", objects(MASKED_TEXT)),
        ("y", list(MASKED_ONE_HOT)),
        ("y", objects(MASKED_ONE_HOT)),
    ],
)
def test_masked_entries_are_refused(role, values):
    assert_refused(role, values, " has masked entries.* Remove those examples, or fill them in")


def test_a_mask_that_hides_nothing_changes_nothing():
    found = make_dataset(np.ma.array(X), np.ma.masked_equal(LABELS, 7))
    assert found.fingerprint == make_dataset(X, LABELS).fingerprint


@pytest.mark.parametrize("missing", [np.nan, None, NA(), np.datetime64("NaT")], ids=str)
@pytest.mark.parametrize("others", [(0, 2), ("a", "b")], ids=["numbers", "text"])
@pytest.mark.parametrize("kind", [list, objects, lambda y: objects(y).astype(str)])
def test_a_missing_label_is_refused_as_a_value_and_as_text(missing, others, kind):
    labels = kind(with_second(missing, *others))
    assert_refused("y", labels, rf"\[1\] is '?{missing}'?: a missing label.* Remove or label")


@pytest.mark.parametrize(
    "labels",
    [
        np.float32(with_second(np.nan, 0, 2))[:, None],
        np.array(with_second([np.nan, np.nan], [1, 0], [0, 1])),
        objects(with_second([None, 1], [1, 0], [0, 1])),
        np.array(with_second("NaT", "2020", "2021"), "datetime64[Y]"),
        np.array(with_second(None), np.dtypes.StringDType(na_object=None)),
        np.array(with_second(b"<NA>", b"a", b"b")),
        with_second(decimal.Decimal("NaN")),
        MASKED_LABELS.tolist(),
    ],
)
def test_a_missing_label_is_refused_in_any_layout_and_dtype(labels):
    assert_refused("y", labels, r"\[1(, 0)?\] is .*: a missing label")


@pytest.mark.parametrize("text", ["", "nan", "NaN", "None", "<NA>", "NaT"])
def test_a_file_with_a_missing_label_is_named(text, tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=with_second(text))
    with pytest.raises(InputError, match=rf"a.npz: y_train\[1\] is '{text}': .* class, rename it"):
        read_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize("text", ["none", "NA", "n/a", "NULL", "NAN", "--", " ", " nan"])
def test_text_that_may_name_a_class_is_read_with_a_warning(text):
    with pytest.warns(DataWarning, match=rf"y_train\[1\] is '{text}', which is read as a class"):
        assert text in make_dataset(X, with_second(text)).classes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A stored model whose classes came from folders, and are called "nan" and "None"."""
    root = tmp_path_factory.mktemp("folders")
    for index, image in enumerate(X):
        save_image(root / "set" / ("nan", "None")[index % 2] / f"{index}.png", image)
    with pytest.warns(DataWarning, match="is '(nan|None)', which is read as a class"):
        assert read_dataset(root / "set").classes == ("nan", "None")
    flags = ["--tasks=1", "--epochs=1", "--method=finetune", "--config.protocol.width=2"]
    flags += [f"--dataset={root / 'set'}", f"--workdir={root / 'run'}"]
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        warnings.filterwarnings("ignore", "Task 1 ended near chance")  # The images are noise.
        assert cli.main(["run", *flags]) == 0
    return runs.load(root / "run")


def test_a_model_keeps_its_classes_whatever_they_are_called(model):
    assert set(model.predict(X, task=0)) <= {"nan", "None"}
    with pytest.warns(DataWarning, match="is 'None', which is read as a class"):
        assert model.learn(X, with_second("None")).classes[1] == ("a", "b", "None")


def test_a_model_refuses_masked_entries_and_missing_labels(model):
    with pytest.raises(InputError, match="inputs has masked entries"):
        model.predict(list(MASKED_X), task=0)
    for inputs, labels, cause in [
        (MASKED_X, LABELS, "inputs has masked entries"),
        (X, MASKED_LABELS, "labels has masked entries"),
        (X, with_second(None), r"labels\[1\] is None: a missing label"),
        (X, with_second("<NA>"), r"labels\[1\] is '<NA>': a missing label"),
    ]:
        with pytest.raises(InputError, match=cause):
            model.learn(inputs, labels)


def test_masked_entries_are_refused_by_the_collectors_and_the_loop_too():
    params, inputs = {"w": np.ones((2, 2), np.float32)}, np.ma.masked_equal(np.eye(2), 0)
    for batch in (inputs, {"x": inputs}):
        with pytest.raises(InputError, match="A batch has masked entries"):
            jaxcl.collect_moments(lambda p, x: jax.tree.leaves(x)[0] @ p["w"], params, [batch])
    task = Task(lambda p, x: x @ p["w"], cross_entropy, inputs, np.arange(2))
    schedule = Schedule(epochs=1, batch_size=2, learning_rate=0.1)
    with pytest.raises(InputError, match="Task 1 has masked entries"):
        learn_tasks(
            jax.random.key(0), finetune(), params, [lambda: TaskData(task, task)], schedule=schedule
        )
