"""The store of runs that all experiments share."""

import json
import os
import subprocess
from unittest import mock

import pytest

import jaxcl
from experiments.store import StoredRun, digest
from jaxcl.runs import results

pytestmark = pytest.mark.slow

SETTINGS = {"rate": 0.1, "model": {"widths": (8, 4), "norm": None}}


def named(folder, settings):
    return StoredRun(folder / f"{digest(settings)}.json", settings)


def test_a_run_is_trained_once_and_stored_with_its_settings_and_environment(tmp_path):
    train, folder = mock.Mock(return_value={"scores": (1, 2)}), tmp_path / "runs"
    assert named(folder, SETTINGS).read() is None
    results = named(folder, SETTINGS).read_or_train(train)
    assert named(folder, dict(reversed(SETTINGS.items()))).read_or_train(train) == results
    assert train.call_count == 1
    assert [json.loads(path.read_text()) for path in folder.iterdir()] == [results]
    assert "jax" in results.pop("environment")
    assert results == {"rate": 0.1, "model": {"widths": [8, 4], "norm": None}, "scores": [1, 2]}


def test_a_run_of_other_settings_is_trained_and_stored_beside_it(tmp_path):
    first, second = named(tmp_path, SETTINGS), named(tmp_path, {**SETTINGS, "rate": 0.2})
    first.read_or_train(lambda: {"acc": 1})
    second.read_or_train(lambda: {"acc": 2})
    assert (first.read()["acc"], second.read()["acc"]) == (1, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({**SETTINGS, "rate": 0.2}), "rate is 0.2 there and 0.1 here"),
        (json.dumps({"rate": 0.1}), "model is unset there"),
        ('{"rate": 0.', "run.json is not a JSON file"),
    ],
    ids=["other settings", "missing settings", "damaged"],
)
def test_a_file_that_is_not_this_runs_is_refused_and_kept(tmp_path, text, message):
    (path := tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        StoredRun(path, SETTINGS).read_or_train(lambda: {"acc": 1})
    assert path.read_text() == text


def test_an_interrupted_write_loses_nothing_and_leaves_nothing_half_written(tmp_path):
    old, new = named(tmp_path, SETTINGS), named(tmp_path, {"rate": 0.2})
    results = old.write({"acc": 1})
    for run in (old, new):
        with (
            mock.patch.object(os, "fsync", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            run.write({"acc": 2})
    assert list(tmp_path.iterdir()) == [old.path]
    assert old.read() == results
    assert new.read_or_train(lambda: {"acc": 3})["acc"] == 3


def test_results_record_the_commit_of_a_clone_and_not_of_a_repository_around_it(
    tmp_path, monkeypatch
):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True)

    def recorded(package):
        monkeypatch.setattr(jaxcl, "__file__", str(package / "__init__.py"))
        return results._commit()

    imported = results.describe_environment()["commit"]
    (source := tmp_path / "source.py").touch()
    git("init"), git("add", "."), git("commit", "--message=First")
    commit = git("rev-parse", "--short=12", "HEAD").strip()
    assert recorded(tmp_path / "jaxcl") == commit
    assert recorded(tmp_path / "site-packages" / "jaxcl") is None
    source.write_text("changed = True")
    assert recorded(tmp_path / "jaxcl") == f"{commit}-dirty"
    assert results.describe_environment()["commit"] == imported  # The code that runs is the same.
