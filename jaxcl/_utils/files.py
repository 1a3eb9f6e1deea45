"""Refuses remote paths, and writes files so that an interrupted write leaves the old one intact."""

import contextlib
import os
import re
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


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 text atomically, and creates the parent folders if they are missing."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from error
