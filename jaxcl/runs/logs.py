"""Writes a run's progress as a line of JSON for each epoch, and as TensorBoard events."""

import contextlib
import json
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxcl.errors import InputError
from jaxcl.training.processes import is_first_process
from jaxcl.training.progress import EpochEnd, Event

EPOCHS_FILE = "epochs.jsonl"


def import_summary_writer() -> Any:
    """Returns the class that writes TensorBoard events, or raises if it is not installed."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError('For --tensorboard, pip install "jaxcl[tensorboard]".') from error
    return SummaryWriter


def _lines_up_to(path: Path, steps: int) -> Iterator[str]:
    """Yields the lines of the epochs that a run which resumes after `steps` does not repeat."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A kill may cut a line short.
            if json.loads(line)["steps"] <= steps:
                yield line.decode() + "\n"


def _as_line(event: EpochEnd) -> str:
    # The command counts from one.
    counts = {name: getattr(event, name) + 1 for name in ("task", "stage", "epoch")}
    return json.dumps({**event._asdict(), **counts, "seconds": round(event.seconds, 3)}) + "\n"


def _scalars(event: Event) -> dict[str, float | None]:
    if isinstance(event, EpochEnd):
        losses = {"loss/training": event.loss, "loss/validation": event.validation_loss}
        return {**losses, "learning_rate": event.learning_rate}
    each = {f"accuracy/task_{task}": value for task, value in enumerate(event.accuracy, start=1)}
    return {"accuracy/mean": statistics.fmean(event.accuracy), **each}


@contextlib.contextmanager
def open_logs(workdir: Path, *, steps: int, tensorboard: bool) -> Iterator[Callable[[Event], None]]:
    """Yields a function that logs an event. What was logged after `steps` steps is dropped."""
    if not is_first_process():
        yield lambda event: None
        return
    path, writer = workdir / EPOCHS_FILE, None
    path.write_text("".join(_lines_up_to(path, steps)), encoding="utf-8")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("a", encoding="utf-8", buffering=1))
        if tensorboard:
            # Its `flush` misses queued events, so a short interval keeps a kill from losing them.
            folder = str(workdir / "tensorboard")
            writer = import_summary_writer()(folder, purge_step=steps + 1, flush_secs=1)
            stack.callback(writer.close)

        def log(event: Event) -> None:
            if isinstance(event, EpochEnd):
                file.write(_as_line(event))
            if writer is not None:
                for name, value in _scalars(event).items():
                    if value is not None:
                        writer.add_scalar(name, value, event.steps)

        yield log
