"""Runs `kl_budget` under several settings on validation data, and measures its real divergences."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxcl
from experiments.store import Results, StoredRun, read_json, write_json
from jaxcl._scenarios.shared_head import SharedClassifier
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods import Task
from jaxcl.metrics import average_accuracy, backward_transfer
from jaxcl.runs.execution import Run
from jaxcl.runs.preparation import prepare_run
from jaxcl.runs.settings import get_config
from jaxcl.training.evaluation import evaluate
from jaxcl.training.progress import Progress
from jaxcl.training.stages import Trainer
from jaxcl.training.task_data import move_to_device

# None of the reported runs has this seed.
SEED = 100


class Sweep(NamedTuple):
    """Changes to a benchmark's protocol, the options that all its runs share, and their own."""

    protocol: Mapping[str, Any]
    shared: Mapping[str, Any]
    settings: Sequence[Mapping[str, Any]]


_LIGHT, _DEFAULT = [0.01, 0.1], [0.15, 0.5]

SWEEPS = {
    "pmnist": Sweep(
        {},
        {"max_kl": 0.03, "damping": _LIGHT, "every": 200, "samples": 10_000, "batch_size": 2000},
        (
            {},
            {"max_kl": 0.06},
            {"max_kl": 0.1, "damping": _DEFAULT},
            {"rank": 64},
            {"max_kl": 0.04},
        ),
    ),
    "split_mnist": Sweep(
        {},
        {"max_kl": 0.03, "damping": _DEFAULT, "every": 10, "samples": 2000, "batch_size": 100},
        ({"max_kl": 0.05}, {"max_kl": 0.025}, {"max_kl": 0.1}, {}, {"max_kl": 0.035}),
    ),
    # The protocol's own 250 validation images for each task would be too few to compare runs.
    "cifar100_quick": Sweep(
        {"validation_share": 0.2},
        {"max_kl": 0.1, "damping": _LIGHT, "every": 20, "samples": 2000, "batch_size": 50},
        ({"max_kl": 0.06}, {}),
    ),
}


def _measured_kl(old: PyTree, new: PyTree, task: Task, batch_size: int) -> float:
    batches = (batch.inputs for _, batch in task.batches(jax.random.key(0), batch_size))
    return jaxcl.testing.measure_kl(task.apply_fn, old, new, batches)


def _learn_first_task(benchmark: str, data_dir: Path) -> tuple[PyTree, Run]:
    sweep = SWEEPS[benchmark]
    config = get_config(benchmark, "finetune")
    config.protocol.update({**sweep.protocol, "evaluate_on": "validation"})
    run = prepare_run(benchmark, "finetune", config, seed=SEED, data_dir=data_dir)
    start, data = Progress(run.stream.params), move_to_device(run.stream.tasks[0]())
    return Trainer(run.method, run.schedule).learn(run.key, start, data).params, run


def _continue_from(first: PyTree, run: Run, options: Mapping[str, Any]) -> Results:
    """Learns all tasks but the first, which no option changes and whose result is `first`."""
    method, batch_size = jaxcl.methods.kl_budget(**options), run.schedule.evaluation_batch_size
    data = run.stream.tasks[0]()
    state = method.after_task(run.key, method.init(first, data.train), first, data.train)
    progress, seen, divergences = Progress(first, state, tasks=1), [data.evaluation], []
    scores = [[evaluate(run.key, first, data.evaluation, batch_size=batch_size)]]
    for make_data in run.stream.tasks[1:]:
        before, data = progress, make_data()
        progress = Trainer(method, run.schedule).learn(run.key, before, move_to_device(data))
        params, plan = progress.params, before.state.plan
        if isinstance(model := data.evaluation.apply_fn, SharedClassifier):
            seen = [task.replace(apply_fn=model) for task in seen]  # The new classes compete too.
        measured = sum(_measured_kl(before.params, params, task, batch_size) for task in seen)
        predicted = float(jaxcl.predicted_kl(plan.curvature, params))
        divergences.append(
            {"limit": float(plan.max_kl), "predicted": predicted, "measured": measured}
        )
        seen.append(data.evaluation)
        scores.append([evaluate(run.key, params, task, batch_size=batch_size) for task in seen])
    accuracy = [[percent for _, percent in row] for row in scores]
    return {
        "acc": average_accuracy(accuracy),
        "bwt": backward_transfer(accuracy),
        "loss": float(np.mean([loss for loss, _ in scores[-1]])),
        "bytes": method.report(progress.state).learn_bytes,
        "accuracy": accuracy,
        "divergences": divergences,
    }


class _ListedRun(StoredRun):
    """A run in the list of all that a sweep has finished, where it is found by its options."""

    def load(self) -> Results | None:
        # Older runs state nothing but their options, so the other settings are taken on trust.
        runs = ({**self.settings, **run} for run in read_json(self.path) or ())
        return next((run for run in runs if run["options"] == self.settings["options"]), None)

    def save(self, results: Results) -> None:
        write_json(self.path, [*(read_json(self.path) or ()), results])


def read_records(folder: Path, benchmark: str) -> list[Results]:
    """Returns the finished runs of a benchmark's sweep."""
    return read_json(folder / f"{benchmark}.json") or []


def run_sweep(benchmark: str, folder: Path, data_dir: Path) -> Iterator[Results]:
    """Trains the runs that `folder` lacks, and yields each after adding it there."""
    sweep = SWEEPS[benchmark]
    start = functools.cache(lambda: _learn_first_task(benchmark, data_dir))
    common = {"protocol": sweep.protocol, "seed": SEED}
    for options in ({**sweep.shared, **own} for own in sweep.settings):
        stored = _ListedRun(folder / f"{benchmark}.json", {"options": options, **common})
        if not stored.read():
            yield stored.write(_continue_from(*start(), options))
