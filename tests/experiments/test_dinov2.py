import dataclasses
import functools
import math
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from experiments.dinov2 import comparison, loop, runs
from experiments.dinov2.model import Dinov2, load_backbone
from experiments.dinov2.tasks import load_tasks
from tests.common import unrounded

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TINY = Dinov2(width=8, depth=2, head_width=4, patch=2)


def write_checkpoint(path, model, side=3):
    width = model.width
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 1 + side**2, width),
    }
    modules = {
        "embeddings.patch_embeddings.projection": (width, 3, model.patch, model.patch),
        "layernorm": (width,),
    }
    for block in (f"encoder.layer.{index}" for index in range(model.depth)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            modules[f"{block}.attention.{name}"] = (width, width)
        modules[f"{block}.mlp.fc1"] = (4 * width, width)
        modules[f"{block}.mlp.fc2"] = (width, 4 * width)
        for branch in (1, 2):
            modules[f"{block}.norm{branch}"] = (width,)
            shapes[f"{block}.layer_scale{branch}.lambda1"] = (width,)
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    save_file({k: rng.normal(0, 0.5, s).astype(np.float32) for k, s in shapes.items()}, path)
    return path


def reference_tokens(tensors, image):
    """One image (6, 6, 3) through TINY, in float64 and in PyTorch's layouts."""

    def linear(name, x):
        weight = tensors[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    planes = image.transpose(2, 0, 1)
    patches = [planes[:, i : i + 2, j : j + 2].ravel() for i in (0, 2, 4) for j in (0, 2, 4)]
    x = linear("embeddings.patch_embeddings.projection", np.array(patches))
    x = np.vstack([tensors["embeddings.cls_token"][0], x])
    x += tensors["embeddings.position_embeddings"][0]
    for block in ("encoder.layer.0", "encoder.layer.1"):
        y, heads = norm(f"{block}.norm1", x), []
        q, k, v = (linear(f"{block}.attention.attention.{n}", y) for n in ("query", "key", "value"))
        for head in (slice(0, 4), slice(4, 8)):
            scores = np.exp(q[:, head] @ k[:, head].T / 2)
            heads.append(scores / scores.sum(1, keepdims=True) @ v[:, head])
        y = linear(f"{block}.attention.output.dense", np.hstack(heads))
        x += tensors[f"{block}.layer_scale1.lambda1"] * y
        y = linear(f"{block}.mlp.fc1", norm(f"{block}.norm2", x))
        y = linear(f"{block}.mlp.fc2", y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2)
        x += tensors[f"{block}.layer_scale2.lambda1"] * y
    return norm("layernorm", x)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("weights") / "model.safetensors", TINY)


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


def test_a_loaded_model_matches_a_numpy_reference(weights):
    images = np.random.default_rng(1).normal(size=(2, 6, 6, 3))
    tokens = jax.jit(unrounded(TINY.apply))({"params": load_backbone(weights, TINY, 6)}, images)
    expected = [reference_tokens(load_file(weights), image) for image in images]
    np.testing.assert_allclose(tokens, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("side", "resized"),
    # What torch.nn.functional.interpolate(mode="bicubic") makes of (0, 1, 4).
    [(2, [0.121094, 3.355469]), (4, [-0.071777, 0.310059, 2.190918, 4.215332])],
)
def test_positions_are_interpolated_as_in_pytorch(weights, tmp_path, side, resized):
    def grid(values):
        return np.add.outer(values, 10 * np.array(values)).ravel()

    tensors = load_file(weights)
    tensors["embeddings.position_embeddings"][0, :, 0] = [7, *grid([0, 1, 4])]
    save_file(tensors, tmp_path / "ramp.safetensors")
    positions = load_backbone(tmp_path / "ramp.safetensors", TINY, 2 * side)["positions"]
    np.testing.assert_allclose(positions[:, 0], [7, *grid(resized)], atol=1e-4)


def test_bad_files_and_sizes_are_refused(weights, data_dir, tmp_path):
    (tmp_path / "train.bin").write_bytes(b"short")
    with pytest.raises(ValueError, match="has 4 images, but 5"):
        load_tasks(data_dir, tasks=1, train=3, held_out=2, evaluate_on="validation", seed=0)
    with pytest.raises(ValueError, match="not a DINOv2"):
        load_backbone(tmp_path / "train.bin", TINY, 6)
    with pytest.raises(ValueError, match=r"encoder\.layer\.2"):
        load_backbone(weights, TINY.clone(depth=3), 6)
    with pytest.raises(ValueError, match="multiple of 2"):
        load_backbone(weights, TINY, 5)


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
    model = TINY.clone(width=12, depth=1)
    weights = write_checkpoint(tmp_path / "model.safetensors", model)
    folders = {"model": model, "data_dir": data_dir, "workdir": tmp_path / "runs"}
    sizes = {"resolution": 4, "tasks": 2, "train": 2, "held_out": 2, "epochs": 8}
    config = loop.Config(head_rate=0.03, **sizes)
    with pytest.raises(ValueError, match="--weights"):
        runs.get_results(config, weights=None, **folders)

    frozen, finetune, gpm = (
        runs.get_results(dataclasses.replace(config, **changes), weights=weights, **folders)
        for changes in ({}, {"later_rate": 0.01}, {"later_rate": 0.01, "rule": "principal"})
    )
    assert frozen["drift"] == {"train": 0, "held_out": 0}
    assert 0 < gpm["drift"]["train"] < finetune["drift"]["train"] / 3
    assert gpm["stored_bytes"] > finetune["stored_bytes"] == 0
    assert runs.get_results(config, weights=None, **folders) == frozen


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
    stored = functools.partial(
        runs.get_results, model=Dinov2(), weights=None, data_dir=tmp_path, workdir=workdir
    )
    pages = ("docs/pretrained.md", "experiments/results/README.md")
    page = "".join((ROOT / name).read_text(encoding="utf-8") for name in pages)
    accuracy, ranks, tuning = comparison.compare(stored, seeds=[0])
    assert accuracy in page
    assert ranks in page
    assert tuning in page
