"""What users stored with a release opens whole, whatever jaxcl's defaults and wording now are."""

import dataclasses
import functools
import inspect
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxcl
from docs.examples import orbax_resume
from jaxcl import cli, methods, runs, training
from jaxcl._protection.limit import likelihoods
from jaxcl.runs.identity import completed, default_workdir, schedule_of
from jaxcl.runs.results import read_results
from jaxcl.testing import assert_outputs_unchanged
from tests import resumable
from tests.release import samples

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
protections = functools.cache(samples.protections)


@pytest.fixture(params=sorted(STORED.glob("*/expected.json")), ids=lambda path: path.parent.name)
def stored(request):
    return request.param.parent, json.loads(request.param.read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", ["moments", "sketches", "subspaces", "extended", "curvature"])
def test_a_saved_protection_and_its_optimizer_state_give_the_same_step(stored, name):
    folder, expected = stored
    protection = jaxcl.load(folder / f"{name}.npz")
    assert protection.layout == protections()[name].layout
    if name == "curvature" and protection.likelihood is None:  # Such a file was used undamped.
        assert protection.damping == protections()[name].damping
        protection = protection.replace(damping=(0.0, 0.0))
    target = samples.optimizer(protection).init(samples.start(protection))
    state = serialization.from_bytes(target, (folder / f"{name}.msgpack").read_bytes())
    assert samples.describe(protection, state) == {
        path: [policy, pytest.approx(norm, rel=1e-3, abs=1e-7)]
        for path, (policy, norm) in expected[name].items()
    }


def test_a_state_without_a_watch_gets_one_from_flax(stored):
    spaces = jaxcl.load(stored[0] / "subspaces.npz")
    optimizer, params = samples.optimizer(spaces), samples.PARAMS
    blank = jax.tree.map(np.zeros_like, optimizer.init(params))
    state = serialization.from_bytes(blank, (stored[0] / "subspaces.msgpack").read_bytes())
    _, state = optimizer.update(samples.STEPS, state, params)
    with pytest.raises(ValueError, match="moving in protected directions"):
        optimizer.update(samples.STEPS, state, optax.apply_updates(params, samples.STEPS))


def test_an_orbax_checkpoint_without_a_watch_resumes_by_the_upgrade_step():
    """`orbax_resume.learn` of commit c198a6c wrote it, after two tasks."""
    models, data = orbax_resume.MODELS, orbax_resume.DATA
    params = {"body": jnp.zeros((16, 16)), "heads": [jnp.zeros((16, 16))] * 3}
    empty = [jaxcl.empty_subspaces(model, params, data[0], max_rank=12) for model in models[:2]]
    projection = jaxcl.project_gradients(jaxcl.merge(*empty, max_rank=12))
    optimizer = jaxcl.constrain(projection, optax.adamw(1e-2))
    target = params, optimizer.init(params)
    placing = ocp.checkpoint_utils.construct_restore_args(target)
    restore = ocp.args.PyTreeRestore(target, placing, partial_restore=True)
    params, state = ocp.PyTreeCheckpointer().restore(STORED / "orbax_c198a6c", restore)
    with pytest.raises(ValueError, match="replace_subspaces"):
        optimizer.update(params, state, params)
    state = jaxcl.replace_subspaces(state, state.projection_state.subspaces)

    assert optax.tree.get(state, "count") == 40
    updates, state = optimizer.update(params, state, params)
    for model, inputs in zip(models[:2], data, strict=False):
        assert_outputs_unchanged(model, params, optax.apply_updates(params, updates), inputs)
    with pytest.raises(ValueError, match="moving in protected directions"):
        optimizer.update(params, state, optax.tree.scale(1.01, params))


@pytest.fixture
def other_defaults(monkeypatch):
    """Replaces every default of a method or a schedule by one that would be refused."""
    for function in (*methods.METHODS.values(), training.Schedule.__init__):
        monkeypatch.setattr(
            function, "__kwdefaults__", dict.fromkeys(function.__kwdefaults__ or (), "changed")
        )


@pytest.mark.parametrize("name", samples.RUNS)
@pytest.mark.usefixtures("other_defaults", "cpu_precision")
def test_a_run_predicts_as_it_did(stored, name):
    folder, expected = stored
    (workdir,) = folder.glob(f"runs/*-{name}-*/seed0")
    np.testing.assert_allclose(samples.logits(workdir), expected[name], atol=1e-4)


@pytest.mark.usefixtures("other_defaults")
def test_a_run_that_lacks_a_later_option_has_the_value_from_before_that_option():
    assert '"max_rank"' not in (STORED / "run_v1_split" / "results.json").read_text()
    assert completed(read_results(STORED / "run_v1_split"))["config"]["method"]["max_rank"] is None
    assert runs.load(STORED / "run_v1_split").task_count == 2


@pytest.mark.usefixtures("other_defaults")
def test_every_stored_run_keeps_the_name_of_its_folder():
    paths = [*STORED.glob("*/runs/*/seed*"), *ROOT.glob("experiments/results/*/seed*")]
    assert len(paths) > 100
    for path in paths:
        assert default_workdir(path.parents[1], read_results(path)) == path


def test_every_option_has_a_value_for_the_runs_that_do_not_state_it():
    table = json.loads((ROOT / "jaxcl" / "runs" / "unstated_settings.json").read_text())
    for name, factory in methods.METHODS.items():
        assert inspect.signature(factory).parameters.keys() <= table["method"].get(name, {}).keys()
    required = {"epochs": 1, "batch_size": 1, "learning_rate": 1.0}
    schedule = dataclasses.asdict(schedule_of({**required, "evaluate_on": "test"}))
    assert schedule.keys() == table["schedule"].keys() | required.keys()


@pytest.mark.parametrize("name", samples.RUNS)
def test_a_command_with_a_runs_options_resumes_it(stored, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (workdir,) = shutil.copytree(stored[0] / "runs", Path("runs")).glob(f"*-{name}-*/seed0")
    before = completed(read_results(workdir))
    (workdir / "results.json").unlink()
    Path("options.json").write_text(json.dumps({"config": before["config"]}))
    assert cli.main([*samples.command(name), "--config=options.json"]) == 0
    assert "Resuming after task 2." in capsys.readouterr().err
    after = read_results(workdir)
    for key in ("config", "choices", "accuracy", "needs_task_id", "bytes"):
        assert after[key] == before[key]


def test_a_command_whose_defaults_have_changed_names_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (workdir,) = shutil.copytree(STORED / "c198a6c" / "runs", Path("runs")).glob("*-lmsp-*/seed0")
    assert cli.main([*samples.command("lmsp"), f"--workdir={workdir}"]) == 1
    assert 'candidate_dtype is "float32" there and "float16" here' in capsys.readouterr().err
    assert cli.main([*samples.command("lmsp"), "--preset=large"]) == 0
    assert f"{workdir} holds this run already" in capsys.readouterr().err


def test_a_stored_run_with_a_curvature_learns_on(stored):
    (workdir,) = stored[0].glob("runs/*-kl_budget-*/seed0")
    model = runs.load(workdir).learn(samples.FEATURES, samples.LABELS, epochs=1)
    assert model.state.plan.curvature.task_count == 3


def test_a_checkpoint_from_within_a_task_resumes(stored, tmp_path, monkeypatch):
    folder = shutil.copytree(stored[0] / "checkpoints", tmp_path / "checkpoints")
    progress = []
    outcome = resumable.run("kl_budget", folder, on_note=lambda _, now: progress.append(now))
    assert resumable.is_within(progress[0], task=3)
    if jaxcl.load(stored[0] / "curvature.npz").likelihood is None:
        # The interrupted task ends under the plain estimate with which it began.
        plain = methods.kl_budget(max_kl=0.002, damping=(0, 0), every=4, batch_size=32)
        monkeypatch.setitem(resumable.RUNS, "kl_budget", (plain, resumable.SGD))
        monkeypatch.setattr(likelihoods, "_SMOOTHING", 0.0)
        monkeypatch.setattr(likelihoods, "_LEAST_CURVATURE", 0.0)
    unbroken = resumable.run("kl_budget")
    np.testing.assert_allclose(outcome.params["hidden"], unbroken.params["hidden"], atol=1e-3)
