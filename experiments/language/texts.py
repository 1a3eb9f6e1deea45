"""Reads the old and the new text, and cuts them into batches of tokens.

The old text is WikiText-2 (Merity et al., 2016). The new text is the source of Python's standard
library, or the requests of CLINC150 (Larson et al., 2019) with their intents.
"""

import collections
import gzip
import json
import sysconfig
from pathlib import Path

import numpy as np


def _read(path: Path) -> str:
    return gzip.decompress(path.read_bytes()).decode()


def wikitext(data_dir: Path, split: str) -> str:
    """Returns English prose. WikiText-2's validation part is divided 4:1 to train and validate."""
    if split == "test":
        return _read(data_dir / "wikitext2.test.txt.gz")
    text = _read(data_dir / "wikitext2.valid.txt.gz")
    cut = len(text) * 4 // 5
    return {"train": text[:cut], "validation": text[cut:]}[split]


def python_source(data_dir: Path, split: str) -> str:
    """Returns top-level modules of the standard library. Of every ten files, eight are to train."""
    del data_dir
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    places = {"test": [0], "validation": [1], "train": range(2, 10)}[split]
    chosen = (file for index, file in enumerate(files) if index % 10 in places)
    return "\n".join(file.read_text(encoding="utf-8") for file in chosen)


def intents(
    data_dir: Path, split: str, group: int, size: int, count: int | None = None
) -> list[dict[str, str]]:
    """Returns requests as prompts, with their intents as completions.

    The intents are divided at random into groups of `size`. Each gives its first `count` requests.
    """
    part = "val" if split == "validation" else split
    requests = collections.defaultdict(list)
    for line in map(json.loads, _read(data_dir / f"clinc150.{part}.jsonl.gz").splitlines()):
        requests[line["label"]].append(line["text"])
    chosen = np.random.default_rng(0).permutation(sorted(requests))[group * size :][:size]
    return [
        {"prompt": f"Request: {text}\nIntent:", "completion": f" {label}"}
        for label in chosen
        for text in requests[label][:count]
    ]


def sample_batches(tokens: np.ndarray, shape: tuple[int, int, int], *, seed: int = 0) -> np.ndarray:
    """Draws windows that do not overlap from tokens (n,), in the shape (batches, size, length).

    Raises:
        ValueError: If there are too few tokens.
    """
    batches, size, length = shape
    if len(tokens) < (needed := batches * size * length):
        raise ValueError(f"The text has {len(tokens):,} tokens, but {needed:,} are needed.")
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    return np.random.default_rng(seed).permutation(windows)[: batches * size].reshape(shape)
