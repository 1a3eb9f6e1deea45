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
        member, npy = self._members[name], np.lib.format
        with self._zip.open(member) as file:
            is_v1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
            if dtype.hasobject:
                raise InputError(
                    f"{name} holds pickled Python objects; save it as numbers, or with .astype(str)"
                )
            nbytes = math.prod(shape) * dtype.itemsize
            if nbytes != member.file_size - file.tell():
                raise InputError(f"{name} claims the shape {shape}, but its data has another size")
            check_fits(name, nbytes)
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)
