"""Whole tunes of tiny models."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxcl
from jaxcl import cli, pretrained, tuning
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.tuning import kept, placement, training
from tests.tuning.common import GPT2, LLAMA, chat, facts, write_records

pytestmark = pytest.mark.slow

OPTIONS = {"steps": 12, "max_kl": 0.02, "max_length": 32, "batch_size": 4}


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def real_kl(old, new, tokens):
    models = map(pretrained.load, (old, new))
    return jaxcl.testing.measure_kl(lambda model, x: model(x), *models, [tokens])


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = write_records(folder / "data.jsonl", facts("secret"))
    return data, folder / "tuned", tuning.tune(GPT2, data, output=folder / "tuned", **OPTIONS)


def test_a_tune_learns_within_its_limit_on_text_that_it_never_saw(first):
    _, folder, report = first
    assert (report.examples, report.held_out) == (18, 2)
    assert report.held_out_loss[1] < report.held_out_loss[0] - 0.2
    drift, _ = report.drifts
    assert 0.01 < drift.probe_kl <= 0.02
    tokens = np.array(pretrained.load(GPT2).generate([[9]] * 16, length=128, key=jax.random.key(7)))
    assert real_kl(GPT2, folder, tokens) == pytest.approx(drift.fresh_kl, rel=0.3)
    assert drift.fresh_kl < 0.03
    assert [change.kl for change in report.changes] == sorted(
        (x.kl for x in report.changes), reverse=True
    )
    assert len(json.loads(folder.with_suffix(".report.json").read_bytes())["changes"]) == 10


def test_the_folder_holds_no_data_and_nothing_is_left_beside_it(first):
    _, folder, _ = first
    assert {path.name for path in folder.parent.iterdir()} == {
        "data.jsonl",
        "tuned",
        "tuned.report.json",
    }
    assert not any(b"secret" in path.read_bytes() for path in folder.iterdir())
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode


@pytest.fixture
def cached(first, monkeypatch):
    monkeypatch.setattr(kept, "sample", lambda *_: pytest.fail("The samples were not cached."))


@pytest.mark.usefixtures("cached")
def test_a_stopped_tune_resumes_exactly_and_no_other_takes_its_place(first, tmp_path, monkeypatch):
    (data, folder, report), output, batch, seen = first, tmp_path / "x", training.Schedule.batch, []

    def stopping(schedule, rows, step):
        seen.append(step)
        if seen == [*range(6)]:
            raise KeyboardInterrupt
        return batch(schedule, rows, step)

    monkeypatch.setattr(training.Schedule, "batch", stopping)
    with pytest.raises(KeyboardInterrupt):
        tuning.tune(GPT2, data, output=output, checkpoint_interval=0, **OPTIONS)
    with pytest.raises(InputError, match="unfinished tune with other flags"):
        tuning.tune(GPT2, data, output=output, seed=1, **OPTIONS)
    assert not output.exists()
    assert tuning.tune(GPT2, data, output=output, **OPTIONS) == report
    assert seen == [*range(6), *range(5, 12)]
    np.testing.assert_equal(weights(output), weights(folder))


@pytest.mark.usefixtures("cached")
def test_remat_and_accumulation_give_the_same_model(first, tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "plan", lambda *_, **__: placement.Plan(3, True, 0))
    report = tuning.tune(GPT2, first[0], output=tmp_path / "x", **OPTIONS)
    assert report.train_loss == pytest.approx(first[2].train_loss, abs=2e-3)


@pytest.mark.usefixtures("not_emulated")
def test_several_devices_give_the_same_model(first, tmp_path):
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    command = [sys.executable, "-m", "jaxcl", "tune", GPT2, first[0], f"--output={tmp_path}/x"]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([*command, *flags], env=os.environ | devices, check=True)
    report = json.loads((tmp_path / "x" / "jaxcl_report.json").read_bytes())
    assert report["train_loss"] == pytest.approx(first[2].train_loss, abs=2e-3)


@pytest.mark.usefixtures("not_emulated")
def test_lora_on_more_devices_than_cores_does_not_deadlock(tmp_path):
    data = write_records(tmp_path / "data.jsonl", [chat(f"Is it {i}?", "No.") for i in range(5)])
    command = [sys.executable, "-m", "jaxcl", "tune", LLAMA, data, f"--output={tmp_path}/x"]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    flags = ["--lora_rank=2", "--batch_size=1", "--steps=6"]
    subprocess.run([*command, *flags], env=os.environ | devices, check=True)
    before, after = json.loads((tmp_path / "x.report.json").read_bytes())["train_loss"]
    assert after < before


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.filterwarnings("ignore:This machine has no examples")
def test_a_second_tune_keeps_what_the_first_taught(first, has_cache, tmp_path, monkeypatch):
    if not has_cache:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    forgetful = shutil.copytree(first[1], tmp_path / "forgetful")
    (forgetful / "jaxcl_curvature.npz").unlink()
    tokenizer = pretrained.load(GPT2, weights=False).tokenizer
    old = np.array([tokenizer.encode(f"Item {index} is secret") for index in range(2, 10)])
    records = [{"prompt": f"Item {index} was", "completion": " 12345"} for index in range(20)]
    data, drifts = write_records(tmp_path / "data.jsonl", records), []
    for index, start in enumerate((forgetful, first[1])):
        report = tuning.tune(start, data, output=tmp_path / str(index), **OPTIONS)
        assert report.train_loss[1] < report.train_loss[0] - 0.1
        drifts.append(real_kl(start, tmp_path / str(index), old))
    assert drifts[1] < drifts[0] / 4
    assert (report.drifts[-1].name == "tune 1") == has_cache
    assert not any(b"Item" in path.read_bytes() for path in (tmp_path / "1").glob("*report*"))
    if has_cache:  # Only then is it measured.
        assert drifts[1] < OPTIONS["max_kl"]


def test_a_cache_that_cannot_be_written_loses_no_model(first, tmp_path, monkeypatch):
    (cache := tmp_path / "cache").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    with pytest.warns(JaxclWarning, match="will need this one's data as --keep"):
        tuning.tune(GPT2, first[0], output=tmp_path / "x", **OPTIONS)
    np.testing.assert_equal(weights(tmp_path / "x"), weights(first[1]))


def test_the_command_tunes_a_chat_model_with_lora_and_a_file_to_keep(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_records("data.jsonl", facts("red"))
    write_records("near.jsonl", facts("blue", 3))
    flags = "--lora_rank=2 --steps=12 --keep=near.jsonl --keep_kl=0.001 --output=tuned"
    assert cli.main(["tune", str(LLAMA), "data.jsonl", *flags.split()]) == 0
    printed = capsys.readouterr()
    assert all(part in printed.err for part in ("loss", "near.jsonl has 3 of its 3 inputs"))
    assert all(part in printed.out for part in ("Held-out loss", "own answers", "New prediction"))
    report = json.loads(Path("tuned/jaxcl_report.json").read_bytes())
    assert 0.0005 < report["drifts"][3]["probe_kl"] <= 0.001
    old, new = weights(LLAMA), weights("tuned")
    changes = {name: new[name] - old[name].astype(np.float32) for name in old}
    assert np.linalg.matrix_rank(changes["model.layers.0.mlp.up_proj.weight"], tol=1e-6) == 2
    assert not changes["model.embed_tokens.weight"].any()
