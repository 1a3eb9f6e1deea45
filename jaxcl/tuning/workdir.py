"""The folder in which a tune keeps its work until it has finished."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxcl._utils.files import check_unused
from jaxcl.errors import InputError

CHECKPOINT = "checkpoint.npz"


@contextlib.contextmanager
def working_towards(output: Path, identity: str) -> Iterator[Path]:
    """Yields the locked folder of the tune with this identity, and deletes it after a success."""
    root = output.with_name(f"{output.name}.partial")
    if not (marker := root / "jaxcl-tune").exists():
        check_unused(root)
    (folder := root / identity).mkdir(parents=True, exist_ok=True)
    marker.touch()
    try:
        with filelock.FileLock(root / "lock", timeout=0):
            if {*root.glob(f"*/{CHECKPOINT}")} - {folder / CHECKPOINT}:
                raise InputError(
                    f"{root} holds an unfinished tune with other flags or files. Repeat that "
                    "command to resume it, or delete the folder."
                )
            for leftover in folder.glob(f".{CHECKPOINT}.*"):  # From a kill while writing.
                leftover.unlink()
            yield folder
            shutil.rmtree(root)
    except filelock.Timeout as error:
        raise InputError(f"Another tune is writing {output}.") from error
