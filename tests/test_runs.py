"""`jaxcl run` on the user's own data, and its folder afterwards."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from jaxcl import cli, runs
from jaxcl.runs.execution import Run
from jaxcl.runs.results import read_results
from jaxcl.runs.stored_scenario import SCENARIO_RECORDS
from jaxcl.training.checkpoints.encoding import decode, encode
from jaxcl.training.checkpoints.folder import locked

ROOT = Path(__file__).parents[1]
NAMES = np.array(["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen"])
# A last short batch would be one more step to compile, for each task.
WHOLE_BATCHES = ["--config.protocol.batch_size=15", "--config.protocol.validation_share=0.25"]


def examples(classes, *, seed):
    """20 noisy images of each class, in which one row is bright."""
    labels = np.repeat(classes, 20)
    images = np.random.default_rng(seed).integers(0, 60, (len(labels), 8, 8), np.uint8)
    images[np.arange(len(labels)), labels] += 195
    return images, NAMES[labels]


def write_data(folder, classes=4):
    arrays = (*examples(range(classes), seed=0), *examples(range(classes), seed=1))
    np.savez(
        folder / "data.npz",
        **dict(zip(["x_train", "y_train", "x_test", "y_test"], arrays, strict=True)),
    )


def command(folder, *flags, workdir="out"):
    small = ["--tasks=2", "--method=gpm", "--config.protocol.width=4"]
    return [
        "run",
        f"--dataset={folder / 'data.npz'}",
        f"--workdir={folder / workdir}",
        *small,
        *flags,
    ]


def measured(workdir):
    return {key: value for key, value in read_results(workdir).items() if key != "seconds"}


def logged(workdir):
    lines = (workdir / "epochs.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    write_data(folder)
    assert cli.main(command(folder)) == 0
    return folder


def test_a_loaded_run_predicts_as_it_was_tested(finished, tmp_path):
    model, results = runs.load(finished / "out"), read_results(finished / "out")
    assert model.classes == (("ant", "bee"), ("cat", "dog"))
    assert "Tasks: ant, bee | cat, dog." in results["choices"]
    assert results["acc"] > 90
    images, labels = examples(range(4), seed=1)
    for task, part in enumerate(np.split(np.arange(80), 2)):
        correct = model.predict(images[part], task=task) == labels[part]
        assert 100 * correct.mean() == pytest.approx(results["accuracy"][-1][task])

    Image.fromarray(images[0].repeat(3, 0).repeat(3, 1)).convert("RGB").save(tmp_path / "a.png")
    expected = model.logits(images[:40], task=0)[:1]
    for same in (
        images[:1] / 255,
        images[:1, None],
        images[:1].reshape(1, 64),
        [tmp_path / "a.png"],
    ):
        np.testing.assert_allclose(model.logits(same, task=0), expected, atol=1e-4)
    for inputs, task, cause in [
        (images, 2, "no task 2, only 0 to 1"),
        (images[0], 0, r"shape \(8, 8\), but the examples were \(8, 8, 1\)"),
        (images / 64 - 2, 0, "the training data were pixels"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.predict(inputs, task=task)
    with pytest.raises(ValueError, match="Put both on the same scale"):
        model.learn(images * 255.0, labels)


def test_a_finished_run_whose_last_checkpoint_is_damaged_can_be_mended(finished):
    workdir = shutil.copytree(finished / "out", finished / "damaged")
    (workdir / "checkpoints" / "0002-after-task-2" / "header.json").write_text("")
    with pytest.warns(UserWarning, match="Falling back|delete any results.json") as caught:
        assert runs.load(workdir).task_count == 1
    assert len(caught) == 2
    (workdir / "results.json").unlink()
    assert cli.main(command(finished, workdir=workdir)) == 0
    assert (runs.load(workdir).task_count, measured(workdir)) == (2, measured(finished / "out"))


LEARN_ONE_MORE = """
import sys
from jaxcl import runs
from tests.test_runs import examples
runs.load(sys.argv[1]).learn(*examples([5, 6, 7], seed=2), epochs=30).save(sys.argv[2])
"""


@pytest.mark.slow
def test_a_new_process_learns_one_more_task_without_the_old_data(tmp_path):
    write_data(tmp_path)
    flags = ["--tasks=1", "--config.protocol.network=mlp", "--config.method.energy=0.999"]
    assert cli.main(command(tmp_path, *flags, *WHOLE_BATCHES)) == 0
    (tmp_path / "data.npz").unlink()
    script = [sys.executable, "-c", LEARN_ONE_MORE, tmp_path / "out", tmp_path / "more"]
    subprocess.run(script, cwd=ROOT, check=True)

    before, after = runs.load(tmp_path / "out"), runs.load(tmp_path / "more")
    assert after.classes == (("ant", "bee", "cat", "dog"), ("fox", "gnu", "hen"))
    new, labels = examples([5, 6, 7], seed=3)
    assert np.mean(after.predict(new, task=1) == labels) > 0.9
    old, _ = examples(range(4), seed=0)
    np.testing.assert_allclose(after.logits(old, task=0), before.logits(old, task=0), atol=0.05)
    with pytest.raises(FileExistsError, match="holds a run already"):
        after.save(tmp_path / "out")


@pytest.mark.parametrize("method", ["lmsp", "lrfr"])
def test_a_new_head_may_be_wider_and_leaves_the_old_ones_alone(method, tmp_path):
    write_data(tmp_path)
    small = {"lmsp": ["--config.method.anchors=4", "--config.method.rank=8"], "lrfr": []}[method]
    flags = [f"--method={method}", "--config.protocol.network=mlp", *small, *WHOLE_BATCHES]
    assert cli.main(command(tmp_path, *flags)) == 0
    before = runs.load(tmp_path / "out")
    after = before.learn(*examples([5, 6, 7], seed=2), epochs=30)
    heads = [model.params["params"]["head"]["kernel"] for model in (before, after)]
    assert (heads[0].shape, heads[1].shape) == ((2, 64, 2), (3, 64, 3))
    np.testing.assert_array_equal(heads[1][:2, :, :2], heads[0])
    for task, classes in enumerate([[0, 1], [2, 3], [5, 6, 7]]):
        images, labels = examples(classes, seed=3)
        assert np.mean(after.predict(images, task=task) == labels) > 0.9


def test_with_a_shared_head_each_task_has_its_permutation_and_no_new_classes(tmp_path):
    write_data(tmp_path)
    assert (
        cli.main(
            command(tmp_path, "--scenario=permute", "--config.protocol.width=32", "--epochs=20")
        )
        == 0
    )
    images, labels = examples(range(4), seed=3)
    model = runs.load(tmp_path / "out").learn(*examples(range(4), seed=2))
    assert min(np.mean(model.predict(images, task=task) == labels) for task in range(3)) > 0.8
    with pytest.raises(
        ValueError, match="has the label 'hen', but the classes trained on are 'ant'"
    ):
        model.learn(*examples([0, 7], seed=2))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_and_the_same_command_resumes(number, finished, monkeypatch, capsys):
    execute, workdir, handler = Run.execute, finished / number.name, signal.getsignal(number)

    def signalled(run, on_progress, opened):
        def count(event):
            on_progress(event)
            if event[:3] == (1, 0, 1):
                signal.raise_signal(number)

        return execute(run, count, opened)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "execute", signalled)
        assert cli.main(command(finished, workdir=workdir)) == 128 + number
    assert capsys.readouterr().err.splitlines()[-1].startswith("jaxcl: stopped.")
    assert signal.getsignal(number) == handler
    with pytest.warns(UserWarning, match="only the model after task 1 of 2"):
        assert runs.load(workdir).task_count == 1

    assert cli.main(command(finished, "--epochs=9", workdir=workdir)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "config.protocol.epochs is null there and 9 here" in line
    assert cli.main(command(finished, workdir=workdir)) == 0
    assert "Resuming within task 2." in capsys.readouterr().err
    assert measured(workdir) == measured(finished / "out")
    assert logged(workdir) == logged(finished / "out")


def test_failures_end_in_one_line_and_status_1(finished, monkeypatch, capsys):
    def fails(cause, *flags, workdir):
        assert cli.main(command(finished, *flags, workdir=workdir)) == 1
        expected = r"$|Data: |Tasks: |Network: |Normalisation: |Resuming |gpm on own_split +\d"
        (line,) = [x for x in capsys.readouterr().err.splitlines() if not re.match(expected, x)]
        assert line.startswith("jaxcl: ")
        assert not line.startswith("jaxcl: unexpected")
        assert cause in line
        assert not (finished / workdir / "results.json").exists()

    fails("in epoch 1 of task 1", "--config.protocol.learning_rate=1e30", workdir="nan")
    fails("Cannot write in", workdir="data.npz/out")
    with locked(finished / "busy" / "checkpoints"):
        fails("Another run is using", workdir="busy")
    runs.load(finished / "out").save(finished / "saved")
    fails("a saved model", workdir="saved")

    (finished / "shut").mkdir(0o500)
    if not os.access(finished / "shut", os.W_OK):  # Root may write anywhere.
        fails("Permission denied", workdir="shut")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    fails("0001-after-task-1: No space left on device", workdir="full")
    shutil.copytree(finished / "out" / "checkpoints", finished / "late" / "checkpoints")
    fails("results.json: No space left on device", workdir="late")
    assert {path.name for path in (finished / "late").iterdir()} == {"checkpoints", "epochs.jsonl"}


@pytest.mark.parametrize("scenario", ["split", "permute"])
@pytest.mark.usefixtures("cpu_precision")
def test_stored_runs_of_format_1_open(scenario):
    folder = ROOT / "tests" / "stored" / f"run_v1_{scenario}"
    model, expected = runs.load(folder), json.loads((folder / "logits.json").read_text())
    images, _ = examples(range(4), seed=1)
    for task in range(2):
        np.testing.assert_allclose(model.logits(images[::20], task=task), expected[task], atol=1e-4)
    assert read_results(folder)["benchmark"] == f"own_{scenario}"


@pytest.mark.parametrize("scenario", ["split", "permute"])
def test_renamed_records_are_read_and_written_under_their_names_of_format_1(scenario):
    (header,) = (ROOT / "tests" / "stored" / f"run_v1_{scenario}").glob("*/0002-*/header.json")
    stored = json.loads(header.read_text())["content"]["about"]["notes"]["scenario"]
    assert all(f'"record": "{name}"' in json.dumps(stored) for name in ("Colours", "Reading"))
    assert encode(decode(stored, {}, SCENARIO_RECORDS), SCENARIO_RECORDS)[0] == stored


def test_a_users_record_keeps_its_name_even_if_jaxcl_renamed_one_like_it():
    class Normalization(NamedTuple):
        mean: float

    stored = {"record": "Normalization", "fields": {"mean": 0.5}}
    assert encode(Normalization(0.5), [Normalization])[0] == stored
    assert decode(stored, {}, [Normalization]) == Normalization(0.5)


@pytest.mark.parametrize(
    ("scenario", "flags"),
    [("split", ["--epochs=5"]), ("permute", ["--config.protocol.width=32", "--epochs=20"])],
)
def test_a_command_recognises_and_resumes_its_folder_of_format_1(scenario, flags, tmp_path, capsys):
    write_data(tmp_path)
    stored = ROOT / "tests" / "stored" / f"run_v1_{scenario}"
    workdir = shutil.copytree(stored, tmp_path / "out")
    same = command(tmp_path, f"--scenario={scenario}", *flags)
    for message in ("holds this run already", "Resuming after task 2."):
        assert cli.main([*same, "--config.protocol.optimizer=adam"]) == 1
        assert 'optimizer is "sgd" there and "adam" here' in capsys.readouterr().err
        assert cli.main(same) == 0
        assert message in capsys.readouterr().err
        found, expected = read_results(workdir), read_results(stored)
        assert found["config"]["method"].pop("max_rank", None) is None  # Later options.
        assert found["config"]["method"].pop("merge", False) is False
        for key in ("config", "scale", "unofficial_size", "accuracy"):
            assert found[key] == expected[key]
        (workdir / "results.json").unlink()
    runs.load(stored).save(tmp_path / "saved")
    assert runs.load(tmp_path / "saved").classes == runs.load(stored).classes


@pytest.mark.parametrize("method", ["ewc", "hat", "owm", "sgp", "er", "separate", "multitask"])
def test_a_baseline_learns_on_when_its_heads_grow(method, tmp_path):
    labels = np.arange(280) % 7
    features = np.random.default_rng(0).normal(size=(280, 8)) + 8 * np.eye(8)[labels]
    old = labels < 4
    x, y = features[old], labels[old]
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    flags = [f"--dataset={tmp_path / 'data.npz'}", f"--workdir={tmp_path / 'run'}", "--tasks=2"]
    small = ["--epochs=10", "--config.protocol.width=4", *WHOLE_BATCHES]
    assert cli.main(["run", f"--method={method}", *small, *flags]) == 0
    model = runs.load(tmp_path / "run")
    assert model.task_count == 2
    if method == "multitask":
        with pytest.raises(ValueError, match="without the old tasks' data"):
            model.learn(features[~old], labels[~old])
    else:
        model = model.learn(features[~old], labels[~old])
        assert model.classes[2] == (4, 5, 6)
    assert np.mean(model.predict(features[labels < 2], task=0) == labels[labels < 2]) > 0.9
