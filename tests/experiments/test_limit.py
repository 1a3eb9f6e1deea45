"""The sweep of `kl_budget`, and what the manual shows of it."""

import os
import shutil
from pathlib import Path
from unittest import mock

import optax
import pytest

from experiments.limit import calibration, show, sweep
from experiments.limit.transfers import TRANSFERS, Transfer
from jaxcl._networks.layers import cross_entropy
from jaxcl.runs.settings import get_config
from tests.common import mlp
from tests.limit.common import LABELS, NEW, OLD, PARAMS

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[2] / "experiments" / "results" / "limit"


def test_a_sweep_measures_each_task_and_repeats_no_run(tmp_path, monkeypatch):
    small = sweep.Sweep({"tasks": 2, "epochs": 1}, {"max_kl": 1e-3, "samples": 1000}, ({},))
    monkeypatch.setitem(sweep.SWEEPS, "demo", small)
    (record,) = sweep.run_sweep("demo", tmp_path, tmp_path)
    (task,) = record["divergences"]
    assert task["predicted"] == pytest.approx(task["limit"], rel=1e-3)
    assert 0 < task["measured"] < 3 * task["limit"]
    assert not list(sweep.run_sweep("demo", tmp_path, tmp_path))
    assert sweep.read_records(tmp_path, "demo") == [record]

    monkeypatch.setitem(sweep.SWEEPS, "demo", small._replace(protocol={"tasks": 3, "epochs": 1}))
    with pytest.raises(ValueError, match="tasks is 2 there and 3 here"):
        list(sweep.run_sweep("demo", tmp_path, tmp_path))


def test_a_sweep_adds_to_its_stored_runs_and_loses_none_if_interrupted(tmp_path, monkeypatch):
    shutil.copy(STORED / "pmnist.json", tmp_path)
    stored, pmnist = sweep.read_records(STORED, "pmnist"), sweep.SWEEPS["pmnist"]
    assert not list(sweep.run_sweep("pmnist", tmp_path, tmp_path))

    monkeypatch.setitem(sweep.SWEEPS, "pmnist", pmnist._replace(settings=({}, {"rank": 3})))
    monkeypatch.setattr(sweep, "_learn_first_task", lambda *arguments: (None, None))
    monkeypatch.setattr(sweep, "_continue_from", lambda *arguments: {"acc": 1.0})
    with (
        mock.patch.object(os, "fsync", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        list(sweep.run_sweep("pmnist", tmp_path, tmp_path))
    (added,) = sweep.run_sweep("pmnist", tmp_path, tmp_path)
    assert added["options"] == {**pmnist.shared, "rank": 3}
    assert sweep.read_records(tmp_path, "pmnist") == [*stored, added]


@pytest.mark.parametrize("name", sweep.SWEEPS)
def test_the_stored_runs_are_those_of_the_sweep(name):
    _, shared, settings = sweep.SWEEPS[name]
    stored = [record["options"] for record in sweep.read_records(STORED, name)]
    assert stored == [{**shared, **own} for own in settings]


@pytest.mark.parametrize("benchmark", sweep.SWEEPS)
def test_a_preset_is_within_a_point_of_the_best_on_validation_data(benchmark):
    preset, records = (
        get_config(benchmark, "kl_budget").method,
        sweep.read_records(STORED, benchmark),
    )
    scores = {
        record["options"]["max_kl"]: record["acc"]
        for record in records
        if tuple(record["options"]["damping"]) == preset.damping and "rank" not in record["options"]
    }
    assert scores[preset.max_kl] > max(record["acc"] for record in records) - 1


def test_a_calibration_measures_both_limits_on_a_transfer():
    def loss(params, batch):
        return cross_entropy(mlp(params, NEW), LABELS)

    old, probe, fresh = [OLD[:100]], [OLD[100:180]], [OLD[180:]]
    batches, score = [None] * 300, lambda params: float(loss(params, None))
    transfer = Transfer(mlp, PARAMS, old, probe, fresh, loss, batches, optax.adam(0.02), score, {})
    record = {"model": "rotated", "limits": calibration.LIMITS}
    record |= calibration.calibrate(transfer, with_penalty=True)
    assert record["start"] > record["measured"][0]["score"] > record["plain"]["score"]
    assert len(calibration.penalty_table([record]).rows) == 2
    for limit, run in zip(calibration.LIMITS, record["measured"], strict=True):
        assert 0.7 < run["probe"] / limit < 1.25


@pytest.mark.parametrize("name", TRANSFERS)
def test_the_stored_limits_hold_and_let_the_model_learn(name):
    (record,) = (run for run in calibration.read_records(STORED) if run["model"] == name)
    better = -1 if name == "distilgpt2" else 1
    for limit, measured, estimated in zip(
        record["limits"], record["measured"], record["estimated"], strict=True
    ):
        assert measured["probe"] <= 1.25 * limit
        assert measured["fresh"] <= 2 * limit
        assert estimated["fresh"] <= 3 * limit
    assert better * record["measured"][-1]["score"] > better * record["start"]


def test_only_tasks_that_end_on_their_limit_are_compared_with_it():
    keys = ("limit", "predicted", "measured")
    tasks = [dict(zip(keys, row, strict=True)) for row in [(2, 2, 1), (4, 1, 9), (4, 4, 6)]]
    scores = dict.fromkeys(("acc", "bwt", "loss", "bytes"), 0.0)
    records = [{"options": {"max_kl": 2, "rank": 8}, "divergences": tasks, **scores}]
    assert show.sweep_table(records).rows[0][-1] == "0.50 to 1.50"
