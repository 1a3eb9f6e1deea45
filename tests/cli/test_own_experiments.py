"""A researcher's own scenario, network, method and settings, from the command to a prediction."""

import csv
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxcl import cli, methods, runs, training
from jaxcl.benchmarks import make_dataset, make_stream
from jaxcl.cli.arguments import parse_run
from jaxcl.runs.results import read_results
from tests import own_code
from tests.common import KEY
from tests.made_up import save_image

NAMES = np.array(["007", "=SUM(1)", 'a,"b"', "émeu", "x", "y"])
LABELS = np.arange(160) % 4
FEATURES = np.random.default_rng(0).normal(size=(160, 8)) + 8 * np.eye(8)[LABELS]
CLASSES = ["--dataset=a.npz", "--scenario=classes", "--tasks=2"]
NARROW = "--config.protocol.width=1"
FAST = "--config.protocol.learning_rate=0.2"
STORED = Path(__file__).parents[1] / "stored" / "run_v1_classes"


@pytest.fixture(autouse=True)
def beside_the_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    np.savez(
        "a.npz", x_train=FEATURES, y_train=NAMES[LABELS], x_test=FEATURES, y_test=NAMES[LABELS]
    )
    np.save("x.npy", FEATURES)
    shutil.copy(own_code.__file__, "mine.py")
    yield
    sys.modules.pop("mine", None)


def run(*flags, workdir="out"):
    assert cli.main(["run", f"--workdir={workdir}", FAST, *flags]) == 0
    return read_results(Path(workdir))


def predicted(*arguments):
    assert cli.main(["predict", *arguments, "--output=labels.csv"]) == 0
    with Path("labels.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def fails(command, cause, capsys):
    capsys.readouterr()
    assert cli.main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "unexpected" not in line


def test_a_class_incremental_run_logs_predicts_and_learns_on(capsys):
    spare = "--config.protocol.spare_classes=1"
    results = run(*CLASSES, NARROW, spare, "--method=er", "--epochs=5", "--tensorboard")
    assert (results["needs_task_id"], "acc_without_task_id" in results) == (False, False)
    lines = list(map(json.loads, Path("out/epochs.jsonl").read_text().splitlines()))
    assert [(line["task"], line["epoch"]) for line in lines] == [
        (task, epoch) for task in (1, 2) for epoch in range(1, 6)
    ]
    assert lines[-1]["steps"] == results["steps"]
    (events,) = Path("out/tensorboard").glob("events.out.tfevents.*")
    assert events.read_bytes().count(b"loss/training") == 10
    assert "tensorflow" not in sys.modules

    rows = predicted("out", "x.npy")
    written = np.array(["007", "'=SUM(1)", 'a,"b"', "émeu"])
    correct = [row["label"] for row in rows] == written[LABELS]
    assert 100 * correct.mean() == pytest.approx(results["acc"])
    assert results["acc"] > 85
    assert (rows[7]["file"], rows[7]["index"]) == ("x.npy", "7")
    assert predicted("out", "a.npz", "--array=x_test")[7]["label"] == rows[7]["label"]
    capsys.readouterr()
    assert predicted("out", "x.npy", "--task=1") == rows
    assert "--task has no effect here" in capsys.readouterr().err
    np.save("other.npy", FEATURES[:, :5])
    np.save("empty.npy", FEATURES[:0])
    for arguments, cause in [
        ("out", "Name a run's folder and some files"),
        ("out a.npz", "with --array=NAME"),
        ("out x.npy other.npy", "other.npy: inputs has the shape (160, 5)"),
        ("out empty.npy", "empty.npy: inputs must be numbers"),
        ("out x.npy gone.png", "no file or folder gone.png"),
        ("out mine.py", "mine.py is none of"),
        ("out x.npy --task=0", "--task must be a number in [1, 2]"),
        ("out x.npy --output=x.npy", "must end in .csv"),
        ("out x.npy --network=mine:Linen", "leave out network"),
        (". x.npy", "such as out"),
    ]:
        fails(f"predict {arguments}", cause, capsys)

    model, new = runs.load("out"), FEATURES[:40] + 8 * (np.eye(8)[4] - np.eye(8)[LABELS[:40]])
    with pytest.raises(ValueError, match=r"brings 2 classes, .* has 1 spare"):
        model.learn(new, NAMES[4 + LABELS[:40] % 2])
    more = model.learn(new, ["x"] * 40, epochs=10)
    assert more.all_classes == (*model.all_classes, "x")
    assert np.mean(more.predict(new, task=None) == "x") > 0.9


@pytest.mark.parametrize(
    "flags",
    [["--scenario=split", "--method=finetune"], ["--scenario=classes", "--method=separate"]],
)
def test_a_run_that_had_the_id_also_reports_its_accuracy_without(flags, capsys):
    results = run("--dataset=a.npz", "--tasks=2", NARROW, "--allow_task_id", *flags)
    assert "ACC without id" in capsys.readouterr().out
    model = runs.load("out")
    logits = [model.logits(FEATURES, task=task) for task in range(2)]
    best = np.hstack([logits[0][:, :2], logits[1][:, -2:]]).argmax(axis=1)
    assert results["needs_task_id"]
    assert results["acc_without_task_id"] == pytest.approx(100 * np.mean(best == LABELS))
    np.testing.assert_array_equal(model.predict(FEATURES, task=None), NAMES[best])
    assert {row["label"] for row in predicted("out", "x.npy", "--task=2")[2::4]} == {'a,"b"'}


def test_domains_of_images_are_one_task_each_and_files_get_their_labels():
    for domain, side in (("small", 4), ("large", 8)):
        for index in range(40):
            image = np.random.default_rng(index).integers(0, 60, (side, side), np.uint8)
            image[: side // 2] += np.uint8(190 * (index % 2))
            save_image(Path(domain, ("dark", "lit")[index % 2], f"-{index}.png"), image)
    flags = ["--dataset=small", "--dataset=large", "--scenario=domains", "--method=finetune"]
    results = run(*flags, NARROW, "--config.protocol.network=mlp")
    assert (results["accuracy"], results["needs_task_id"]) == ([[100], [100, 100]], False)
    shutil.copy("large/lit/-1.png", "@one.png")
    rows = predicted("out", "@one.png", "small")
    assert (len(rows), rows[0]["file"], rows[0]["label"]) == (41, "'@one.png", "lit")
    assert all(row["label"] == Path(row["file"]).parent.name for row in rows[1:])


def test_own_code_is_reported_beside_ours_and_never_imported_by_its_run(capsys):
    own = ["--network=mine:sequential", "--config.network.width=6", "--method=mine:stay_close"]
    results = run(*CLASSES, *own, "--config.method.weight=0.5", workdir="runs/a")
    assert results["config"]["method"] == {"weight": 0.5, "note": None}
    assert results["bytes"]["model"] == 4 * (8 * 6 + 6 * 4)
    assert run(*CLASSES, *own, workdir="runs/b")["accuracy"][0] == results["accuracy"][0]
    run(*CLASSES, "--method=finetune", workdir="runs/c")
    names = "--network=mine:sequential --method=mine:stay_close"
    assert len(predicted("runs/a", "x.npy", *names.split())) == 160

    del sys.modules["mine"]
    assert cli.main(["report", "runs", "--format=csv"]) == 0
    rows = list(csv.DictReader(Path("report.csv").read_text().splitlines()))
    assert {row["Benchmark"] for row in rows} == {"own_classes, custom scale"}
    assert [row["Method"] for row in rows] == [
        "mine:stay_close (network=mine:sequential, weight=0.5, learning_rate=0.2)",
        "mine:stay_close (network=mine:sequential, weight=1.0, learning_rate=0.2)",
        "finetune (learning_rate=0.2)",
    ]
    fails("predict runs/a x.npy", "mine:stay_close, which loading does not import", capsys)
    assert "mine" not in sys.modules

    again = f"run {' '.join([*CLASSES, *own, FAST])} --workdir=runs/b"
    Path("mine.py").write_text(Path("mine.py").read_text() + "# A comment.\n")
    assert cli.main(again.split()) == 0
    Path("mine.py").write_text(Path("mine.py").read_text() + "CHANGED = True\n")
    fails(again, "holds another run: code_checksum.method is", capsys)


@pytest.mark.parametrize(
    ("network", "scenario"), [("Linen", "split"), ("NNX", "classes"), ("Linen", "permute")]
)
def test_an_own_network_has_its_modes_and_its_statistics_are_frozen_with_it(network, scenario):
    flags = [f"--network=mine:{network}", "--config.network.rate=0.1", f"--scenario={scenario}"]
    results = run("--dataset=a.npz", "--tasks=2", "--method=gpm", *flags)
    assert (results["accuracy"][0][0] > 90, results["test_statistics"]) == (True, "running")
    assert len(results["diagnostics"]["ranks"]) == 2 - (scenario == "split")
    factory = getattr(sys.modules["mine"], network)
    model = runs.load("out", network=factory)
    shutil.rmtree("out/checkpoints/0002-after-task-2")
    with pytest.warns(UserWarning, match="only the model after task 1"):
        first = runs.load("out", network=factory)
    statistics = [jax.tree.leaves(each.params["batch_stats"]) for each in (first, model)]
    np.testing.assert_array_equal(*statistics)
    assert np.all(statistics[0][0] != 0)

    task = model._scenario.task(0, make_dataset(FEATURES, LABELS % 2).test)
    losses = {
        float(jax.jit(type(task).training_loss)(task, model.params, key)[0])
        for key in jax.random.split(KEY)
    }
    assert len(losses) == 2


@pytest.mark.usefixtures("cpu_precision")
def test_a_stored_run_with_a_shared_head_and_an_own_network_opens():
    with pytest.warns(UserWarning, match="code of .* has changed"):
        model = runs.load(STORED, network=own_code.sequential)
    expected = json.loads((STORED / "logits.json").read_text())
    np.testing.assert_allclose(model.logits(FEATURES[:4], task=None), expected, atol=1e-4)
    assert model.all_classes == (2, 3, 1, 0)


@pytest.mark.parametrize(
    "setting", [lambda: jax.threefry_partitionable(False), lambda: jax.default_prng_impl("rbg")]
)
def test_a_permuted_model_does_not_depend_on_jaxs_random_settings(setting, capsys):
    flags = "--dataset=a.npz --scenario=permute --tasks=1 --method=finetune"
    run(*flags.split())
    expected = runs.load("out").logits(FEATURES, task=0)
    with setting():
        np.testing.assert_array_equal(runs.load("out").logits(FEATURES, task=0), expected)
        fails(f"run {flags} {FAST} --workdir=out", "holds another run: jax_settings.", capsys)
        with pytest.warns(UserWarning, match="does not record JAX's random settings"):
            permuted = runs.load(STORED.with_name("run_v1_permute"))
    with pytest.raises(ValueError, match="must be told the task"):
        permuted.predict(FEATURES, task=None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--method=absent:make", "Cannot import --method=absent:make: No module named 'absent'"),
        ("--method=mine:absent", "has no attribute 'absent'"),
        ("--method=mine.py:stay_close", "must be MODULE:FACTORY"),
        ("--network=mlp", "must be MODULE:FACTORY"),
        ("--method=mine:Linen", "returned a Linen, not a methods.Method"),
        ("--network=mine:stay_close", "returned a Method. It must return a Linen module"),
        ("--network=mine:sequential", "mine:sequential needs --config.network.width"),
        (
            "--network=mine:Linen --config.network.depth=2",
            "choose from network.hidden, network.rate",
        ),
        (
            "--dataset=a.npz --network=mine:Linen " + NARROW,
            "Unknown setting --config.protocol.width",
        ),
        ("--dataset=a.npz --shuffle_classes", "Unknown setting --shuffle_classes"),
        ("--dataset=a.npz --dataset=a.npz", "give --scenario=domains"),
        ("--dataset=a.npz --scenario=domains --method=gpm", "two or more data sets"),
        ("--dataset=a.npz --scenario=domains --tasks=3", "Unknown setting --tasks"),
        ("--dataset=a.npz --scenario=classes --method=lmsp", "method must be told the task"),
    ],
)
def test_a_mistake_in_ones_own_experiment_is_named(flags, cause, capsys):
    fails(f"run {flags}", cause, capsys)


CONFIGS = {
    "a.toml": 'method = "gpm"\nseeds = [1, 2]\nepochs = 9\n[config.method]\nenergy = [0.9, 1e-1]\n'
    "[config.protocol]\nlearning_rate = 1e-3\n",
    "a.yaml": "\ufeffmethod: gpm\r\nseeds: [1, 2]\r\nepochs: 9\r\nconfig:\r\n"
    "  method: {energy: [0.9, 1e-1], max_rank: null}\r\n  protocol.learning_rate: 1e-3\r\n",
    "a.JSON": '{"method": "gpm", "seeds": "1,2", "epochs": 9, "config.method.energy": [0.9, 0.1],'
    '"config": {"protocol": {"learning_rate": 0.001}}}',
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_file_holds_flags_and_the_command_line_overrides_it(name):
    Path(name).write_bytes(CONFIGS[name].encode())
    flags = "--method=gpm --config.method.energy=(0.9,0.1) --config.protocol.learning_rate=0.001"
    request = parse_run(["--config.protocol.epochs=2", "--config", name])
    assert request.config == parse_run([*flags.split(), "--epochs=2"]).config
    assert list(request.seeds) == [1, 2]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "seed: 1\nseed: 2", "it sets seed twice"),
        ("a.json", '{"seed": 1, "seed": 2}', "it sets seed twice"),
        ("a.toml", "[protocol]\nepochs = 1", "sets protocol.epochs, which is not a flag"),
        ("a.toml", "config.method.ranks = 1", "Unknown setting --config.method.ranks"),
        ("a.toml", 'method = ["gpm", "er"]', "method takes one value"),
        ("a.toml", "method = gpm", "Cannot read a.toml: Invalid value (at line 1"),
        ("a.yaml", "method: [gpm", "Cannot read a.yaml: while parsing"),
        ("a.yaml", "", "it must hold the names of flags"),
        ("a.yaml", "method:", "method has no value"),
        ("a.toml", "dataset = []", "dataset has no value"),
        ("a.py", "", "choose from .toml"),
    ],
)
def test_a_bad_config_file_is_named(name, text, cause, capsys):
    Path(name).write_text(text)
    fails(f"run --config={name}", cause, capsys)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method=er --method=gpm", "--method is given more than once"),
        ("--config.protocol.epochs=1 --epochs=3", "only the last counts"),
        ("--config.method.rank=1 --config.method.rank=2", "only the last counts"),
        ("--dataset=a.npz --download", "--download has no effect"),
        ("--dataset=a.npz --data_dir=data", "--data_dir has no effect"),
        ("--method=mine:stay_close --preset=paper", "--preset has no effect"),
        ("--method=finetune --preset=paper", "--preset has no effect"),
        ("--method=gpm --preset=large", "--preset has no effect"),
        ("--workdir=", "--workdir has no effect"),
    ],
)
def test_a_flag_without_effect_draws_a_warning(flags, message):
    with pytest.warns(UserWarning, match=message):
        config = parse_run(flags.split()).config
    assert config.protocol.epochs != 1


def test_the_flags_for_images_draw_a_warning_on_feature_vectors():
    request = parse_run([*CLASSES, NARROW, "--method=finetune", "--image_size=4"])
    with pytest.warns(UserWarning, match="--image_size has no effect here"):
        request.prepare(seed=0)


@pytest.mark.parametrize("flags", ["--scenario=split", "--scenario=classes --method=er"])
def test_allowing_the_id_draws_a_warning_where_that_changes_nothing(flags):
    request = parse_run(["--dataset=a.npz", "--tasks=2", NARROW, "--allow_task_id", *flags.split()])
    with pytest.warns(UserWarning, match="--allow_task_id has no effect here"):
        request.prepare(seed=0)


def test_a_network_that_uses_its_batchs_statistics_counts_as_having_the_id(capsys):
    Path("mine.py").write_text(
        "import flax.linen as nn\n"
        "def net(): return nn.Sequential([nn.Dense(4), lambda x: nn.standardize(x, axis=0)])\n"
    )
    flags = [*CLASSES, "--epochs=1", "--method=finetune", "--network=mine:net"]
    fails(f"run {' '.join(flags)}", "depend on the other examples in a batch", capsys)
    results = run(*flags, "--allow_task_id")
    assert (results["test_statistics"], results["needs_task_id"]) == ("batch", True)
    assert "acc_without_task_id" in results


def test_an_own_method_may_have_an_infinite_option_and_is_told_to_list_its_records(capsys):
    Path("mine.py").write_text(
        "import collections\n"
        "from jaxcl import methods\n"
        "Plan, limits = collections.namedtuple('Plan', 'old'), []\n"
        "def limited(limit=1.0): return limits.append(limit) or methods.finetune()\n"
        "def planned():\n"
        "    return methods.Method(after_task=lambda k, s, p, t: s.replace(plan=Plan(p)))\n"
    )
    flags = [*CLASSES, NARROW, "--epochs=1"]
    for _ in range(2):  # The second finds the first's results.
        results = run(*flags, "--method=mine:limited", "--config.method.limit=inf")
    assert results["config"]["method"] == {"limit": "Infinity"}
    runs.load("out", method=sys.modules["mine"].limited)
    assert sys.modules["mine"].limits == [np.inf] * 3
    assert cli.main(["run", *flags, "--method=mine:planned"]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("jaxcl: A Plan cannot be saved")
    assert "Method(records=(Plan,))" in message


def test_outcomes_from_python_are_reported_with_their_metric():
    def error_rate(logits, labels):
        return logits.argmax(axis=1) != labels

    method, schedule = (
        methods.finetune(),
        training.Schedule(epochs=1, batch_size=16, learning_rate=0.1),
    )
    data = make_dataset(FEATURES, LABELS)
    stream = make_stream(
        data, scenario="classes", tasks=2, network=lambda: own_code.sequential(width=6)
    )
    errors = []
    for seed in (0, 1):
        outcome = training.learn_tasks(
            jax.random.key(seed),
            method,
            stream.params,
            stream.tasks,
            schedule=schedule,
            metric=error_rate,
        )
        about = {"name": "50% _mine_", "benchmark": "R&D", "options": {"rank": np.int32(3)}}
        runs.save_results(
            f"runs/{seed}", outcome, method=method, schedule=schedule, seed=seed, **about
        )
        errors.append(np.mean(outcome.accuracy[-1]))
    with pytest.raises(FileExistsError, match="holds results already"):
        runs.save_results("runs/0", outcome, method=method, schedule=schedule, seed=0, **about)
    for flag in ("--format=markdown", "--output=report.tex", "--format=html"):
        assert cli.main(["report", "runs", flag]) == 0
    markdown, latex = Path("report.md").read_text(), Path("report.tex").read_text()
    for text in (r"| 50% \_mine_ | 2 ", "| error_rate", f"{np.mean(errors):.4f} ±"):
        assert text in " ".join(markdown.split())
    assert r"\caption{R\&D, custom scale: 2 tasks, test error\_rate." in latex
    assert r"50\% \_mine\_" in latex
    assert "Forgetting" not in markdown
