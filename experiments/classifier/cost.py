"""Compares features and their cost with PyTorch's, and times the command.

pip install torch torchvision transformers sentence-transformers
python -m experiments.classifier.cost --data_dir=DIR --text_dir=DIR
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from PIL import Image

from experiments.classifier.settings import IMAGE_BACKBONE, TEXT_BACKBONE, read_clinc
from experiments.classifier.show import cost_tables
from experiments.store import Results, StoredRun
from jaxcl import pretrained
from jaxcl._data.published.loading import load_dataset

_VIT = "google/vit-base-patch16-224"
_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_HARD_TEXTS = ["Wo ist mein Paket?", "东京在哪里", "Где кошка? 🐈", " MiXed\tcase ", "long " * 999]
_COMMAND = "import sys; from jaxcl import cli; sys.exit(cli.main())"


def _write_photos(folder: Path, images: np.ndarray) -> list[Path]:
    """Enlarges images to JPEG files of 640 × 480 pixels, in the folder of one class."""
    (folder := folder / folder.name).mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).resize((640, 480)).save(folder / f"{index}.jpg", quality=90)
    return sorted(folder.iterdir())


def _write_texts(path: Path, texts: Sequence[str]) -> None:
    records = ({"text": text, "label": index // 100} for index, text in enumerate(texts))
    path.write_text("\n".join(map(json.dumps, records)), encoding="utf-8")


def _pytorch(name: str) -> Callable[[Any, int], np.ndarray]:
    """Returns a function from files or texts, and a batch size, to their features."""
    import sentence_transformers
    import torch
    import transformers

    if name.startswith("sentence-transformers"):
        encoder = sentence_transformers.SentenceTransformer(name, device="cpu")
        return lambda texts, size: encoder.encode(texts, batch_size=size)
    model = transformers.AutoModel.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")

    @torch.inference_mode()
    def embed(files: Sequence[Path]) -> np.ndarray:
        batch = processor([Image.open(file) for file in files], return_tensors="pt")
        return model(**batch).last_hidden_state[:, 0].numpy()

    return lambda files, size: np.concatenate(
        [embed(files[start : start + size]) for start in range(0, len(files), size)]
    )


def _difference(name: str, inputs: Sequence[Any]) -> float:
    return float(np.abs(pretrained.load(name).embed(inputs) - _pytorch(name)(inputs, 8)).max())


def _seconds(name: str, inputs: Sequence[Any], sizes: Sequence[int]) -> tuple[float, float]:
    """Returns our median of three alternating runs, and PyTorch's at its best batch size."""
    theirs = _pytorch(name)
    ways = [functools.partial(pretrained.load(name).embed, inputs)]
    ways += [functools.partial(theirs, inputs, size) for size in sizes]
    times: list[list[float]] = [[] for _ in ways]
    for _ in range(4):
        for way, own in zip(ways, times, strict=True):
            start = time.perf_counter()
            way()
            own.append(time.perf_counter() - start)
    ours, *others = (statistics.median(own[1:]) for own in times)  # The first run compiles.
    return ours, min(others)


def _learn(model: Path, data: Path) -> tuple[float, float]:
    """Returns the seconds and the peak megabytes of a process that runs `jaxcl learn`."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", _COMMAND, "learn", model, data])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"jaxcl learn failed on {data}.")
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def measure(folder: Path, images: np.ndarray, texts: list[str]) -> Results:
    """Measures everything, on files that it writes to `folder`."""
    parts = dict(zip("abcd", np.split(images[:520], [40, 80, 120]), strict=True))
    photos, *_ = [_write_photos(folder / name, part) for name, part in parts.items()]
    _write_texts(folder / "few.jsonl", texts[::10])
    _write_texts(folder / "many.jsonl", texts)
    # These compile. The commands come first, since a child's peak memory starts at its parent's.
    for model, data in (("shop", "a"), ("shop", "b"), ("other", "few.jsonl")):
        _learn(folder / model, folder / data)
    commands = {
        "A class of 40 photos": _learn(folder / "shop", folder / "c"),
        "A class of 400 photos": _learn(folder / "shop", folder / "d"),
        "1,500 texts": _learn(folder / "few", folder / "few.jsonl"),
        "15,000 texts": _learn(folder / "many", folder / "many.jsonl"),
    }
    differences = {name: _difference(name, photos[:8]) for name in (IMAGE_BACKBONE, _VIT)}
    for name in (TEXT_BACKBONE, _MULTILINGUAL):
        differences[name] = _difference(name, [*texts[::100], *_HARD_TEXTS])
    seconds = {
        "40 photos, dinov2-small": _seconds(IMAGE_BACKBONE, photos, (2, 8)),
        "1,500 texts, all-MiniLM-L6-v2": _seconds(TEXT_BACKBONE, texts[::10], (32, 128)),
    }
    return {"differences": differences, "seconds": seconds, "commands": commands}


def main(argv: Sequence[str]) -> None:
    """Measures, stores the results, and prints the tables."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    images = load_dataset("cifar100", Path(flags.FLAGS.data_dir)).test.images
    texts = read_clinc(Path(flags.FLAGS.text_dir), "train").inputs.tolist()
    with tempfile.TemporaryDirectory() as folder:
        measured = measure(Path(folder), images, texts)
    results = StoredRun(Path(flags.FLAGS.results, "cost.json"), {}).write(measured)
    print(*(table.markdown() for table in cost_tables(results).values()), sep="\n\n")


if __name__ == "__main__":
    flags.DEFINE_string("data_dir", "data", "The folder with CIFAR-100.")
    flags.DEFINE_string("text_dir", "data/text", "The folder with clinc150.*.jsonl.gz.")
    flags.DEFINE_string("results", "runs/classifier", "The folder for the results.")
    app.run(main)
