"""Shows a run's progress, and stops it cleanly on a signal."""

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from jaxcl.reporting.cells import printable
from jaxcl.runs.execution import Run, finish_run
from jaxcl.runs.results import FILE_NAME
from jaxcl.training.processes import is_first_process, largest
from jaxcl.training.progress import EpochEnd, Event, Position, Progress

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


@contextlib.contextmanager
def _progress_bar(
    run: Run, check: Callable[[Progress], None], start: Progress | None
) -> Iterator[Callable[[Progress | Event], None]]:
    for choice in run.stream.choices:
        print(printable(choice), file=sys.stderr)
    if start is not None:
        where = "within task" if start.position else "after task"
        print(f"Resuming {where} {start.tasks + bool(start.position)}.", file=sys.stderr)
    tasks = 1 if run.method.is_joint else len(run.stream.tasks)
    stages, epochs = 1 + len(run.method.later_stages), run.schedule.epochs

    def epochs_done(progress: Progress) -> int:
        at = progress.position or Position(0)
        return (min(progress.tasks, tasks) * stages + at.stage) * epochs + min(at.epoch, epochs)

    def show(news: Progress | Event) -> None:
        if isinstance(news, EpochEnd):
            bar.set_postfix_str(
                f"task {news.task + 1}/{tasks}, loss {news.loss:.3f}", refresh=False
            )
        elif isinstance(news, Progress):
            check(news)
            if epochs_done(news) > bar.n:
                bar.update(epochs_done(news) - bar.n)

    # Estimate the time left from the mean rate, since epochs after a task boundary are slower.
    with tqdm(
        desc=f"{run.identity['method']} on {run.identity['benchmark']}",
        total=tasks * stages * epochs,
        initial=epochs_done(start) if start else 0,
        bar_format=_BAR,
        smoothing=0,
        disable=not is_first_process(),
    ) as bar:
        yield show


def finish_with_progress(run: Run, workdir: Path, **options: Any) -> dict[str, Any]:
    """Calls `finish_run` with these options, under a progress bar and a handler of signals."""
    was_finished = (workdir / FILE_NAME).exists()
    with _stopping_on_signals() as check:
        watch = functools.partial(_progress_bar, run, check)
        results = finish_run(run, workdir, watch=watch, **options)
    if was_finished:
        print(f"{workdir} holds this run already. Delete it to train again.", file=sys.stderr)
    return results
