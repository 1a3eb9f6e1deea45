import csv
import dataclasses
import importlib
import io
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from experiments import command, lmsp_accuracy, lmsp_time, merging, rebuild_docs, tuning
from experiments.rows import Row, Runs
from experiments.speed import bases, cases, show, steps, tasks, whole_runs
from jaxcl.methods import METHODS
from jaxcl.reporting.cells import Table
from jaxcl.runs.identity import completed, default_workdir
from jaxcl.runs.settings import as_json, comparable, get_config

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STORED = ROOT / "experiments" / "results"
PAPERS = sorted(
    path.stem
    for path in (ROOT / "experiments").glob("*.py")
    if "\nEXPERIMENT = " in path.read_text(encoding="utf-8")
)


@pytest.fixture(scope="module")
def rebuilt():
    return rebuild_docs.rebuilt_files()


def test_the_docs_tables_come_from_the_stored_runs_at_todays_settings(rebuilt):
    for page in rebuild_docs.PAGES:
        assert page.read_text(encoding="utf-8") == rebuilt[page].decode()


def plotted(png):
    """Returns what a figure says that it plots. Its pixels depend on Matplotlib and the fonts."""
    with Image.open(io.BytesIO(png)) as image:
        panels = json.loads(image.text["Description"])
    labels = [(panel["titles"], panel["legend"], [*map(len, panel["lines"])]) for panel in panels]
    return labels, [float(x) for panel in panels for line in panel["lines"] for x in line]


def test_the_docs_figures_plot_the_stored_runs(rebuilt):
    figures = set((ROOT / "docs" / "figures").iterdir())
    assert figures == rebuilt.keys() - set(rebuild_docs.PAGES)
    for path in figures:
        (labels, points), (new_labels, new_points) = map(
            plotted, (path.read_bytes(), rebuilt[path])
        )
        assert points, path.name
        assert labels == new_labels, path.name
        np.testing.assert_allclose(points, new_points, rtol=1e-4, err_msg=path.name)


@pytest.mark.parametrize("benchmark", tuning.GRIDS)
def test_the_presets_are_the_settings_that_validation_chose_from_equal_budgets(benchmark):
    runs = Runs(benchmark=benchmark, scale="full", seeds=tuning.EXPERIMENT.seeds, root=STORED)
    results = runs.of(tuning.rows(benchmark))
    assert results.keys() == tuning.rows(benchmark).keys()
    assert {len(settings) for settings in tuning.GRIDS[benchmark].settings.values()} == {4}
    for method, name in tuning.chosen(results).items():
        preset, config = (
            as_json(get_config(benchmark, method)),
            completed(results[name][0])["config"],
        )
        assert comparable(preset)["method"] == comparable(config)["method"]
        assert preset["protocol"]["learning_rate"] == config["protocol"]["learning_rate"]


def test_a_preset_merges_where_that_wins_on_validation_data():
    runs = Runs(benchmark="cifar100_20", scale="small", seeds=merging.EXPERIMENT.seeds, root=STORED)
    scores = {row: found[0]["acc"] for row, found in runs.of(merging.rows("cifar100_20")).items()}
    best = max((row for row in scores if row.startswith("adam_nscl")), key=scores.get)
    assert get_config("cifar100_20", "adam_nscl").method.merge == ("merge" in best)
    assert not get_config("cifar100_20", "adam_nscl", preset="paper").method.merge


@pytest.mark.parametrize(
    ("benchmark", "outside_the_grid"),
    [("pmnist", {"lmsp-paper"}), ("cifar100_quick", {"gpm-paper", "kl_budget"})],
)
def test_a_main_table_has_three_seeds_of_each_method_from_one_commit(benchmark, outside_the_grid):
    runs = Runs(benchmark=benchmark, scale="full", seeds=(0, 1, 2), root=STORED)
    names = [line[0] for line in rebuild_docs.shown()[f"{benchmark}-full/lmsp_accuracy"].rows]
    results = runs.of({name: lmsp_accuracy.rows(benchmark)[name] for name in names})
    assert {len(row) for row in results.values()} == {3}
    (commit,) = {run["environment"]["commit"] for row in results.values() for run in row}
    assert commit.isalnum()
    assert set(names) - outside_the_grid == tuning.GRIDS[benchmark].settings.keys()


def test_every_table_is_on_exactly_one_page():
    pages = "".join(page.read_text(encoding="utf-8") for page in rebuild_docs.PAGES)
    for name, item in rebuild_docs.shown().items():
        if isinstance(item, Table | str):
            assert pages.count(f"<!-- {name} -->") == 1, name


def test_every_stored_run_is_a_row_of_a_table():
    # These two benchmarks' tables show all of their folders.
    shown = {*STORED.glob("split_mnist-*/*"), *STORED.glob("own_domains-*/*")}
    for benchmark, scale, modules in rebuild_docs._SOURCES:
        for experiment in (module.EXPERIMENT for module in modules):
            runs = Runs(benchmark=benchmark, scale=scale, seeds=experiment.seeds, root=STORED)
            for row in runs.of(experiment.rows(benchmark)).values():
                shown |= {default_workdir(STORED, run) for run in row}
    assert {path.parent for path in STORED.glob("*/*/results.json")} == shown


@pytest.mark.parametrize("name", PAPERS)
def test_every_row_of_every_experiment_can_be_built(name):
    experiment = importlib.import_module(f"experiments.{name}").EXPERIMENT
    for benchmark in experiment.benchmarks:
        assert experiment.rows(benchmark)
        for row in experiment.rows(benchmark).values():
            config = get_config(benchmark, row.method, preset=row.preset)
            config.method.update(row.settings)
            config.protocol.update(row.protocol)
            METHODS[row.method](**config.method.to_dict())


def test_an_experiment_writes_every_form(tmp_path):
    flags = [f"--workdir={STORED}", f"--output={tmp_path}", "--notrain", "--rows=gpm,trgp"]
    module = [sys.executable, "-X", "utf8", "-m", "experiments.lmsp_transfer"]
    printed = subprocess.check_output([*module, *flags], cwd=ROOT, encoding="utf-8")
    files = {path.suffix: path for path in (tmp_path / "pmnist-full").iterdir()}
    assert set(files) == {".md", ".csv", ".tex", ".png", ".pdf"}
    assert files[".md"].read_text(encoding="utf-8") in printed
    (line,) = csv.DictReader(files[".csv"].read_text(encoding="utf-8").splitlines())
    assert (line["Method"], line["Seeds"], line["Published"]) == ("trgp", "3", "0.18")


def test_times_are_relative_to_gpms_and_leave_out_compilation():
    def run(train, boundary):
        seconds = {"train": train, "boundary": boundary, "compile": 99.0}
        return [{"benchmark": "pmnist", "steps": 1000, "seconds": seconds}]

    table = lmsp_time.show({"gpm": run(3.0, 1.0), "lmsp": run(4.0, 2.0)})["lmsp_time"]
    assert list(map(str, table.rows[1])) == ["lmsp", "4.000", "2.0", "1.50", "0.52"]


def test_a_stored_run_of_other_settings_is_not_taken_for_todays(tmp_path):
    (folder := tmp_path / "pmnist-gpm-0aadb332" / "seed0").mkdir(parents=True)
    stored = json.loads((STORED / folder.relative_to(tmp_path) / "results.json").read_text())
    stored["config"]["method"]["samples"] = [7]
    (folder / "results.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="samples is 7 there and 300 here"):
        Runs(benchmark="pmnist", scale="full", seeds=[0], root=tmp_path).of({"gpm": Row("gpm")})


def test_a_missing_run_is_trained_once_or_left_out(tmp_path, capsys):
    rows = {"plain": Row("finetune", protocol={"tasks": 1})}
    stored = Runs(benchmark="demo", scale="small", seeds=[1], root=tmp_path)
    assert stored.of(rows) == {}
    trained = dataclasses.replace(stored, data_dir=tmp_path).of(rows)
    assert stored.of(rows) == json.loads(json.dumps(trained))
    command.save(importlib.import_module("experiments.lmsp_accuracy").show(trained), tmp_path)
    assert f"{trained['plain'][0]['acc']:.2f}" in capsys.readouterr().out


def test_the_speed_benchmark_times_real_steps_at_the_baselines_ranks(monkeypatch):
    ours, plain = cases.settings(cases.CASES["pmnist_trgp"])
    assert list(ours.state.plan.protected.ranks.values()) == [450, 100, 90]
    assert (ours.steps, ours.schedule) == (27_000, plain.schedule)

    timed = []
    monkeypatch.setattr(steps, "seconds", lambda function: timed.append(function()) or 1.0)
    # A second for two steps, and their share of a second for the task and for each of five epochs.
    assert steps._ours(ours, 2)() == pytest.approx(1 / 2 + (1 + 5) / 27_000)
    _, losses = timed[-1]
    assert np.count_nonzero(losses) == 2
    assert losses[:2] == pytest.approx(np.log(10), abs=0.2)  # Ten classes, and nothing learnt yet.


def test_altmin_is_near_its_optimum_and_never_holds_a_matrix_for_each_anchor():
    matrix = bases.activations(512)
    assert 0 <= bases.excess_objective(matrix) < 0.01
    compiled = jax.jit(lambda matrix: bases._altmin(matrix, 25)).lower(matrix).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 25 * matrix.nbytes / 2
    assert show.growth_exponent([1, 2, 4], [3, 12, 48]) == pytest.approx(2)


def test_the_long_run_notes_each_task():
    first, second = tasks.time_tasks("gpm", 2)
    assert 0 < first["stored_megabytes"] < second["stored_megabytes"]


def test_a_whole_run_compiles_afresh_and_is_plotted():
    run = whole_runs.time_run("gpm", 1, "--benchmark=demo", "--tasks=1")
    assert run["acc"] > 50
    assert 0 < run["seconds"]["compile"] < run["seconds"]["total"]
    (line,) = show.whole_figure({"gpm": [run]}).axes[0].lines
    assert line.get_xydata().tolist() == [[run["seconds"]["total"], run["acc"]]]
