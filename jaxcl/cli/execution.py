"""Trains or resumes a run with a progress bar, and stops it cleanly on a signal."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from jaxcl.reporting.cells import printable
from jaxcl.runs.logs import open_logs
from jaxcl.runs.preparation import Run, check_same_run
from jaxcl.runs.results import FILE_NAME, read_results, write_results
from jaxcl.training.checkpoints.comparison import AnotherRunError
from jaxcl.training.checkpoints.folder import DEFAULT_INTERVAL
from jaxcl.training.events import EpochEnd, Event
from jaxcl.training.processes import agreed, is_first_process, largest
from jaxcl.training.progress import Position, Progress

_BAR = "{desc} {percentage:3.0f}% |{bar}| {elapsed} elapsed, {remaining} left{postfix}"


class Stopped(KeyboardInterrupt):
    """Raised on Ctrl-C or SIGTERM. Its argument is the signal's number."""


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[Callable[[Progress], None]]:
    """Raises `Stopped` on the first SIGINT or SIGTERM, and lets a second one end the process.

    Call the yielded function between chunks. Several processes raise only there, all together,
    since one that left alone would keep the others waiting. A single process raises at once, and
    there again, because Python drops an exception that is raised in a finaliser.
    """
    received, is_alone = 0, jax.process_count() == 1
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()

    def check(progress: Progress) -> None:
        if not is_alone:
            jax.block_until_ready(progress)  # A signal cannot interrupt the wait in `largest`.
        if number := largest(received):
            raise Stopped(number)

    def stop(number: int, frame: Any) -> None:
        nonlocal received
        received = number
        for other in numbers:
            signal.signal(other, signal.SIG_DFL)
        if is_alone:
            raise Stopped(number)

    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield check
    except Stopped:
        if not is_alone:
            handlers.clear()  # This process's own signal may yet come, while the first is saving.
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:  # It came after the last check, and must still stop the next seed's run.
        signal.raise_signal(received)


def _stored_results(run: Run, workdir: Path) -> dict[str, Any] | None:
    if not (workdir / FILE_NAME).exists():
        return None
    results = read_results(workdir)
    check_same_run(workdir, results, run.identity)
    print(f"{workdir} holds this run already. Delete it to train again.", file=sys.stderr)
    return results


def holds_run(workdir: Path, run: Run) -> bool:
    """Returns whether the folder has the results or a checkpoint of this very run."""
    try:
        if (workdir / FILE_NAME).exists():
            check_same_run(workdir, read_results(workdir), run.identity)
            return True
        with run.open_checkpoints(workdir) as opened:
            return opened.newest is not None
    except AnotherRunError:
        return False


def finish_run(
    run: Run, workdir: Path, *, interval: float = DEFAULT_INTERVAL, tensorboard: bool = False
) -> dict[str, Any]:
    """Trains or resumes the run unless `workdir` has its results already, and returns them."""
    results = agreed("results", lambda: _stored_results(run, workdir), bool)
    if results is not None:
        return results
    with (
        _stopping_on_signals() as check,
        run.open_checkpoints(workdir, interval=interval) as opened,
    ):
        for choice in run.stream.choices:
            print(printable(choice), file=sys.stderr)
        start = opened.newest or Progress(None)
        tasks = 1 if run.method.is_joint else len(run.stream.tasks)
        if opened.newest is not None:
            where = "within task" if start.position else "after task"
            print(f"Resuming {where} {start.tasks + bool(start.position)}.", file=sys.stderr)
        stages, epochs = 1 + len(run.method.later_stages), run.schedule.epochs

        def epochs_done(progress: Progress) -> int:
            at = progress.position or Position(0)
            return (min(progress.tasks, tasks) * stages + at.stage) * epochs + at.epoch

        logs = (
            open_logs(workdir, steps=start.steps, tensorboard=tensorboard)
            if is_first_process()
            else contextlib.nullcontext(lambda event: None)
        )
        # Estimate the time left from the mean rate, since epochs after a task boundary are slower.
        with (
            logs as log,
            tqdm(
                desc=f"{run.identity['method']} on {run.identity['benchmark']}",
                total=tasks * stages * epochs,
                initial=epochs_done(start),
                bar_format=_BAR,
                smoothing=0,
                disable=not is_first_process(),
            ) as bar,
        ):

            def note(progress: Progress) -> None:
                opened.note(progress)
                check(progress)
                if epochs_done(progress) > bar.n:
                    bar.update(epochs_done(progress) - bar.n)

            def on_progress(event: Event) -> None:
                log(event)
                if isinstance(event, EpochEnd):
                    text = f"task {event.task + 1}/{tasks}, loss {event.loss:.3f}"
                    bar.set_postfix_str(text, refresh=False)

            results = run.execute(on_progress, opened._replace(note=note))
        if is_first_process():
            write_results(workdir, results)
    return results
