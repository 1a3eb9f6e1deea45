import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from experiments.language import methods, show, texts, timing
from experiments.language.comparisons import COMPARISONS, Comparison
from experiments.language.pretrained import load_model
from experiments.language.runs import read_results, train_missing
from experiments.language.settings import Limit, Projection, Protocol, Run
from experiments.language.training import make_evaluation
from tests.experiments.tiny_language import GPT2, LLAMA, write_checkpoint, write_data

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[2] / "experiments" / "results" / "language"
PROTOCOL = Protocol(
    new_text="clinc", steps=12, length=8, old_batches=8, held_out_batches=2, splits=("test",)
)
PROJECTION = Projection(energy=0.99)
TINY = Comparison(
    PROTOCOL,
    {
        "Plain": [Run(rate=1e-2, interpolations=(0.0, 1.0))],
        "Projection": [Run(rate=1e-2, protection=PROJECTION)],
        "Limit": [Run(rate=1e-2, protection=Limit(max_kl=1e-3, rank=8))],
        "LoRA": [Run(rate=1e-2, lora_rank=4)],
        "LoRA, projection": [Run(rate=1e-2, lora_rank=4, protection=PROJECTION)],
    },
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    write_checkpoint(folder / "distilgpt2", {**GPT2, "n_layer": 1})
    write_checkpoint(folder / "smollm2", {**LLAMA, "num_hidden_layers": 1})
    write_data(folder)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    train_missing(TINY, folder / "runs", checkpoint=folder / "distilgpt2", data_dir=folder)
    return read_results(TINY, folder / "runs")


@pytest.mark.parametrize(
    ("protected", "plain"),
    [("Projection", "Plain"), ("Limit", "Plain"), ("LoRA, projection", "LoRA")],
)
def test_a_protected_run_learns_and_forgets_less_than_a_plain_one(protected, plain, results):
    scores = {name: runs[0]["test"] for name, runs in results.items()}
    assert scores[protected]["new_loss"] < scores["Pretrained"]["new_loss"] - 0.05
    assert scores[protected]["old_kl"] < scores[plain]["old_kl"] / 4


def test_the_limit_binds(results):
    assert results["Limit"][0]["predicted_kl"] == pytest.approx(1e-3, rel=0.02)


def test_interpolation_runs_from_the_pretrained_model_to_the_tuned_one(results):
    start, end = results["Plain"][0]["interpolations"]
    assert start["test"] == pytest.approx(results["Pretrained"][0]["test"], abs=1e-6)
    assert end["test"] == pytest.approx(results["Plain"][0]["test"], abs=1e-6)


def test_finished_runs_need_no_checkpoint_and_belong_to_their_protocol(folder, results):
    train_missing(TINY, folder / "runs", checkpoint=folder / "absent", data_dir=folder)
    assert read_results(TINY, folder / "runs") == results
    with pytest.raises(ValueError, match="holds no results"):
        read_results(TINY._replace(protocol=Protocol(new_text="clinc")), folder / "runs")


@pytest.mark.parametrize("model", COMPARISONS)
def test_every_stored_run_is_found_and_read_whole(model, tmp_path):
    comparison, folder = COMPARISONS[model], STORED / model
    train_missing(comparison, folder, checkpoint=tmp_path / "absent", data_dir=tmp_path)
    found = [run for runs in read_results(comparison, folder).values() for run in runs]
    stored = [json.loads(path.read_text(encoding="utf-8")) for path in folder.iterdir()]
    assert sorted(found, key=str) == sorted(stored, key=str)


def test_the_table_and_the_figure_show_every_run(results):
    shown = show.show("distilgpt2", results)
    assert len(shown["table"].rows) == 8
    kl = {line.get_label(): line.get_xdata()[0] for line in shown["figure"].axes[1].lines}
    assert kl["Limit"] == results["Limit"][0]["test"]["old_kl"]


def test_the_headline_has_each_methods_lowest_new_loss():
    def run(new_loss, old_kl):
        return {"test": {"new_loss": new_loss, "old_loss": 4.0, "old_kl": old_kl}}

    (row,) = show.headline_table({"Plain": [run(2.5, 0.1), run(2.3, 0.4), run(2.4, 0.7)]}).rows
    assert list(map(str, row)) == ["Plain", "2.300", "4.000", "0.400"]


def test_the_scores_are_means_over_the_predicted_tokens(folder):
    pretrained = load_model(folder / "distilgpt2")
    changed = jax.tree.map(lambda weight: 1.5 * weight, pretrained)
    old, new = np.random.default_rng(0).integers(128, size=(2, 2, 4, 9), dtype=np.int32)

    def predict(model, batches):
        logits = jax.jit(lambda: model(batches.reshape(8, 9)[:, :-1]))()
        return log_softmax(np.float64(logits).reshape(64, 128), axis=1)

    p, q = predict(pretrained, old), predict(changed, old)
    assert make_evaluation(pretrained, old=old, new=new)(changed) == pytest.approx(
        {
            "new_loss": -predict(changed, new)[range(64), new[..., 1:].ravel()].mean(),
            "old_loss": -q[range(64), old[..., 1:].ravel()].mean(),
            "old_kl": (np.exp(p) * (p - q)).sum(1).mean(),
        },
        rel=1e-4,
    )


def test_replay_replaces_a_share_of_each_batch_and_cycles_through_the_old_text():
    new, old = np.zeros((3, 4, 2), int), np.array([[[1, 2], [3, 4]]])
    mixed = methods.with_replay(new, old, 0.25)
    assert mixed.shape == new.shape
    assert mixed[:, 3].tolist() == [[1, 2], [3, 4], [1, 2]]
    assert not mixed[:, :3].any()
    assert not methods.with_replay(new, old, 0).any()


def test_batches_are_windows_that_do_not_overlap():
    batches = texts.sample_batches(np.arange(103), (3, 2, 10))
    assert len(np.unique(batches)) == 60
    assert (np.diff(batches) == 1).all()
    with pytest.raises(ValueError, match="59 tokens, but 60 are needed"):
        texts.sample_batches(np.arange(59), (3, 2, 10))


def test_held_out_text_is_not_trained_on(folder):
    for name, read in texts.TEXTS.items():
        train = read(folder, "train")
        for split in ("validation", "test"):
            held_out = read(folder, split)
            assert held_out[len(held_out) // 2 :][:2000] not in train, (name, split)
    assert re.fullmatch(r"(Request: val \d+\nIntent: L\d\n){30}", texts.clinc(folder, "validation"))


def test_the_timing_fills_its_table(folder):
    times = json.loads(json.dumps(timing.measure(folder, folder, steps=2, length=8)))
    steps = times["distilgpt2"], times["smollm2"]["full"], times["smollm2"]["lora"]
    assert {len(kind[name]) for kind in steps for name in ("plain", "protected")} == {2}
    times["distilgpt2"] = {"plain": [2, 2, 9], "protected": [3, 1, 4]}
    assert list(map(str, show.timing_table(times).rows[-1][1:])) == ["2.00", "3.00", "1.50"]
