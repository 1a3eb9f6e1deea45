import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcl import methods, training
from jaxcl.training.checkpoints import storage
from jaxcl.training.checkpoints.folder import list_checkpoints
from jaxcl.training.fast_path import reduced_problem
from tests.common import KEY, init_params
from tests.resumable import LMSP_OPTIONS, RUNS, is_within, run, stream

ROOT = Path(__file__).parents[2]
unbroken = functools.cache(run)


def assert_identical(ours, expected):
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def assert_same_run(ours, expected):
    assert (ours.accuracy, ours.steps) == (expected.accuracy, expected.steps)
    assert_identical((ours.params, ours.state), (expected.params, expected.state))


def stop(name, folder, when, **options):
    def interrupt(number, progress):
        if when(progress):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(name, folder, on_note=interrupt, **options)


def names(folder):
    return [path.name for path in list_checkpoints(folder)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_method_has_a_run_to_resume():
    assert methods.METHODS.keys() <= RUNS.keys()


# A joint run has one task, and test_contract.py resumes it.
@pytest.mark.parametrize("name", [name for name in RUNS if name not in ("multitask", "lmsp_fixed")])
def test_a_run_stopped_after_a_task_and_within_the_next_ends_as_if_unbroken(name, tmp_path):
    stop(name, tmp_path, lambda progress: progress.tasks == 2)
    stage = len(RUNS[name][0].later_stages)
    stop(name, tmp_path, functools.partial(is_within, task=3, stage=stage))
    assert names(tmp_path) == ["0003-within-task-3", "0002-after-task-2", "0001-after-task-1"]
    steps = []
    resumed = run(name, tmp_path, on_note=lambda _, progress: steps.append(progress.steps))
    assert steps == [resumed.steps - 1, resumed.steps]
    assert_same_run(resumed, unbroken(name))

    training.save_state(tmp_path / "state", resumed.state, method=RUNS[name][0])
    assert_identical(training.load_state(tmp_path / "state", method=RUNS[name][0]), resumed.state)


def test_twelve_tasks_keep_their_order(tmp_path):
    stop("lrfr", tmp_path, functools.partial(is_within, task=12), count=12)
    assert_same_run(run("lrfr", tmp_path, count=12), run("lrfr", count=12))


@pytest.mark.usefixtures("not_emulated")
def test_a_run_survives_kill_9_and_has_its_folder_to_itself_until_then(tmp_path):
    command = [sys.executable, "-m", "tests.resumable", str(tmp_path), "lmsp"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "waiting\n"
            with pytest.raises(OSError, match="Another run is using"):
                run("lmsp", tmp_path)
        finally:
            child.kill()
    assert names(tmp_path) == ["0009-within-task-2", "0008-within-task-2", "0005-after-task-1"]
    (tmp_path / ".draft-of-a-killed-save").mkdir()
    assert_same_run(run("lmsp", tmp_path), unbroken("lmsp"))
    assert not list(tmp_path.glob(".draft*"))


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    stop("gpm", folder := tmp_path_factory.mktemp("stopped"), functools.partial(is_within, task=3))
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A copy of the checkpoints of a GPM run that was stopped within its third task."""
    return shutil.copytree(stopped_once, tmp_path / "stopped")


def largest_file(folder):
    return max((p for p in (folder / "arrays").rglob("*") if p.is_file()), key=os.path.getsize)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edit_header(folder, edit):
    header = json.loads((folder / "header.json").read_text())
    edit(header)
    (folder / "header.json").write_text(json.dumps(header))


DAMAGES = {
    "flipped array": lambda folder: flip_a_bit(largest_file(folder)),
    "truncated array": lambda folder: os.truncate(largest_file(folder), 100),
    "missing arrays": lambda folder: shutil.rmtree(folder / "arrays"),
    "flipped header": lambda folder: flip_a_bit(folder / "header.json"),
    "empty header": lambda folder: os.truncate(folder / "header.json", 0),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(damage, stopped):
    DAMAGES[damage](stopped / "0003-within-task-3")
    with pytest.warns(UserWarning, match="task-3 is damaged.*Falling back to 0002-after-task-2"):
        assert_same_run(run("gpm", stopped), unbroken("gpm"))
    assert names(stopped) == ["0004-after-task-3", "0002-after-task-2"]
    assert (stopped / "damaged-0003-within-task-3").is_dir()


def test_what_cannot_be_resumed_is_refused_and_left_alone(stopped):
    def refuses(cause, name="gpm", **options):
        before = contents(stopped)
        with pytest.raises(ValueError, match=cause):
            run(name, stopped, **options)
        assert contents(stopped) == before

    refuses('method is "gpm" there and "trgp" here', "trgp")
    refuses("beyond the last of these 2 tasks", count=2)
    wider = {**init_params(), "head": jnp.zeros((16, 5))}
    opening = training.open_checkpoints(stopped, RUNS["gpm"][0], wider, settings={"method": "gpm"})
    with pytest.raises(ValueError, match=r"'head' has the shape \(16, 4\) there and \(16, 5\)"):
        opening.__enter__()

    def claim_an_absurd_size(header):
        text = json.dumps(header["content"]).replace("[16, 16]", "[16000000, 16000000]")
        header.update(content=json.loads(text), crc32=zlib.crc32(text.encode()))

    edit_header(stopped / "0003-within-task-3", claim_an_absurd_size)
    refuses("would take .* GB, and the machine has")
    edit_header(stopped / "0003-within-task-3", lambda header: header.update(format_version=99))
    refuses("has format 99; upgrade jaxcl")
    for path in list_checkpoints(stopped):
        DAMAGES["empty header"](path)
    refuses("No earlier checkpoint can be used")


def test_a_setting_that_is_new_since_the_checkpoint_counts_as_its_default(stopped):
    def opening(value):
        settings, defaults = {"method": "gpm", "new": value}, {"new": 1}
        method, params = RUNS["gpm"][0], init_params()
        return training.open_checkpoints(
            stopped, method, params, settings=settings, defaults=defaults
        )

    with opening(1) as opened:
        assert opened.newest.tasks == 2
    with pytest.raises(ValueError, match="new is 1 there and 2 here"):
        opening(2).__enter__()


def test_another_machine_s_choice_of_bases_changes_nothing(stopped, monkeypatch):
    expected, free_basis = unbroken("gpm"), reduced_problem.free_basis
    monkeypatch.setattr(
        reduced_problem, "free_basis", lambda *a, **k: -free_basis(*a, **k)[:, ::-1]
    )
    assert_same_run(run("gpm", stopped), expected)


def test_steps_in_other_coordinates_cost_only_their_stage(stopped):
    method, schedule = RUNS["gpm"]
    with (
        training.open_checkpoints(
            stopped, method, init_params(), settings={"method": "gpm"}
        ) as opened,
        pytest.warns(UserWarning, match="stage that it was in starts again"),
    ):
        plain = training.learn_tasks(
            KEY, method, init_params(), stream(3), schedule=schedule, fast=False, checkpoints=opened
        )
    np.testing.assert_allclose(plain.params["hidden"], unbroken("gpm").params["hidden"], atol=1e-5)


def test_nan_names_its_step_and_leaves_the_last_good_checkpoint(tmp_path):
    good, (task, _, _) = stream(3), stream(3)[2]()
    spoilt = task.replace(inputs=task.inputs.at[7].set(jnp.nan))
    with pytest.raises(FloatingPointError, match=r"nan at step [1-6] in epoch 1 of task 3"):
        run("finetune", tmp_path, tasks=[*good[:2], lambda: (spoilt, task)], interval=0)
    assert_same_run(run("finetune", tmp_path), unbroken("finetune"))


@contextlib.contextmanager
def files_of_at_most(nbytes):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_that_takes_no_more_gives_one_line_and_leaves_nothing_behind(tmp_path, caplog):
    state = methods.MethodState(np.random.default_rng(0).random(2**20))
    with files_of_at_most(2**20), pytest.raises(OSError, match="Cannot write") as caught:
        training.save_state(tmp_path / "state", state, method=methods.finetune())
    assert str(caught.value) == f"Cannot write {tmp_path / 'state'}: File too large."
    assert not list(tmp_path.iterdir())
    assert not caplog.records


def test_all_kinds_of_leaves_and_keys_come_back_as_they_were(tmp_path):
    shared, method = jnp.arange(1000, dtype=jnp.bfloat16), methods.finetune()
    memory = {10: np.zeros((3, 0)), 2: (shared, [shared, None, "text", 1e-3, np.int64(2**40)])}
    training.save_state(tmp_path / "a", methods.MethodState(memory, KEY), method=method)
    loaded = training.load_state(tmp_path / "a", method=method)
    assert_identical(loaded.memory, memory)
    assert list(loaded.memory) == [10, 2]
    assert loaded.memory[2][0] is loaded.memory[2][1][0]
    assert loaded.plan == KEY
    with pytest.raises(FileExistsError, match="not overwritten"):
        training.save_state(tmp_path / "a", methods.MethodState(), method=method)


def test_only_a_method_s_own_records_are_saved_or_built(tmp_path):
    state = unbroken("gpm").state
    with pytest.raises(TypeError, match="A Constraint cannot be saved"):
        training.save_state(tmp_path / "a", state, method=methods.finetune())
    training.save_state(tmp_path / "a", state, method=methods.gpm())
    with pytest.raises(ValueError, match="holds a Constraint, which this method does not have"):
        training.load_state(tmp_path / "a", method=methods.lrfr())


@pytest.mark.parametrize("name", ["cuber", "lmsp", "lmsp_fixed", "lrfr"])
def test_stored_checkpoints_of_format_1_resume(name, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests" / "stored" / f"checkpoints_v1_{name}", tmp_path / "a")
    assert storage.read_stored(list_checkpoints(folder)[0]).arrays
    if name in LMSP_OPTIONS:  # With the options that these runs began with.
        plain = methods.lmsp(**LMSP_OPTIONS[name], sweeps=8, whiten=False, warm_start=False)
        monkeypatch.setitem(RUNS, name, (plain, RUNS[name][1]))
    outcome, expected = run(name, folder), run(name)
    assert outcome.steps == expected.steps
    for task in range(3):
        ours, served = (
            RUNS[name][0].task_params(o.state, o.params, task) for o in (outcome, expected)
        )
        np.testing.assert_allclose(ours["hidden"], served["hidden"], atol=1e-3)
