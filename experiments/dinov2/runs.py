"""Trains a run and saves its results, or reads them if they exist."""

import dataclasses
import time
from pathlib import Path

from absl import logging

import jaxcl
from experiments.dinov2.loop import Config, learn_tasks
from experiments.dinov2.model import Dinov2, load_backbone
from experiments.dinov2.tasks import load_tasks
from experiments.store import Results, StoredRun, digest


def get_results(
    config: Config, *, model: Dinov2, weights: Path | None, data_dir: Path, workdir: Path
) -> Results:
    """Returns the results of one run, and trains it first unless `workdir` has them.

    Raises:
        ValueError: If the run has to be trained, and `weights` is None.
    """

    def train() -> Results:
        if weights is None:
            raise ValueError(f"{workdir} lacks a run. To make it, pass --weights or --download.")
        workdir.mkdir(parents=True, exist_ok=True)
        logging.info("Running %s", config)
        return _run(config, model, weights, data_dir)

    settings = dataclasses.asdict(config)
    path = workdir / f"{config.evaluate_on}-{digest(settings)}.json"
    return StoredRun(path, {"config": settings}).read_or_train(train)


def _run(config: Config, model: Dinov2, weights: Path, data_dir: Path) -> Results:
    backbone = load_backbone(weights, model, config.resolution)
    tasks = load_tasks(
        data_dir,
        tasks=config.tasks,
        train=config.train,
        held_out=config.held_out,
        evaluate_on=config.evaluate_on,
        seed=config.seed,
    )
    start = time.perf_counter()
    accuracy, drift, spaces = learn_tasks(config, model, backbone, tasks)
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
