"""Carries out a run behind a progress bar, from wherever its folder has come to."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxcl._driver.preparation import Run, defaults_of, settings_of
from jaxcl._driver.results import FILE_NAME, read_results, write_results
from jaxcl.training.checkpoints.comparison import check_same_settings
from jaxcl.training.checkpoints.folder import DEFAULT_INTERVAL
from jaxcl.training.processes import agreed, is_first_process
from jaxcl.training.progress import Position, Progress

_BAR = "{desc} {percentage:3.0f}% |{bar}| {elapsed} gone, {remaining} left{postfix}"


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM. Its argument is the signal's number."""


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[Callable[[], None]]:
    """Turns both signals into `Stopped`, and a second one into the end of the process.

    Python drops an exception that is raised in a finaliser, so what is yielded raises it again.
    """
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()

    def check() -> None:
        if received:
            raise Stopped(received[0])

    def stop(number: int, frame: Any) -> None:
        received.append(number)
        for other in numbers:
            signal.signal(other, signal.SIG_DFL)
        check()

    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield check
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _finished(run: Run, workdir: Path) -> dict[str, Any] | None:
    if not (workdir / FILE_NAME).exists():
        return None
    results = read_results(workdir)
    try:
        there = settings_of(results)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{workdir / FILE_NAME} is not a jaxcl results file.") from error
    check_same_settings(
        workdir, there, settings_of(run.identity), defaults=defaults_of(run.identity)
    )
    print(f"{workdir} holds this run already. Delete it to train again.", file=sys.stderr)
    return results


def finish_run(run: Run, workdir: Path, *, interval: float = DEFAULT_INTERVAL) -> dict[str, Any]:
    """Trains what `workdir` does not hold yet, and saves the results there."""
    results = agreed("results", lambda: _finished(run, workdir), bool)
    if results is not None:
        return results
    with (
        _stopping_on_signals() as check,
        run.open_checkpoints(workdir, interval=interval) as opened,
    ):
        for choice in run.stream.choices:
            print(choice, file=sys.stderr)
        start = opened.newest or Progress(None)
        tasks = 1 if run.method.is_joint else len(run.stream.tasks)
        if opened.newest is not None:
            where = "within task" if start.position else "after task"
            print(f"Resuming {where} {start.tasks + bool(start.position)}.", file=sys.stderr)
        stages, epochs = 1 + len(run.method.later_stages), run.schedule.epochs

        def epochs_before(progress: Progress) -> int:
            at = progress.position or Position(0)
            return (min(progress.tasks, tasks) * stages + at.stage) * epochs + at.epoch

        # The mean rate is the better guide, because epochs after a task boundary take longer.
        with tqdm(
            desc=f"{run.identity['method']} on {run.identity['benchmark']}",
            total=tasks * stages * epochs,
            initial=epochs_before(start),
            bar_format=_BAR,
            smoothing=0,
            disable=not is_first_process(),
        ) as bar:

            def note(progress: Progress) -> None:
                opened.note(progress)
                check()
                if epochs_before(progress) > bar.n:
                    bar.update(epochs_before(progress) - bar.n)

            def on_epoch(task: int, loss: float) -> None:
                bar.set_postfix_str(f"task {task + 1}/{tasks}, loss {loss:.3f}", refresh=False)

            results = run.execute(on_epoch, opened._replace(note=note))
        if is_first_process():
            write_results(workdir, results)
    return results
