"""Trains a prepared run, or resumes it from its folder."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcl._scenarios.scenario import Stream, TaskSpec
from jaxcl._scenarios.task_free import accuracy_without_task_id, classes_differ
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.methods.base import Method, Task
from jaxcl.runs.identity import assumed_settings, settings_of
from jaxcl.runs.logs import open_logs
from jaxcl.runs.results import FILE_NAME, read_results, summarize, write_results
from jaxcl.runs.stored_scenario import notes_of
from jaxcl.training.checkpoints.comparison import check_same_settings
from jaxcl.training.checkpoints.folder import DEFAULT_INTERVAL, Checkpoints, open_checkpoints
from jaxcl.training.loop import learn_tasks
from jaxcl.training.processes import agreed, is_first_process
from jaxcl.training.progress import Event, Progress
from jaxcl.training.schedule import Schedule

CHECKPOINTS = "checkpoints"

# Given the progress from which a run resumes, yields a function that is shown all later progress.
Watcher = Callable[[Progress | None], contextlib.AbstractContextManager[Callable[[Any], None]]]


def warn_if_near_chance(accuracy: float, task: Task, spec: TaskSpec, *, index: int) -> None:
    """Warns if a task's accuracy, just after it was learnt, is little better than a guess's."""
    counts = np.unique(task.labels, return_counts=True)[1]
    # A guess takes the commonest class, and with a shared head must also hit the task's classes.
    chance = 100 * counts.max() / task.size * len(counts) / len(spec.classes)
    if accuracy < chance + min(chance / 2, (100 - chance) / 4):
        JaxclWarning.emit(
            f"Task {index + 1} ended near chance: {accuracy:.1f}% right, where guessing gives "
            f"{chance:.1f}%. Try more epochs or examples, another learning rate, or another method."
        )


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that is ready to train, since its settings and data have been checked.

    Attributes:
        identity: The entries of `results.json` that are known before training.
        key: The random key for training.
        method: The continual-learning method.
        stream: The initial parameters and the tasks.
        schedule: How each task is trained.
    """

    identity: dict[str, Any]
    key: jax.Array
    method: Method
    stream: Stream
    schedule: Schedule

    def execute(
        self,
        on_progress: Callable[[Event], None] = lambda event: None,
        checkpoints: Checkpoints | None = None,
    ) -> dict[str, Any]:
        """Trains, and returns the content of `results.json`."""
        outcome = learn_tasks(
            self.key,
            self.method,
            self.stream.params,
            self.stream.tasks,
            schedule=self.schedule,
            allow_task_id=True,  # What shows only after training is reported, and not refused.
            on_progress=on_progress,
            checkpoints=checkpoints,
        )
        results, scenario = summarize(self.identity, self.method, outcome), self.stream.scenario
        tests = [make_data().evaluation for make_data in self.stream.tasks]
        for index, test in enumerate(tests):
            row = outcome.accuracy[0 if self.method.is_joint else index]
            spec = scenario.spec(index if test.needs_task_id else len(row) - 1)
            warn_if_near_chance(row[index], test, spec, index=index)
        if outcome.needs_task_id and classes_differ(scenario, len(self.stream.tasks)):
            results["acc_without_task_id"] = accuracy_without_task_id(
                scenario,
                functools.partial(self.method.task_params, outcome.state, outcome.params),
                tests,
                batch_size=self.schedule.evaluation_batch_size,
            )
        return results


def stored_results(workdir: Path, identity: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the results in `workdir` if it has any, and raises if they are another run's."""
    if not (workdir / FILE_NAME).exists():
        return None
    try:
        stored = settings_of(results := read_results(workdir))
    except (KeyError, TypeError) as error:
        raise InputError(f"{workdir / FILE_NAME} is not a jaxcl results file.") from error
    check_same_settings(workdir, stored, settings_of(identity), defaults=assumed_settings(identity))
    return results


def finish_run(
    run: Run,
    workdir: Path,
    *,
    interval: float = DEFAULT_INTERVAL,
    tensorboard: bool = False,
    watch: Watcher = lambda start: contextlib.nullcontext(lambda progress: None),
) -> dict[str, Any]:
    """Trains or resumes the run unless `workdir` has its results already, and returns them.

    Args:
        run: The run.
        workdir: Its folder.
        interval: The seconds between checkpoints within a task.
        tensorboard: Whether to write TensorBoard events beside `epochs.jsonl`.
        watch: Is shown each `Progress` once a checkpoint could hold it, and each `Event`.
    """
    if results := agreed("results", lambda: stored_results(workdir, run.identity), bool):
        return results
    with open_checkpoints(
        workdir / CHECKPOINTS,
        run.method,
        run.stream.params,
        settings=settings_of(run.identity),
        defaults=assumed_settings(run.identity),
        interval=interval,
        notes=notes_of(run.identity, run.stream.scenario, tasks=len(run.stream.tasks)),
    ) as opened:
        steps = opened.newest.steps if opened.newest else 0
        with (
            open_logs(workdir, steps=steps, tensorboard=tensorboard) as log,
            watch(opened.newest) as show,
        ):

            def note(progress: Progress) -> None:
                opened.note(progress)
                show(progress)

            def on_progress(event: Event) -> None:
                log(event)
                show(event)

            results = run.execute(on_progress, opened._replace(note=note))
        if is_first_process():
            write_results(workdir, results)
    return results
