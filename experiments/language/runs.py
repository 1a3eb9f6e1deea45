"""Trains the runs of a comparison, and saves and reads their results."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import jax
import numpy as np
from absl import logging

import jaxcl
from experiments.language import methods
from experiments.language.comparisons import Comparison
from experiments.language.pretrained import Model, load_model, load_tokenizer
from experiments.language.settings import Limit, Projection, Protocol, Run
from experiments.language.texts import TEXTS, sample_batches
from experiments.language.training import fine_tune, make_evaluation
from experiments.store import Results, StoredRun, digest
from jaxcl._utils.pytrees import tree_nbytes

PRETRAINED = "Pretrained"


class Trainer:
    """Trains runs from one checkpoint, and prepares what they share only once."""

    def __init__(self, checkpoint: Path, data_dir: Path, protocol: Protocol) -> None:
        self.model, self.protocol = load_model(checkpoint), protocol
        self._encode, self._data_dir = load_tokenizer(checkpoint), data_dir
        self.old = self._batches("wikitext", "train", protocol.old_batches, protocol.seed)
        self.new = self._batches(protocol.new_text, "train", protocol.steps, protocol.seed)
        self.subspaces = functools.lru_cache(maxsize=1)(self._subspaces)
        self.curvature = functools.lru_cache(maxsize=1)(self._curvature)

    def _batches(self, text: str, split: str, count: int, seed: int = 0) -> np.ndarray:
        tokens = self._encode(TEXTS[text](self._data_dir, split))
        shape = (count, self.protocol.batch_size, self.protocol.length + 1)
        return sample_batches(tokens, shape, seed=seed)

    @functools.cached_property
    def _evaluations(self) -> dict[str, Callable[[Model], Results]]:
        count = self.protocol.held_out_batches
        return {
            split: make_evaluation(
                self.model,
                old=self._batches("wikitext", split, count),
                new=self._batches(self.protocol.new_text, split, count),
            )
            for split in self.protocol.splits
        }

    def _measure(self, model: Model) -> Results:
        return {split: evaluate(model) for split, evaluate in self._evaluations.items()}

    def _subspaces(self, options: Projection) -> tuple[jaxcl.Subspaces, Results]:
        moments = methods.block_moments(self.model, self.old, options)
        spaces = methods.block_subspaces(moments, options)
        return spaces, {
            "mean_rank": fmean(np.hstack([*spaces.ranks.values()])),
            "statistics_bytes": tree_nbytes(moments),
            "protection_bytes": tree_nbytes(spaces),  # As an optimizer holds them, with padding.
        }

    def _curvature(self, rank: int) -> jaxcl.Curvature:
        key = jax.random.key(self.protocol.seed)
        return methods.block_curvature(key, self.model, self.old, rank=rank)

    def results(self, run: Run | None) -> Results:
        """Trains and measures a run. None stands for the pretrained model."""
        if run is None:
            return {**self._measure(self.model), "model_bytes": tree_nbytes(self.model)}
        training, results = methods.plain_training(self.model, run, self.protocol), {}
        if isinstance(options := run.protection, Projection):
            spaces, sizes = self.subspaces(options)
            training, results = methods.projected(training, spaces, self.new[0], options), {**sizes}
        elif isinstance(options, Limit):
            curvature = self.curvature(options.rank)
            training = methods.limited(training, curvature, max_kl=options.max_kl)
        tuned = fine_tune(training, methods.with_replay(self.new, self.old, run.replay))
        results |= self._measure(tuned)
        if isinstance(options, Limit):
            results["predicted_kl"] = float(jaxcl.predicted_kl(curvature, tuned))
            results["protection_bytes"] = curvature.nbytes
        if run.interpolations:
            results["interpolations"] = [
                {"share": share, **self._measure(methods.interpolate(self.model, tuned, share))}
                for share in run.interpolations
            ]
        return results


def _stored(folder: Path, protocol: Protocol, run: Run | None) -> StoredRun:
    settings = {"protocol": dataclasses.asdict(protocol), "run": run and dataclasses.asdict(run)}
    return StoredRun(folder / f"{digest(settings)}.json", settings)


def train_missing(
    comparison: Comparison, folder: Path, *, checkpoint: Path, data_dir: Path
) -> None:
    """Trains the runs of a comparison that `folder` lacks, and saves their results there."""
    trainer = functools.cache(lambda: Trainer(checkpoint, data_dir, comparison.protocol))

    def train(run: Run | None) -> Results:
        logging.info("Running %s", run or "the pretrained model")
        return trainer().results(run)

    for run in (None, *itertools.chain(*comparison.methods.values())):
        _stored(folder, comparison.protocol, run).read_or_train(functools.partial(train, run))


def read_results(comparison: Comparison, folder: Path) -> dict[str, list[Results]]:
    """Returns the finished runs of each method that has any, with the pretrained model first.

    Raises:
        ValueError: If not even the pretrained model has been measured.
    """
    found: dict[str, list[Results]] = {}
    wanted: dict[str, Sequence[Run | None]] = {PRETRAINED: [None], **comparison.methods}
    for name, runs in wanted.items():
        for run in runs:
            if results := _stored(folder, comparison.protocol, run).read():
                found.setdefault(name, []).append(results)
    if PRETRAINED not in found:
        raise ValueError(f"{folder} holds no results. To make them, pass --checkpoint.")
    return found
