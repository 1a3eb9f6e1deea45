import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest

from experiments.dinov2 import comparison, loop, runs
from experiments.dinov2.tasks import load_tasks
from tests.pretrained.stand_ins import SAMPLES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """Four images of each class. The first pixel holds (label, number in class, is test)."""
    folder, rng = tmp_path_factory.mktemp("cifar"), np.random.default_rng(0)
    for is_test, split in enumerate(("train", "test")):
        records = rng.integers(0, 256, (400, 2 + 3 * 1024), np.uint8)
        records[:, 1] = records[:, 2] = np.arange(400) % 100
        records[:, 2 + 1024] = np.arange(400) // 100
        records[:, 2 + 2048] = is_test
        records.tofile(folder / f"{split}.bin")
    return folder


def test_a_class_with_too_few_images_is_refused(data_dir):
    with pytest.raises(ValueError, match="has 4 images, but 5"):
        load_tasks(data_dir, tasks=1, train=3, held_out=2, evaluate_on="validation", seed=0)


@pytest.mark.parametrize("evaluate_on", ["validation", "test"])
def test_tasks_share_no_class_and_hold_out_other_images(data_dir, evaluate_on):
    tasks = load_tasks(data_dir, tasks=5, train=3, held_out=1, evaluate_on=evaluate_on, seed=0)
    for index, task in enumerate(tasks):
        for examples, count in zip(task, (3, 1), strict=True):
            assert np.bincount(examples.labels).tolist() == [count] * 20
            assert (examples.images[:, 0, 0, 0] == 20 * index + examples.labels).all()
        train, held_out = ({tuple(pixel) for pixel in part.images[:, 0, 0]} for part in task)
        assert not train & held_out
        assert {pixel[2] for pixel in train} == {0}
        assert {pixel[2] for pixel in held_out} == {evaluate_on == "test"}


def test_a_missing_run_is_made_and_protection_lessens_its_drift(data_dir, tmp_path):
    folders = {"data_dir": data_dir, "workdir": tmp_path / "runs"}
    sizes = {"resolution": 4, "tasks": 2, "train": 2, "held_out": 2, "epochs": 8}
    config = loop.Config(head_rate=0.03, **sizes)
    backbone = SAMPLES / "dinov2"
    frozen, finetune, gpm = (
        runs.get_results(dataclasses.replace(config, **changes), backbone=backbone, **folders)
        for changes in ({}, {"later_rate": 0.01}, {"later_rate": 0.01, "rule": "principal"})
    )
    assert frozen["drift"] == {"train": 0, "held_out": 0}
    assert 0 < gpm["drift"]["train"] < finetune["drift"]["train"] / 3
    assert gpm["stored_bytes"] > finetune["stored_bytes"] == 0
    assert runs.get_results(config, backbone="absent", **folders) == frozen


def test_rates_are_chosen_on_validation_images_and_passed_on():
    def run(config):
        assert config.evaluate_on == "validation"
        return {"acc": config.head_rate - config.first_rate + config.later_rate}

    chosen, methods = comparison.tune(run)["gpm"].chosen, comparison.METHODS
    assert chosen == loop.Config(
        rule="principal",
        head_rate=max(methods["frozen"].candidates),
        first_rate=min(methods["first-task"].candidates),
        later_rate=max(methods["gpm"].candidates),
    )


def test_the_tables_in_the_docs_come_from_the_stored_runs_at_todays_settings(tmp_path):
    workdir = ROOT / "experiments" / "results" / "dinov2"
    stored = functools.partial(runs.get_results, data_dir=tmp_path, workdir=workdir)
    page = (ROOT / "experiments" / "results" / "README.md").read_text(encoding="utf-8")
    accuracy, ranks, tuning = comparison.compare(stored, seeds=[0])
    assert accuracy in page
    assert ranks in page
    assert tuning in page
