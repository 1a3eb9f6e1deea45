import gzip
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from experiments.language import scores, show, texts, timing
from experiments.language.pretrained import load_model
from experiments.language.runs import Trainer, compare
from experiments.language.settings import COMPARISONS, Protocol, Run, choose
from jaxcl.tuning import Options, placement
from jaxcl.tuning.rows import Example
from tests.tuning.common import GPT2, facts, write_records

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STORED = ROOT / "experiments" / "results" / "language"
PROTOCOL = Protocol(intents=2, steps=12, requests=(2, 3), old_tokens=(256, 256))
METHODS = {
    "Plain": [Run(rate=1e-9), Run(rate=1e-2)],
    "LoRA": [Run(rate=1e-2, lora_rank=2)],
    "Penalty": [Run(rate=1e-2, penalty=30.0)],
    "jaxcl": [Run(rate=1e-2, max_kl=0.01)],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Files with the names and formats of WikiText-2's and CLINC150's."""
    folder, words = tmp_path_factory.mktemp("language"), ["the", "cat", "sat", "on", "a", "mat"]
    files = {
        f"wikitext2.{part}.txt.gz": " ".join(np.random.default_rng(seed).choice(words, 2000))
        for seed, part in enumerate(("valid", "test"))
    }
    for part in ("train", "val", "test"):
        requests = ({"text": f"{part} {index}", "label": f"L{index % 5}"} for index in range(30))
        files[f"clinc150.{part}.jsonl.gz"] = "\n".join(map(json.dumps, requests))
    for name, text in files.items():
        (folder / name).write_bytes(gzip.compress(text.encode()))
    return folder


@pytest.fixture(scope="module")
def results(folder):
    trainer = Trainer(str(GPT2), folder, folder / "models", PROTOCOL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        return compare(METHODS, PROTOCOL, folder / "scores", trainer.score)


def test_every_method_learns_and_those_that_protect_move_less(results):
    start, plain = results.test["Pretrained"], results.test["Plain"]
    assert start["kl"] == 0
    assert all(results.test[name]["loss"] < start["loss"] - 0.05 for name in METHODS)
    assert all(results.test[name]["kl"] < plain["kl"] / 4 for name in ("Penalty", "jaxcl"))


def test_only_the_chosen_run_is_tested_and_tuned_again(folder, results):
    stored = [json.loads(path.read_bytes()) for path in (folder / "scores").iterdir()]
    assert {run["rate"] for x in stored if x["split"] == "test" for run in x["runs"]} == {1e-2}
    assert [name for name in results.test if "later" in results.test[name]] == [
        "Plain, twice",
        "jaxcl, twice",
    ]


def test_finished_runs_need_no_checkpoint_and_belong_to_their_protocol(folder, results):
    assert compare(METHODS, PROTOCOL, folder / "scores") == results
    with pytest.raises(ValueError, match="lacks some results"):
        compare(METHODS, Protocol(), folder / "scores")


@pytest.mark.parametrize("model", COMPARISONS)
def test_the_stored_runs_are_all_used_and_the_budgets_are_equal(model):
    found = compare(COMPARISONS[model], Protocol(), STORED / model)
    (budget,) = {len(runs) for runs in found.validation.values()}
    assert budget * len(found.validation) + len(found.test) == len([*(STORED / model).iterdir()])


def test_a_method_that_protects_is_chosen_within_the_allowed_divergence():
    losses = [{"loss": 1.0, "kl": 0.5}, {"loss": 2.0, "kl": 0.02}, {"loss": 3.0, "kl": 0.001}]
    assert choose([Run(rate=rate) for rate in (1, 2, 3)], losses).rate == 1
    penalised = [Run(rate=rate, penalty=1) for rate in (1, 2, 3)]
    assert choose(penalised, losses).rate == 2
    assert choose(penalised[:2], [{"loss": 1, "kl": 0.5}, {"loss": 2, "kl": 0.4}]).rate == 1


def test_an_answer_is_right_only_if_greedy_decoding_writes_all_of_it():
    model, prompts = load_model(GPT2), [[1, 2, 3], [4, 5], [6, 7, 8, 9], [3, 1]]
    written = model.generate(prompts, length=3)
    written[1][2] = (written[1][2] + 1) % model.tokenizer.size
    examples = [Example.of(p + answer, len(p)) for p, answer in zip(prompts, written, strict=True)]
    losses = [
        -log_softmax(np.float64(model(tokens[None])[0]), axis=1)[index, tokens[index + 1]]
        for tokens, is_scored in examples
        for index in np.flatnonzero(is_scored)
    ]
    expected = {"loss": np.mean(losses), "accuracy": 75}
    assert scores.answers(model, examples) == pytest.approx(expected, rel=1e-2)


def test_batches_are_windows_that_do_not_overlap():
    batches = texts.sample_batches(np.arange(103), (3, 2, 10))
    assert len(np.unique(batches)) == 60
    assert (np.diff(batches) == 1).all()
    with pytest.raises(ValueError, match="59 tokens, but 60 are needed"):
        texts.sample_batches(np.arange(59), (3, 2, 10))


def test_held_out_text_is_not_trained_on(folder):
    for read in (texts.wikitext, texts.python_source):
        for split in ("validation", "test"):
            held_out = read(folder, split)
            assert held_out[len(held_out) // 2 :][:2000] not in read(folder, "train")


def test_the_groups_of_intents_are_disjoint_and_the_same_in_every_split(folder):
    def labels(split, group):
        return {record["completion"] for record in texts.intents(folder, split, group, 2)}

    assert labels("train", 0) == labels("validation", 0) == labels("test", 0)
    assert len(labels("train", 0) | labels("train", 1)) == 4


def test_the_timing_fills_its_table(tmp_path):
    data, seen = write_records(tmp_path / "new.jsonl", facts("blue")), []
    with jax.set_mesh(placement.make_mesh()):
        times = timing.measure(str(GPT2), data, Options(steps=6), {"all": seen.append})
    assert (len(times["jaxcl"]), len(times["pytorch"]["all"]), seen[0].ndim) == (5, 1, 2)
    times |= {"jaxcl": [2, 7], "pytorch": {"all": [1, 5]}}
    assert list(map(str, show.timing_table(times).rows[-1][1:])) == ["3.00", "1.50"]


def test_an_8b_step_compiles_to_the_stored_sizes(tmp_path, not_emulated):
    command = [sys.executable, "-m", "experiments.language.large_step"]
    subprocess.run([*command, f"--output={tmp_path / 'sizes.json'}"], cwd=ROOT, check=True)
    found, stored = (
        json.loads(path.read_bytes())["bytes"]
        for path in (tmp_path / "sizes.json", STORED / "large_step.json")
    )
    for kind, sizes in stored.items():  # The temporary bytes depend on the compiler's version.
        assert found[kind]["arguments"] == pytest.approx(sizes["arguments"], rel=0.01)
