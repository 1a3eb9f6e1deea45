"""Refuses remote paths, names a file that cannot be read, and replaces files atomically."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxcl.errors import InputError


def local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """Returns `Path(path)`, or raises for a URL, which would silently become a local folder."""
    # `Path` has already shortened "gs://" to "gs:/", which may also be a folder that exists.
    match = re.match(r"([A-Za-z][\w+.-]+:)/(/?)", text := os.fspath(path))
    if match and (match[2] or not Path(match[1]).exists()):
        raise InputError(
            f"{name} must be a local path, got {text!r}. Mount the remote storage, or use a "
            "local folder and copy it."
        )
    return Path(path)


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turns any error in the block into a one-line `InputError` that names the file."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    # On a damaged file, pickle, SciPy, Pillow and TFDS each raise almost anything.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(f"Cannot read {path}: {reason}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which atomically replaces `path` once it is flushed to disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_unused(folder: Path) -> None:
    """Raises if a folder could only be written by replacing something."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already, and is not replaced. Name a new folder.")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which gets the name `path` once it is complete."""
    check_unused(path := path.expanduser().resolve())
    (temporary := path.with_name(f".{path.name}.{uuid.uuid4().hex}")).mkdir(parents=True)
    try:
        yield temporary
        temporary.rename(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 text atomically, and creates the parent folders if they are missing."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from error
