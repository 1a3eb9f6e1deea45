"""Follows the cost of a step, and what is held, through a long sequence of tasks."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import psutil

from jaxcl.runs.preparation import prepare_run
from jaxcl.runs.settings import get_config
from jaxcl.training.checkpoints.folder import Checkpoints
from jaxcl.training.progress import Progress


def time_tasks(method: str, count: int) -> list[Mapping[str, float]]:
    """For each task of the demo, its milliseconds per step and the megabytes after it."""
    config = get_config("demo", method)
    config.protocol.tasks = count
    run = prepare_run("demo", method, config, seed=0, data_dir=Path())
    totals = [{"steps": 0.0, "train": 0.0, "boundary": 0.0}]

    def note(progress: Progress) -> None:
        if progress.position is None:
            report = run.method.report(progress.state)
            stored, resident = report.predict_bytes + report.learn_bytes, psutil.Process()
            sizes = {"stored": stored, "resident": resident.memory_info().rss}
            totals.append({"steps": progress.steps, **progress.seconds, **sizes})

    run.execute(checkpoints=Checkpoints(None, note))
    return [
        {
            "step_ms": 1e3 * (new["train"] - old["train"]) / (new["steps"] - old["steps"]),
            "boundary_seconds": new["boundary"] - old["boundary"],
            "stored_megabytes": new["stored"] / 1e6,
            "process_megabytes": new["resident"] / 1e6,
        }
        for old, new in itertools.pairwise(totals)
    ]
