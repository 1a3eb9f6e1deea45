"""Splits a tree of records into JSON and plain arrays, and joins them again, without pickles.

Orbax needs a tree's structure to restore it, but a method's state changes shape with every task.
So the structure is stored too. A record is stored under its class's name and its fields' names:
renaming either needs an entry in `_STORED_NAMES`, and a new field needs a default.
"""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._tracing.layout import Leaf
from jaxcl._tracing.roles import fields_of_stored_reason
from jaxcl.errors import InputError

# Orbax refuses empty arrays, and takes as long over a scalar as over a matrix.
_INLINE_BYTES = 256
# jaxcl's classes and fields that were renamed, and the old names under which they are still stored.
_STORED_NAMES = {
    "Normalization": "Colours",
    "TaskSpec": "Reading",
    "Classifier.normalizations": "colours",
    "Permuted.normalization": "colours",
    "Permuted.shared_spec": "shared",
    "Split.specs": "readings",
}


def _stored_name(kind: type, field: str = "") -> str:
    """Returns the name under which a class, or one of its fields, is stored."""
    renamed = _STORED_NAMES if kind.__module__.startswith("jaxcl.") else {}
    return renamed.get(f"{kind.__name__}.{field}".rstrip("."), field or kind.__name__)


def _stored_fields(kind: Any) -> dict[str, str]:
    """Returns {stored name: attribute} for the fields of a dataclass or a named tuple."""
    names = kind._fields if issubclass(kind, tuple) else [f.name for f in dataclasses.fields(kind)]
    return {_stored_name(kind, name): name for name in names}


class _UnknownRecordError(TypeError, InputError):
    """A type that cannot be saved. As an `InputError`, the command reports it as a mistake."""


def encode(value: Any, records: Iterable[type]) -> tuple[Any, dict[str, np.ndarray]]:
    """Returns a value's structure as JSON data, and its large arrays. Shared arrays stay shared.

    Args:
        value: Arrays, numbers, strings and None, in dictionaries, lists, tuples and `records`.
        records: The dataclasses, named tuples and enums that may occur.
    """
    known = set(records)
    if len(set(map(_stored_name, known))) < len(known):
        raise InputError(f"Two records have one name: {sorted(map(_stored_name, known))}.")
    arrays: dict[str, np.ndarray] = {}
    described: dict[int, dict[str, Any]] = {}

    def describe(leaf: Any) -> dict[str, Any]:
        on_device = isinstance(leaf, jax.Array)
        entry: dict[str, Any] = {"on_device": on_device}
        if on_device and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            entry["key"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
        array = np.asarray(leaf)
        entry |= {"shape": list(array.shape), "dtype": array.dtype.name}
        if array.nbytes <= _INLINE_BYTES:
            return {**entry, "hex": array.tobytes().hex()}
        arrays[name := str(len(arrays))] = array
        return {**entry, "name": name}

    def walk(node: Any) -> Any:
        kind = type(node)
        if node is None or kind in (bool, int, float, str):
            return node
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            if id(node) not in described:
                described[id(node)] = describe(node)
            return {"array": described[id(node)]}
        if kind is dict:
            return {"dict": [[walk(key), walk(item)] for key, item in node.items()]}
        if kind in (list, tuple):
            return {kind.__name__: [walk(item) for item in node]}
        if kind not in known:
            raise _UnknownRecordError(
                f"A {kind.__name__} cannot be saved: it is not in the method's records. If it is "
                f"a dataclass or a named tuple, give Method(records=({kind.__name__},))."
            )
        if isinstance(node, enum.Enum):
            return {"record": _stored_name(kind), "member": node.name}
        fields = {key: walk(getattr(node, name)) for key, name in _stored_fields(kind).items()}
        return {"record": _stored_name(kind), "fields": fields}

    return walk(value), arrays


def array_entries(structure: Any) -> dict[str, Mapping[str, Any]]:
    """Returns {name: shape and dtype} for the arrays that a structure from `encode` refers to."""
    entries = jax.tree.leaves(
        structure, is_leaf=lambda n: isinstance(n, dict) and {"name", "dtype"} <= n.keys()
    )
    return {entry["name"]: entry for entry in entries if isinstance(entry, dict)}


def decode(structure: Any, arrays: Mapping[str, np.ndarray], records: Iterable[type]) -> Any:
    """Rebuilds a value from the output of `encode`. It calls no class other than the `records`."""
    known: dict[str, Any] = {_stored_name(kind): kind for kind in records}
    loaded: dict[str, Any] = {}

    def load(entry: Mapping[str, Any], array: np.ndarray) -> Any:
        if "key" in entry:
            return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"])
        return jnp.asarray(array) if entry["on_device"] else array

    def walk(node: Any) -> Any:
        match node:
            case {"array": {"name": name} as entry}:
                if name not in loaded:
                    loaded[name] = load(entry, arrays[name])
                return loaded[name]
            case {"array": entry}:
                values = np.frombuffer(bytearray.fromhex(entry["hex"]), jnp.dtype(entry["dtype"]))
                return load(entry, values.reshape(entry["shape"]))
            case {"dict": pairs}:
                return {walk(key): walk(item) for key, item in pairs}
            case {"list": items}:
                return list(map(walk, items))
            case {"tuple": items}:
                return tuple(map(walk, items))
            case {"record": name} if name not in known:
                raise InputError(f"What was saved holds a {name}, which this method does not have.")
            case {"record": name, "member": member}:
                return known[name][member]
            case {"record": name, "fields": fields}:
                names = _stored_fields(known[name])
                given = {names.get(key, key): walk(value) for key, value in fields.items()}
                if known[name] is Leaf and "reason" in given:  # Format 1.
                    given |= fields_of_stored_reason(given.pop("reason"))
                return known[name](**given)
        return node

    try:
        return walk(structure)
    except (TypeError, KeyError) as error:
        raise InputError(f"This was saved by another version of jaxcl: {error}") from error
