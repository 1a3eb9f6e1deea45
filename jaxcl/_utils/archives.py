"""Reads the arrays of an `.npz` file, and validates each header before allocating memory."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from jaxcl._utils.memory import check_fits
from jaxcl.errors import InputError


class Archive(Mapping[str, np.ndarray]):
    """A lazy mapping of the arrays in an open `.npz` file. Pickled objects are refused."""

    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file)
        self._members = {
            member.filename.removesuffix(".npy"): member for member in self._zip.infolist()
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> np.ndarray:
        with self._zip.open(self._members[name]) as file:
            shape, _, dtype = self._read_header(name, file)
            check_fits(name, math.prod(shape) * dtype.itemsize)
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns an array's shape, from its header alone."""
        with self._zip.open(self._members[name]) as file:
            return self._read_header(name, file)[0]

    def rows(self, name: str) -> Iterator[np.ndarray]:
        """Yields an array's rows, and holds only one at a time unless it is in Fortran's order."""
        with self._zip.open(self._members[name]) as file:
            (count, *row), is_fortran, dtype = self._read_header(name, file)
            if is_fortran:
                yield from self[name]
                return
            for _ in range(count):
                data = file.read(math.prod(row) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(row)[()]

    def _read_header(self, name: str, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
        npy = np.lib.format
        is_v1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(
                f"{name} holds pickled Python objects; save it as numbers, or with .astype(str)"
            )
        if math.prod(shape) * dtype.itemsize != self._members[name].file_size - file.tell():
            raise InputError(f"{name} claims the shape {shape}, but its data has another size")
        return shape, is_fortran, dtype
