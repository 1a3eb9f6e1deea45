import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from jaxcl import cli
from jaxcl._scenarios import builders
from jaxcl.cli import subcommands
from jaxcl.cli.arguments import parse_run
from jaxcl.methods import METHODS
from jaxcl.runs.execution import Run
from tests.made_up import write_dataset

SHORT = ["run", "--method=gpm", "--tasks=2", "--epochs=1", "--workdir=out"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Run, "execute", lambda *_: pytest.fail("Training began."))


@pytest.mark.slow
def test_the_bare_command_shows_lmsp_beside_fine_tuning(capsys):
    assert cli.main(["run"]) == 0
    runs = [
        json.loads(path.read_text()) for path in sorted(Path("runs").glob("*/seed0/results.json"))
    ]
    finetune, lmsp = runs
    assert (finetune["method"], lmsp["method"]) == ("finetune", "lmsp")
    assert lmsp["acc"] > max(88, finetune["acc"] + 3)
    assert finetune["bwt"] < -4 < -1 < lmsp["bwt"]
    assert lmsp["needs_task_id"]
    assert min(lmsp["bytes"].values()) > 0

    printed = capsys.readouterr()
    for run in runs:
        assert "".join(f"{value:7.2f}" for value in run["accuracy"][-1]) in printed.out
    assert "left" in printed.err
    (figure,) = Path("runs").glob("demo-lmsp-*/seed0/accuracy.png")
    assert figure.read_bytes().startswith(b"\x89PNG")


def test_a_run_writes_its_results_and_never_replaces_anothers(capsys, request):
    assert cli.main(SHORT) == 0
    assert not Path("runs").exists()
    content = Path("out/results.json").read_text()
    results = json.loads(content)
    (first,), (then, second) = results["accuracy"]
    assert (results["acc"], results["bwt"]) == pytest.approx(((then + second) / 2, then - first))
    assert (results["format_version"], results["benchmark"], results["seed"]) == (2, "demo", 0)
    assert (results["steps"], results["needs_task_id"]) == (2 * 360, False)
    assert results["config"]["protocol"]["epochs"] == 1
    assert results["bytes"]["model"] == 4 * 89_400
    assert {"train", "boundary", "compile", "total"} <= set(results["seconds"])
    assert {"jax", "devices"} <= set(results["environment"])

    request.getfixturevalue("no_training")
    assert cli.main(SHORT) == cli.main([*SHORT, "--traceback"]) == 0
    assert cli.main([*SHORT, "--seed=1"]) == 1
    assert "seed is 0 there and 1 here" in capsys.readouterr().err
    assert cli.main([*SHORT, "--config.method.energy=0.9"]) == 1
    assert "method.energy is [0.95, 0.99, 0.99] there and 0.9 here" in capsys.readouterr().err
    assert Path("out/results.json").read_text() == content


def test_the_optimizer_and_its_decay_reach_the_schedule(monkeypatch):
    schedules = []
    monkeypatch.setattr(Run, "execute", lambda run, *_: sys.exit(schedules.append(run.schedule)))
    with pytest.raises(SystemExit):
        cli.main([*SHORT, "--config.protocol.optimizer=adam", "--config.protocol.weight_decay=0.1"])
    assert (schedules[0].optimizer, schedules[0].weight_decay) == ("adam", 0.1)


def test_settings_can_be_overridden():
    flags = ["--config.method.rank=7", "--config.method.scaling_rank=(3,4,5)", "--epochs", "2"]
    config = parse_run([*flags, "--preset=paper", "--config.protocol.learning_rate", "1"]).config
    assert (config.method.rank, config.method.scaling_rank, config.method.scaling) == (
        7,
        (3, 4, 5),
        "diagonal",
    )
    assert (config.protocol.epochs, config.protocol.learning_rate) == (2, 1.0)
    assert parse_run(["--method=gpm", "--config.method.energy=0.9"]).config.method.energy == (0.9,)
    unset = parse_run(["--benchmark=cifar100_10", "--method=lrfr", "--config.method.factor=None"])
    assert unset.config.method.factor is None


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train", "Unknown command 'train'"),
        ("list all", "no arguments"),
        ("list --traceback=maybe", "traceback"),
        ("report --traceback nowhere", "no results.json in nowhere"),
        ("run --traceback --metod=gpm", "metod"),
        ("run --traceback --method=sgd", "choose from lmsp"),
        ("run --traceback --dataset=nothing.npz", "no file or folder nothing.npz"),
        ("run gpm", "Unexpected argument 'gpm'"),
        ("run --metod=gpm", "metod"),
        ("run --method=sgd", "choose from lmsp"),
        ("run --benchmark=cifar", "Unknown benchmark"),
        ("run --preset=best", "Unknown preset"),
        ("run --workdir=gs://bucket/run", "--workdir must be a local path"),
        ("run --data_dir=s3://bucket/data", "--data_dir must be a local path"),
        ("run --dataset=https://host.invalid/a.npz", "--dataset must be a local path"),
        ("report gs://bucket/runs", "must be a local path"),
        ("run --benchmark=pmnist", "train-images-idx3-ubyte.gz"),
        ("run --tasks=0", "tasks must be"),
        ("run --epochs=many", "epochs"),
        ("run --seed=-1", "seed must be"),
        ("run --config.method.ranks=3", "Unknown setting --config.method.ranks"),
        ("run --config.method.rank=2.5", "rank"),
        ("run --config.method.top_k=99999999999", "top_k must be below"),
        ("run --config.method.anchors=10000000", "anchors × rank"),
        ("run --data_dir=~no-such-user/data", "home folder"),
        ("run --config.method.kernel=box", "Unknown kernel"),
        ("run --config.method.scaling_rank=(1,2)", "2 values"),
        ("run --config.method.scaling_rank=(1,", "scaling_rank"),
        ("run --method=gpm --config.method.energy=1.5", "energy must be"),
        ("run --config.protocol.learning_rate=nan", "learning_rate"),
        ("run --config.protocol.evaluate_on=train", "evaluate_on"),
        ("run --config.protocol.optimizer=lion", "Unknown optimizer 'lion'"),
        ("run --config.protocol.weight_decay=-1", "weight_decay must be"),
        ("run --config.method.rank=None", "rank"),
        ("run --checkpoint_interval=-1", "checkpoint_interval must be"),
        ("run --scenario=permute", "needs --dataset"),
        ("run --benchmark=own_split", "Unknown benchmark"),
        ("run --dataset=a_file --benchmark=demo", "not both"),
        ("run --dataset=a_file --scenario=rotate", "Unknown scenario"),
        ("run --dataset=.", "Give a --workdir outside --dataset"),
        ("run --dataset=a_file", "neither an .npz file nor a folder"),
        ("run --dataset=nothing.npz", "no file or folder nothing.npz"),
        ("run --workdir=a_file/out", "a_file"),
        ("run --workdir=foreign", "not a jaxcl results file"),
        ("run --workdir=newer", "upgrade jaxcl"),
    ],
)
def test_a_mistake_gives_one_line_before_any_training(command, cause, capsys):
    Path("a_file").touch()
    for folder, content in (("foreign", "[]"), ("newer", '{"format_version": 99}')):
        Path(folder).mkdir()
        Path(folder, "results.json").write_text(content)
    assert cli.main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not line.startswith("jaxcl: unexpected")
    assert not Path("runs").exists()


def test_a_mistake_that_is_found_while_jax_traces_is_no_bug(capsys):
    write_dataset("cifar100", Path("data"), train_per_class=1, test_per_class=1)
    assert cli.main(["run", "--benchmark=cifar100_10", "--config.protocol.shortcut=none"]) == 1
    assert capsys.readouterr().err.startswith("jaxcl: Unknown shortcut 'none'")


BUGS = {
    "KeyError": lambda *_: {}["missing"],
    "ValueError": lambda *_: np.ones(2) + np.ones(3),
}


@pytest.mark.parametrize("kind", BUGS)
@pytest.mark.parametrize(
    ("command", "function"),
    [("run", "_finish_seeds"), ("report .", "find_results"), ("list", "get_config")],
)
def test_a_bug_is_one_line_or_on_request_a_traceback(command, function, kind, monkeypatch, capsys):
    monkeypatch.setattr(subcommands, function, lambda *_, **__: BUGS[kind]())
    assert cli.main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"jaxcl: unexpected {kind}: ")
    assert "--traceback" in line
    for arguments in (f"{command} --traceback", f"--traceback {command}"):
        assert cli.main(arguments.split()) == 1
        first, *frames, last = capsys.readouterr().err.splitlines()
        assert (first, last.partition(":")[0]) == ("Traceback (most recent call last):", kind)
        assert any(function in frame for frame in frames)


def test_a_value_error_that_jaxcl_did_not_raise_on_purpose_is_a_bug(monkeypatch, capsys):
    # `round` raises this from C code, so the innermost Python frame is jaxcl's.
    monkeypatch.setattr(builders, "_PERMUTED_VALIDATION_SHARE", float("nan"))
    assert cli.main(SHORT) == 1
    assert capsys.readouterr().err.startswith("jaxcl: unexpected ValueError: ")


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 GB\nMore"),
        jax.errors.JaxRuntimeError(
            "INTERNAL: Error dispatching computation: Out of memory allocating 9 bytes."
        ),
    ],
)
def test_running_out_of_memory_is_named(error, monkeypatch, capsys):
    monkeypatch.setattr(subcommands, "get_config", mock.Mock(side_effect=error))
    assert cli.main(["list"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jaxcl: out of memory.")


def test_the_traceback_flag_changes_neither_the_runs_nor_their_folders(monkeypatch):
    def runs(*flags):
        monkeypatch.setattr(subcommands, "finish_with_progress", finish := mock.Mock())
        monkeypatch.setattr(subcommands, "_print_results", mock.Mock())
        assert cli.main(["run", *flags]) == 0
        return [(call.args[0].identity, call.args[1]) for call in finish.call_args_list]

    assert len(runs()) == 2
    assert runs("--traceback") == runs()


def test_list_and_help(capsys):
    assert cli.main(["list"]) == cli.main(["run", "--help"]) == 0
    printed = capsys.readouterr().out
    for word in (*METHODS, "pmnist", "demo", "anchors=", "--data_dir", "--traceback"):
        assert word in printed


@pytest.mark.slow
def test_the_exit_status_reaches_the_shell():
    command = [sys.executable, "-m", "jaxcl", "run", "--method=sgd"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("jaxcl: Unknown method")


def test_several_seeds_are_the_runs_of_each_and_share_their_compiled_code(capsys):
    assert cli.main([*SHORT, "--seeds=3,1", "--compilation_cache=compiled"]) == 0
    assert " ± " in capsys.readouterr().out
    assert cli.main([*SHORT, "--seed=1", "--workdir=alone"]) == 0
    three, one, alone = (
        json.loads(Path(name, "results.json").read_text())
        for name in ("out/seed3", "out/seed1", "alone")
    )
    assert (three["seed"], one["seed"]) == (3, 1)
    assert one["accuracy"] == alone["accuracy"] != three["accuracy"]


@pytest.mark.slow
def test_a_second_process_compiles_nothing_that_the_first_did(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    np.savez("data.npz", x=np.eye(2)[np.arange(40) % 2], y=np.arange(40) % 2)

    def compiled(home, *flags):
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path(home).absolute()))
        small = ["--dataset=data.npz", "--method=finetune", "--tasks=1", "--epochs=1"]
        command = [sys.executable, "-m", "jaxcl", "run", *small, f"--workdir={home}/out", *flags]
        subprocess.run(command, check=True)
        return set(Path().rglob("*-cache"))

    first = compiled("first")
    folder = Path("first/jaxcl/compiled").absolute()
    assert {path.absolute().parent for path in first} == {folder}
    assert any("run_looped" in path.name for path in first)
    assert compiled("second", f"--compilation_cache={folder}") == first


def test_a_cache_that_cannot_be_made_costs_only_a_warning(capsys):
    Path("file").touch()
    assert cli.main([*SHORT, "--compilation_cache=file/compiled"]) == 0
    assert "Compiled code cannot be kept in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seeds=0,0"], "different whole numbers"),
        (["--seeds=0,,1"], "different whole numbers"),
        (["--seeds=0,4294967296"], "seed must be between"),
        (["--seeds=0,1", "--seed=2"], "not both"),
        (["--processes=2"], "--coordinator=HOST:PORT with"),
        (["--coordinator=127.0.0.1:1", "--processes=2", "--process_id=2"], "process_id must"),
    ],
)
def test_unclear_seeds_and_processes_are_refused(flags, cause):
    with pytest.raises(ValueError, match=cause):
        parse_run(flags)
