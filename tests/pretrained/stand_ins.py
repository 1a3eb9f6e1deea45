"""Copies of the tiny models in samples/: changed ones, and ones in a cache of the Hub's."""

import json
import shutil
from pathlib import Path

from safetensors.numpy import load_file, save_file

SAMPLES = Path(__file__).with_name("samples")
MODELS = {
    "facebook/dinov2-small": "dinov2",
    "sentence-transformers/all-MiniLM-L6-v2": "bert_mean",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "roberta_max",
    "distilbert/distilgpt2": "../language_samples/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "../language_samples/gpt2",
}


def publish(name, sample, commit="a" * 40):
    """Makes a sample the newest revision of `name`, and returns its folder."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    return shutil.copytree(SAMPLES / sample, repository / "snapshots" / commit)


def copy(sample, folder):
    return shutil.copytree(SAMPLES / sample, folder / sample)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
