"""Trains a run and saves its results, or reads them if they exist."""

import dataclasses
import time
from pathlib import Path

from absl import logging

import jaxcl
from experiments.dinov2.loop import Config, learn_tasks
from experiments.dinov2.tasks import load_tasks
from experiments.store import Results, StoredRun, digest
from jaxcl import pretrained

BACKBONE = "facebook/dinov2-small"


def get_results(
    config: Config, *, backbone: str | Path = BACKBONE, data_dir: Path, workdir: Path
) -> Results:
    """Returns the results of one run, and trains it first unless `workdir` has them."""

    def train() -> Results:
        logging.info("Running %s", config)
        return _run(config, backbone, data_dir)

    settings = dataclasses.asdict(config)
    path = workdir / f"{config.evaluate_on}-{digest(settings)}.json"
    return StoredRun(path, {"config": settings}).read_or_train(train)


def _run(config: Config, backbone: str | Path, data_dir: Path) -> Results:
    tasks = load_tasks(
        data_dir,
        tasks=config.tasks,
        train=config.train,
        held_out=config.held_out,
        evaluate_on=config.evaluate_on,
        seed=config.seed,
    )
    model = pretrained.load(backbone, image_size=config.resolution, with_patches=True)
    if not isinstance(model, pretrained.ImageEncoder):
        raise ValueError(f"{backbone} is not a vision model.")
    start = time.perf_counter()
    accuracy, drift, spaces = learn_tasks(config, model, tasks)
    return {
        "accuracy": accuracy,
        "acc": jaxcl.metrics.average_accuracy(accuracy),
        "bwt": jaxcl.metrics.backward_transfer(accuracy),
        "drift": drift,
        "ranks": _summarize_ranks(spaces) if spaces else {},
        "stored_bytes": spaces.nbytes if spaces else 0,
        "seconds": round(time.perf_counter() - start, 1),
    }


def _summarize_ranks(spaces: jaxcl.Subspaces) -> dict[str, dict[str, float]]:
    """Returns the smallest, mean and largest rank of each kind of layer, over the blocks."""
    kinds: dict[str, list[int]] = {}
    for path, rank in spaces.ranks.items():
        kinds.setdefault(path.split("/")[-2], []).append(rank)
    return {
        kind: {"min": min(ranks), "mean": round(sum(ranks) / len(ranks), 1), "max": max(ranks)}
        for kind, ranks in kinds.items()
    }
