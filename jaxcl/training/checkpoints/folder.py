"""Manages the checkpoints of one run: when they are written, which are kept, and who resumes."""

import contextlib
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

from jaxcl._utils.checks import check_interval
from jaxcl._utils.eager import is_finite
from jaxcl._utils.files import local_path
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.methods.base import Method
from jaxcl.training.checkpoints.comparison import check_same_settings
from jaxcl.training.checkpoints.storage import DamagedError, Stored, read_stored, write_stored
from jaxcl.training.processes import agreed, is_first_process
from jaxcl.training.progress import Progress

DEFAULT_INTERVAL = 180.0
_NAME = re.compile(r"(\d+)-(after|within)-task-\d+")


class Checkpoints(NamedTuple):
    """An open folder of checkpoints, for `learn_tasks`.

    Attributes:
        newest: The progress in the newest checkpoint, if there is one.
        note: A function that is given each new `Progress`, and saves it if a checkpoint is due.
    """

    newest: Progress | None
    note: Callable[[Progress], None]


def list_checkpoints(folder: Path, *, task_ends_only: bool = False) -> list[Path]:
    """Returns the checkpoints in a folder, or only those at the end of a task, newest first."""
    pattern = "*-after-*" if task_ends_only else "*"
    paths = [path for path in folder.glob(pattern) if _NAME.fullmatch(path.name)]
    return sorted(paths, key=_serial, reverse=True)


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])


def read_newest(paths: Sequence[Path]) -> tuple[Path, Stored]:
    """Reads the first of the checkpoints that is not damaged, and warns of those that are."""
    errors: list[DamagedError] = []
    for path in paths:
        try:
            stored = read_stored(path)
        except DamagedError as error:
            errors.append(error)
            continue
        for damage in errors:
            JaxclWarning.emit(f"{damage} Falling back to {path.name}.")
        return path, stored
    raise DamagedError(f"{errors[0]} No earlier checkpoint can be used.")


def _map_params(function: Callable[[PyTree], PyTree], progress: Progress) -> Progress:
    at = progress.position
    if at is not None and at.plateau.best is not None:
        state, params = at.plateau.best
        at = at._replace(plateau=at.plateau._replace(best=(state, function(params))))
    return progress._replace(params=function(progress.params), position=at)


def write_progress(folder: Path, progress: Progress, method: Method, about: Any) -> Path:
    """Adds a checkpoint. The parameters are stored by path, so that any kind of tree can be."""
    serial = 1 + max(map(_serial, list_checkpoints(folder)), default=0)
    when, task = ("within", progress.tasks + 1) if progress.position else ("after", progress.tasks)
    path = folder / f"{serial:04d}-{when}-task-{task}"
    write_stored(path, _map_params(leaves_by_path, progress), method.records, about)
    return path


def restore_progress(stored: Stored, method: Method, like: PyTree) -> Progress:
    """Returns a checkpoint's progress, with the parameters in the tree structure of `like`."""

    def as_tree(leaves: Mapping[str, Any]) -> PyTree:
        there, here = (jax.tree.map(np.shape, part) for part in (leaves, leaves_by_path(like)))
        if paths := [path for path in {**there, **here} if there.get(path) != here.get(path)]:
            raise InputError(
                f"The checkpoint is of another model: {paths[0]!r} has the shape "
                f"{there.get(paths[0])} there and {here.get(paths[0])} here."
            )
        return replace_leaves(like, leaves)

    return _map_params(as_tree, stored.value(method.records))


def _tidy(folder: Path, damaged: Sequence[Path]) -> None:
    """Marks the damaged checkpoints, and keeps the newest two and the newest two task ends."""
    for path in filter(Path.exists, damaged):
        path.rename(path.with_name(f"damaged-{path.name}"))
    paths, task_ends = list_checkpoints(folder), list_checkpoints(folder, task_ends_only=True)
    for path in set(paths[2:]) - set(task_ends[:2]):
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder and locks it against other runs. The lock ends with the process."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise BlockingIOError(f"Another run is using {folder}.") from error
    except OSError as error:
        raise OSError(f"Cannot write in {folder}: {error.strerror}.") from error
    try:
        for draft in folder.glob(".draft-*"):
            shutil.rmtree(draft, ignore_errors=True)
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def open_checkpoints(
    folder: str | os.PathLike[str],
    method: Method,
    params: PyTree,
    *,
    settings: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
    interval: float = DEFAULT_INTERVAL,
    notes: Any = None,
) -> Iterator[Checkpoints]:
    """Opens a folder in which `learn_tasks` saves a run, and from which it resumes.

    A run is saved after each task, at intervals, and on Ctrl-C. The newest two checkpoints are
    kept, and the newest two that end a task. Of several processes, only the first writes.

    Args:
        folder: The folder of checkpoints. It is created if it is missing.
        method: The run's method.
        params: Its initial parameters. Only their structure and shapes are used.
        settings: JSON data that identifies this run: its seed, data, schedule and the
            method's options. Checkpoints with other settings are refused.
        defaults: The values to assume for settings that older checkpoints lack.
        interval: The seconds between checkpoints within a task.
        notes: Any other JSON data to keep with each checkpoint.

    Raises:
        InputError: If the checkpoints are another run's, are all damaged, or have a newer format.
        OSError: If another run has the folder open, or it cannot be written.
    """
    check_interval("interval", interval, "[0, inf]")
    folder = local_path("folder", folder)
    about = json.loads(json.dumps({"settings": settings, "notes": notes}))
    with contextlib.ExitStack() as stack:

        def read() -> tuple[Path | None, Progress | None]:
            if is_first_process():
                stack.enter_context(locked(folder))
            if not (paths := list_checkpoints(folder)):
                return None, None
            path, stored = read_newest(paths)
            check_same_settings(
                folder, stored.about["settings"], about["settings"], defaults=defaults
            )
            return path, restore_progress(stored, method, params)

        resumed, newest = agreed(
            "settings or checkpoints", read, lambda found: (about, found[0] and found[0].name)
        )
        if not is_first_process():
            yield Checkpoints(newest, lambda progress: None)
            return
        # Those that are newer than the one that was read could not be read.
        damaged = list(itertools.takewhile(lambda p: p != resumed, list_checkpoints(folder)))
        unsaved: Progress | None = None
        saved_at = time.monotonic()

        def save(progress: Progress) -> None:
            nonlocal saved_at, unsaved
            if at := progress.position:
                # Never save weights that are not finite. The loop raises for them after the epoch.
                if not is_finite((at.loss, at.trained)):
                    return
                progress = progress._replace(position=at._replace(loss=np.float32(at.loss)))
            write_progress(folder, progress, method, about)
            _tidy(folder, damaged)
            saved_at, unsaved = time.monotonic(), None

        def note(progress: Progress) -> None:
            nonlocal unsaved
            unsaved = progress
            if progress.position is None or time.monotonic() - saved_at >= interval:
                save(progress)

        try:
            yield Checkpoints(newest, note)
        except KeyboardInterrupt:
            if unsaved is not None:
                save(unsaved)
            raise
