"""Writes and reads one checkpoint as an Orbax folder. docs/formats.md gives the format."""

import concurrent.futures
import contextlib
import json
import logging
import math
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import absl.logging
import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._protection.collect.statistics import Moments
from jaxcl._protection.projection.null_rule import NullSpaces
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.roles import Role
from jaxcl._utils.files import local_path
from jaxcl._utils.memory import check_fits
from jaxcl.errors import InputError
from jaxcl.methods.base import Method, MethodState
from jaxcl.subspaces.basis import Complement, Subspace
from jaxcl.subspaces.moments import Moment
from jaxcl.training.checkpoints.encoding import array_entries, decode, encode
from jaxcl.training.progress import Position, Progress
from jaxcl.training.schedule import Plateau

FORMAT_VERSION = 2
_HEADER = "header.json"
_RECORDS = (
    *(Progress, Position, Plateau, MethodState, Layout, Leaf, Policy, Role),
    *(Subspaces, Subspace, Complement, NullSpaces, Moments, Moment),
)


class DamagedError(InputError):
    """Raised when a part of a checkpoint is missing or has changed."""


class Stored(NamedTuple):
    """A checkpoint that has been read and checked.

    Attributes:
        about: The JSON data that was saved with it.
        structure: The JSON description of the saved value, from `encode`.
        arrays: The arrays that it names.
    """

    about: Mapping[str, Any]
    structure: Any
    arrays: Mapping[str, np.ndarray]

    def value(self, records: Iterable[type]) -> Any:
        """Rebuilds the saved value, which may contain these `records`."""
        return decode(self.structure, self.arrays, (*_RECORDS, *records))


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _file_checksums(folder: Path) -> dict[str, int]:
    """Checksums the files that Orbax reads, since it prints tracebacks for a damaged one."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.suffix != ".txt"]
    return {path.relative_to(folder).as_posix(): _file_checksum(path) for path in paths}


def _reason(error: Exception) -> str:
    """Returns an error's cause, without the pages of context that TensorStore adds."""
    text = str(error).strip().partition("\n")[0]
    if system := re.search(r"os_error_code='(\d+)'", text):
        return os.strerror(int(system[1]))
    return getattr(error, "strerror", None) or text.partition(" [")[0].rstrip(".") or repr(error)


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    """Yields an Orbax checkpointer, and mutes Orbax's log, which prints pages for every save."""
    import orbax.checkpoint as ocp  # It is slow to import.

    def is_not_from_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in Path(record.pathname).parts

    (logger := absl.logging.get_absl_logger()).addFilter(is_not_from_orbax)
    # Each process acts alone, and Orbax must not wait for the others.
    index = jax.process_index()
    alone = {
        "multiprocessing_options": ocp.options.MultiprocessingOptions(
            primary_host=index, active_processes={index}
        )
    }
    try:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler(**alone), **alone) as checkpointer:
            yield checkpointer
    finally:
        logger.removeFilter(is_not_from_orbax)


def write_stored(path: Path, value: Any, records: Iterable[type], about: Mapping[str, Any]) -> None:
    """Writes a value to a new folder atomically."""
    if path.exists():
        raise FileExistsError(f"{path} exists already, and is not overwritten.")
    structure, arrays = encode(value, (*_RECORDS, *records))
    content = json.loads(json.dumps({"about": about, "structure": structure}))
    draft = path.absolute().with_name(f".draft-{uuid.uuid4().hex}")

    def write() -> None:
        try:
            draft.mkdir(parents=True)
            if arrays:
                with _checkpointer() as checkpointer:
                    checkpointer.save(draft / "arrays", arrays)
            content["files"] = _file_checksums(draft)
            header = {"format_version": FORMAT_VERSION, "crc32": _checksum(content)}
            with (draft / _HEADER).open("w", encoding="utf-8") as file:
                json.dump({**header, "content": content}, file)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(path)
        except (OSError, ValueError) as error:
            raise OSError(f"Cannot write {path}: {_reason(error)}.") from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    # Only the main thread gets Ctrl-C, and it waits for this one to finish.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(write).result()


def _read_arrays(path: Path, structure: Any) -> Mapping[str, np.ndarray]:
    entries = array_entries(structure)
    forms = {name: (entry["shape"], jnp.dtype(entry["dtype"])) for name, entry in entries.items()}
    check_fits(str(path), sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms.values()))
    if not forms:
        return {}
    with _checkpointer() as checkpointer:
        target = {name: np.empty(*form) for name, form in forms.items()}
        return checkpointer.restore(path.absolute() / "arrays", target)


def _verify_checksums(path: Path, header: Mapping[str, Any]) -> None:
    if _checksum(header["content"]) != header["crc32"]:
        raise InputError("its header has another checksum than was saved")
    for name, checksum in header["content"]["files"].items():
        if _file_checksum(path / name) != checksum:
            raise InputError(f"{name} has another checksum than was saved")


def read_stored(path: Path) -> Stored:
    """Reads what `write_stored` wrote.

    Raises:
        DamagedError: If a part is missing or has changed.
        InputError: If it has a newer format, or is too large for this machine.
    """
    try:
        header = json.loads((path / _HEADER).read_bytes())
        is_newer = header["format_version"] > FORMAT_VERSION
        if not is_newer:
            _verify_checksums(path, header)
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {_reason(error)}.") from error
    if is_newer:
        raise InputError(f"{path} has format {header['format_version']}; upgrade jaxcl.")
    about, structure = header["content"]["about"], header["content"]["structure"]
    return Stored(about, structure, _read_arrays(path, structure))


def save_state(path: str | os.PathLike[str], state: MethodState, *, method: Method) -> None:
    """Saves a method's state in a new folder, for a training loop of your own."""
    write_stored(local_path("path", path), state, method.records, {})


def load_state(path: str | os.PathLike[str], *, method: Method) -> MethodState:
    """Loads a method's state from a folder that `save_state` wrote.

    Raises:
        InputError: If the folder is damaged, holds something else, or has a newer format.
    """
    if not local_path("path", path).is_dir():
        raise FileNotFoundError(f"There is no folder {path}.")
    state = read_stored(Path(path)).value(method.records)
    if not isinstance(state, MethodState):
        raise InputError(f"{path} was not written by save_state.")
    return state
