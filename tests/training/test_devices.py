"""Several devices and processes give one device's results, and nothing assumes a CPU."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcl import cli, runs
from jaxcl.cli import jax_setup
from jaxcl.methods import Variables
from jaxcl.training import epochs
from jaxcl.training.fast_path import reduced_problem as fast_path
from jaxcl.training.optimizers import Rates
from jaxcl.training.problem import Problem
from tests import batch_norm, on_devices, resumable
from tests.common import KEY, init_params, make_task
from tests.made_up import random_parts

ROOT = Path(__file__).parents[2]
RATES = Rates(0.1, 0.1, 0.1)
ON_CPU = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}


@pytest.mark.slow
def test_on_four_devices(tmp_path):
    command = [sys.executable, "-m", "tests.on_devices", tmp_path / "learnt.pickle"]
    subprocess.run(
        command, env=os.environ | ON_CPU | {"JAX_NUM_CPU_DEVICES": "4"}, check=True, timeout=900
    )
    learnt = pickle.loads((tmp_path / "learnt.pickle").read_bytes())
    chex.assert_trees_all_close(learnt, on_devices.whole_methods(), atol=2e-4)


@pytest.fixture
def features(tmp_path):
    """The flags for two small tasks, on an MLP whose layers have one shape."""
    labels = np.arange(400) % 4
    rows = np.random.default_rng(0).normal(size=(400, 16)) + 2 * np.eye(16)[labels]
    np.savez(tmp_path / "data.npz", x=rows, y=labels)
    return [f"--dataset={tmp_path / 'data.npz'}", "--tasks=2", "--config.protocol.width=1"]


@pytest.fixture
def start_two(tmp_path):
    """Starts `jaxcl run` twice on loopback, each in a folder of its own."""
    started = []

    def start(*flags, second=()):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            cluster = [f"--coordinator=127.0.0.1:{unused.getsockname()[1]}", "--processes=2"]
        for index, own in enumerate(((), second)):
            (folder := tmp_path / f"process{index}").mkdir(exist_ok=True)
            command = ["-m", "jaxcl", "run", *flags, *own, *cluster, f"--process_id={index}"]
            with (tmp_path / f"{index}.log").open("w") as log:
                options = {"env": os.environ | ON_CPU, "stdout": log, "stderr": log}
                started.append(subprocess.Popen([sys.executable, *command], cwd=folder, **options))
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def statuses(processes):
    return [process.wait(timeout=900) for process in processes]


def assert_same_model(one, other, **options):
    one, other = (runs.load(folder, **options) for folder in (one, other))
    for task in range(one.task_count):
        served = (m.method.task_params(m.state, m.params, task) for m in (one, other))
        chex.assert_trees_all_close(*served, atol=1e-3)


@pytest.mark.slow
def test_two_processes_equal_one_with_batch_norm_and_only_the_first_writes(tmp_path, start_two):
    images, labels = random_parts("cifar10", train_per_class=5, test_per_class=1)[0]
    np.savez(tmp_path / "data.npz", x=images[:, :8, :8], y=labels)
    flags = [f"--dataset={tmp_path / 'data.npz'}", "--method=gpm", "--tasks=2", "--epochs=1"]
    flags += ["--network=tests.batch_norm:BatchStatistics"]
    pair = start_two(*flags, "--workdir=out", f"--compilation_cache={tmp_path / 'cache'}")
    assert cli.main(["run", *flags, f"--workdir={tmp_path / 'alone'}"]) == 0
    assert statuses(pair) == [0, 0]
    assert not list((tmp_path / "process1").iterdir())
    assert not (tmp_path / "cache").exists()
    results = json.loads((tmp_path / "process0/out/results.json").read_text())
    assert results["environment"]["devices_used"] == 2
    assert_same_model(
        tmp_path / "alone", tmp_path / "process0/out", network=batch_norm.BatchStatistics
    )


@pytest.mark.slow
def test_two_processes_resume_lmsp_from_a_shared_folder(tmp_path, start_two, features):
    flags = [
        *features,
        "--method=lmsp",
        "--epochs=1",
        "--config.method.anchors=3",
        "--config.method.rank=4",
    ]
    pair = start_two(*flags, f"--workdir={tmp_path / 'out'}")
    while not list(tmp_path.glob("out/checkpoints/*-after-task-1")) and pair[0].poll() is None:
        time.sleep(0.05)
    for process in pair:
        process.send_signal(signal.SIGKILL)
    assert statuses(pair) == [-signal.SIGKILL] * 2
    pair = start_two(*flags, f"--workdir={tmp_path / 'out'}")
    assert cli.main(["run", *flags, f"--workdir={tmp_path / 'alone'}"]) == 0
    assert statuses(pair) == [0, 0]
    assert "Resuming" in (tmp_path / "0.log").read_text()
    alone, shared = (
        json.loads((tmp_path / n / "results.json").read_text()) for n in ("alone", "out")
    )
    assert shared["diagnostics"]["ranks"] == alone["diagnostics"]["ranks"]
    assert shared["accuracy"][-1] == pytest.approx(alone["accuracy"][-1], abs=0.5)


@pytest.mark.slow
def test_a_signal_to_one_process_stops_both_with_a_checkpoint(tmp_path, start_two, features):
    flags = ["--method=finetune", "--epochs=100000", f"--workdir={tmp_path / 'out'}"]
    pair = start_two(*features, *flags)
    while "loss" not in (tmp_path / "0.log").read_text() and pair[0].poll() is None:
        time.sleep(0.05)
    pair[1].send_signal(signal.SIGTERM)
    assert statuses(pair) == [128 + signal.SIGTERM] * 2
    assert list(tmp_path.glob("out/checkpoints/*-within-task-*"))


@pytest.mark.slow
def test_processes_with_other_settings_both_stop(tmp_path, start_two, features):
    assert statuses(start_two(*features, "--method=gpm", second=["--seed=1"])) == [1, 1]
    for index in range(2):
        assert "differ in their settings" in (tmp_path / f"{index}.log").read_text()


def test_only_auto_leaves_the_cluster_for_jax_to_detect(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
    for cluster in (jax_setup.Cluster(), jax_setup.Cluster("127.0.0.1:1", 2, 0)):
        with jax_setup.on_all_devices(cluster):
            pass
    assert calls[0] == ((), {})
    assert calls[1][1] == {
        "coordinator_bind_address": "127.0.0.1:1",
        "cluster_detection_method": "deactivate",
    }


def second_task(name):
    """The problem with which the loop would start it."""
    (method, schedule), params = resumable.RUNS[name], init_params()
    old, new = (make().train for make in resumable.stream(2))
    state = method.before_task(KEY, method.init(params, old), params, old)
    for prepare in method.later_stages:
        state = prepare(KEY, state, params, old)
    state, params = method.after_stages(KEY, state, params, old)
    state = method.before_task(KEY, method.after_task(KEY, state, params, old), params, new)
    variables = Variables(params, state.extra)
    problem = Problem.start(method.step, new, state.plan, variables, schedule.optimizer_settings)
    return fast_path.speed_up(problem, batch_size=4)


def test_a_single_step_reuses_the_buffers_that_it_is_given():
    problem = second_task("adam_nscl")
    carry = jax.tree.map(jnp.copy, problem.carry)
    epochs._take_step(problem.constants, RATES, carry, KEY, jnp.arange(4))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(carry[1]))


@pytest.mark.parametrize(("layout", "is_looped"), [(None, True), (("NCHW", "OIHW", "NCHW"), False)])
def test_on_a_cpu_lax_convolutions_stay_out_of_loops(layout, is_looped, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")

    def model(params, inputs):
        images = inputs.reshape(-1, 4, 2, 2)
        if layout:
            kernel = params["hidden"][:4].reshape(4, 4, 2, 2)
            images = jax.lax.conv_general_dilated(
                images, kernel, (1, 1), "SAME", None, None, layout
            )
        return images.reshape(len(inputs), -1) @ params["head"]

    task, rule = make_task(0, resumable.BASIS, apply_fn=model), resumable.RUNS["finetune"][0].step
    problem = Problem.start(rule, task, None, Variables(init_params(), None))
    assert epochs.choose_chunking(problem, batch_size=4).is_looped == is_looped
