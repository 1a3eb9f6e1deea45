"""Reads pickled dictionaries of uint8 arrays, without running any code that they name."""

import io
import pickle
from typing import Any

import numpy as np

from jaxcl.errors import InputError

_ARRAY_NAMES = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    *((f"numpy.{core}.multiarray", "_reconstruct") for core in ("core", "_core")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
}


class _Stub:
    """Stands in for a NumPy object in a pickle, and only records its arguments and state."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """An unpickler that runs no code, not even NumPy's, which can mistake bytes for pointers."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _ARRAY_NAMES:
            raise InputError(f"it would run {module}.{name}, which no published data set does")
        return _Stub


def _as_array(value: Any) -> Any:
    """Returns the uint8 array that a stub stands for, and any other value as it is."""
    match value:
        case _Stub(state=(_, shape, _Stub(args=("u1" | b"u1", *_)), fortran, bytes(data))):
            return np.frombuffer(data, np.uint8).reshape(shape, order="F" if fortran else "C")
        # The form of pickle's protocol 5.
        case _Stub(args=(bytes() | bytearray() as data, _Stub(args=("u1", *_)), shape, order)):
            return np.frombuffer(data, np.uint8).reshape(shape, order=order)
    return value


def load_dictionary(content: bytes) -> dict[str, Any]:
    """Returns a pickled dictionary with text keys, or an empty one if it holds anything else."""
    loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    items = loaded.items() if isinstance(loaded, dict) else ()
    # Python 2 wrote its strings as bytes.
    return {k.decode() if isinstance(k, bytes) else k: _as_array(value) for k, value in items}
