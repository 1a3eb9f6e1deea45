"""The sweep of `kl_budget`, and what the manual shows of it."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from experiments.limit import show, sweep
from jaxcl.benchmarks.published_scores import LRFR_BENCHMARKS
from jaxcl.runs.settings import get_config

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[2] / "experiments" / "results" / "limit"


def test_a_sweep_measures_each_task_and_repeats_no_run(tmp_path, monkeypatch):
    small = sweep.Sweep({"tasks": 2, "epochs": 1}, {"max_kl": 1e-3, "samples": 1000}, ({},))
    monkeypatch.setitem(sweep.SWEEPS, "demo", small)
    (record,) = sweep.run_sweep("demo", tmp_path, tmp_path)
    (task,) = record["divergences"]
    assert task["predicted"] == pytest.approx(task["limit"], rel=1e-3)
    assert task["limit"] / 3 < task["measured"] < 3 * task["limit"]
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
    _, shared, settings, _ = sweep.SWEEPS[name]
    stored = [record["options"] for record in sweep.read_records(STORED, name)]
    assert stored == [{**shared, **own} for own in settings]


@pytest.mark.parametrize("benchmark", LRFR_BENCHMARKS)
def test_the_resnets_limit_is_the_best_on_validation_data(benchmark):
    best = max(sweep.read_records(STORED, "cifar100_20"), key=lambda record: record["acc"])
    assert get_config(benchmark, "kl_budget").method.max_kl == best["options"]["max_kl"]


def test_only_tasks_that_end_on_their_limit_are_compared_with_it():
    keys = ("limit", "predicted", "measured")
    tasks = [dict(zip(keys, row, strict=True)) for row in [(2, 2, 1), (4, 1, 9), (4, 4, 6)]]
    scores = dict.fromkeys(("acc", "bwt", "loss", "bytes"), 0.0)
    records = [{"options": {"max_kl": 2, "rank": 8}, "divergences": tasks, **scores}]
    assert show.sweep_table(records).rows[0][-1] == "0.50 to 1.50"
    assert show.sweep_series(records) == {"rank 8": [(2, 1), (4, 6)]}
