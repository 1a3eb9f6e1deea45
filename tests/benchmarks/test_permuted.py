import functools
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxcl._data.dataset import Dataset, Examples
from jaxcl._data.published.catalog import CATALOG
from jaxcl._data.published.loading import load_dataset
from jaxcl._scenarios.scenario import Keys
from jaxcl.benchmarks.presets import PRESETS
from jaxcl.benchmarks.protocols import BENCHMARKS, SCENARIOS
from jaxcl.cli.arguments import parse_run
from jaxcl.methods import METHODS
from jaxcl.runs.identity import default_workdir
from jaxcl.runs.preparation import prepare_run
from jaxcl.runs.settings import as_json, get_config, scale_of
from tests.common import KEY
from tests.made_up import write_dataset

DIGITS = load_dataset("demo_digits", Path())
SMALL = Dataset(*(Examples(part.images[:50], part.labels[:50]) for part in DIGITS[:2]), "a few")


def test_each_task_has_its_own_permutation_and_validation_is_held_out():
    stream_of = functools.partial(BENCHMARKS["pmnist"].stream, Keys(0, KEY, KEY), [SMALL])

    def data(evaluate_on):
        stream = stream_of(tasks=2, evaluate_on=evaluate_on)
        return [make() for make in stream.tasks]

    def columns(*arrays):
        return sorted(map(tuple, np.round(np.vstack(arrays), 3).T.tolist()))

    def normalised(images):
        return (images.reshape(len(images), -1).astype(np.float32) / 255 - 0.1307) / 0.3081

    def seen(task):
        """What the network gets: held-out images are permuted only when they are used."""
        params = stream_of(tasks=1, evaluate_on="test").params
        inputs = []

        def record(call, args, options, context):
            if context.method_name == "__call__":
                inputs.append(args[0])
            return call(*args, **options)

        with nn.intercept_methods(record):  # A collector refuses to draw the permutation.
            task.apply_fn(params, task.inputs)
        return inputs[0]

    (first, second), (held_out, _) = data("test"), data("validation")
    assert not np.allclose(first.train.inputs, second.train.inputs)
    assert not np.allclose(first.train.inputs, normalised(SMALL.train.images[5:]), atol=0.1)
    np.testing.assert_array_equal(first.train.labels, SMALL.train.labels[5:])
    # Sorted columns are equal only if one permutation serves all three parts.
    np.testing.assert_allclose(
        columns(seen(held_out.evaluation), first.train.inputs, seen(first.evaluation)),
        columns(normalised(SMALL.train.images), normalised(SMALL.test.images)),
        atol=2e-3,
    )


def test_pmnist_is_the_published_protocol(tmp_path):
    write_dataset("mnist", tmp_path, train_per_class=2, test_per_class=1)
    config = get_config("pmnist", "gpm")
    assert config.to_dict() == {
        "protocol": {
            "tasks": 10,
            "epochs": 5,
            "batch_size": 10,
            "learning_rate": 0.01,
            "optimizer": "sgd",
            "weight_decay": 0.0,
            "evaluate_on": "test",
        },
        "method": {
            "energy": (0.95, 0.99, 0.99),
            "energy_step": 0.0,
            "samples": (300,),
            "max_rank": None,
            "merge": False,
        },
    }
    params = prepare_run("pmnist", "gpm", config, seed=0, data_dir=tmp_path).stream.params
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 89_400
    assert abs(params["hidden1"]["kernel"]).max() == pytest.approx(1 / 28, rel=0.01)


@pytest.mark.parametrize("benchmark_name", BENCHMARKS)
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_builds_every_method(benchmark_name, preset):
    for name, factory in METHODS.items():
        method = factory(**get_config(benchmark_name, name, preset=preset).method.to_dict())
        assert method.needs_task_id == (
            name in ("trgp", "cuber", "lmsp", "lrfr", "hat", "separate")
        )


def folder_of(benchmark, method, config):
    run = {"benchmark": benchmark, "method": method, "seed": 3, "data_checksum": ""}
    return default_workdir(Path(), {**run, "config": as_json(config)})


def test_the_default_folder_depends_on_every_setting():
    configs = [get_config("demo", "gpm") for _ in range(4)]
    configs[2].method.samples = (301,)
    configs[3].protocol.epochs += 1
    folders = [folder_of("demo", "gpm", config) for config in configs]
    assert folders[0] == folders[1]
    assert len(set(folders)) == 3
    assert folders[0].match("demo-gpm-????????/seed3")


@pytest.mark.parametrize("name", [*BENCHMARKS, *SCENARIOS.values()])
def test_another_optimizer_or_decay_gives_another_folder_and_a_custom_scale(name):
    scenarios = {protocol: scenario for scenario, protocol in SCENARIOS.items()}
    chosen = [f"--benchmark={name}"]
    if name in scenarios:
        chosen = ["--dataset=data.npz", f"--scenario={scenarios[name]}"]
    default = get_config(name, "lmsp").protocol
    others = sorted({"sgd", "momentum", "adam", "adamw"} - {default.optimizer})
    changes = [
        *(f"optimizer={default.optimizer}", f"weight_decay={default.weight_decay}"),
        *(f"optimizer={other}" for other in others),
        "weight_decay=0.1",
    ]
    chosen.append("--method=lmsp")
    configs = [parse_run([*chosen, f"--config.protocol.{change}"]).config for change in changes]
    folders = [folder_of(name, "lmsp", config) for config in configs]
    assert [scale_of(name, "lmsp", config) for config in configs] == ["full"] * 2 + ["custom"] * 4
    assert folders[0] == folders[1]
    assert len(set(folders)) == 5


@pytest.mark.parametrize("is_official", [True, False])
def test_a_run_records_whether_its_data_has_the_official_size(is_official, tmp_path, monkeypatch):
    write_dataset("mnist", tmp_path, train_per_class=2, test_per_class=1)
    entry = CATALOG["mnist"]
    spec = entry.spec._replace(counts=(20, 10 if is_official else 11))
    monkeypatch.setitem(CATALOG, "mnist", entry._replace(spec=spec))
    run = prepare_run("pmnist", "gpm", get_config("pmnist", "gpm"), seed=0, data_dir=tmp_path)
    assert run.identity["unofficial_size"] is not is_official
