"""Saves and loads moments, subspaces and curvatures as `.npz` files without pickles."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl._protection.collect.statistics import Moments
from jaxcl._protection.curvature_files import curvature_entries, read_curvature
from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._utils.archives import Archive
from jaxcl._utils.files import replacing
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError
from jaxcl.subspaces.basis import Subspace, as_subspace
from jaxcl.subspaces.energy import Moment
from jaxcl.subspaces.row_norms import NORM_BINS
from jaxcl.subspaces.sketch import Sketch

FORMAT_VERSION = 2


def _entries(value: Moments | Subspaces) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the header's entries and the arrays that stand for moments or subspaces."""
    arrays: dict[str, Any] = {f"lookups/{name}": counts for name, counts in value.lookups.items()}
    first: dict[int, str] = {}
    layers = value.layers
    sources = {name: first.setdefault(id(layers[name]), name) for name in value.layout.layers}
    for name in first.values():
        layer = as_subspace(layers[name]) if isinstance(value, Subspaces) else layers[name]
        arrays |= {f"{field}/{name}": x for field, x in vars(layer).items() if x is not None}
    if isinstance(value, Subspaces):
        return {"kind": "subspaces", "sources": sources, "tasks": int(value.task_count)}, arrays
    return {"kind": "moments", "sources": sources, "is_normalized": value.is_normalized}, arrays


def save(path: str | os.PathLike[str], value: Moments | Subspaces | Curvature) -> None:
    """Writes moments, subspaces or a curvature to one `.npz` file, which it replaces atomically."""
    if not isinstance(value, Moments | Subspaces | Curvature):
        raise TypeError(
            f"save takes a path and Moments, Subspaces or Curvature, not {type(value).__name__}."
        )
    header, arrays = curvature_entries(value) if isinstance(value, Curvature) else _entries(value)
    arrays = {name: np.asarray(gathered(array)) for name, array in arrays.items()}
    if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise InputError(f"{bad[0]!r} is NaN or infinite, so nothing was saved.")
    leaves = [
        {**dataclasses.asdict(leaf), "policy": leaf.policy.name.lower()}
        for leaf in value.layout.leaves
    ]
    header = {"format_version": FORMAT_VERSION, "leaves": leaves, **header}
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as file:
        text = json.dumps(header, default=int)
        np.savez(file, allow_pickle=False, header=np.array(text), **arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """Reads the `Moments`, `Subspaces` or `Curvature` that `save` wrote.

    Raises:
        InputError: If the file is damaged, is of another kind, or has a newer format.
    """
    with Path(path).open("rb") as file:
        try:
            archive = Archive(file)
            header = json.loads(archive["header"].item())
            if (version := header["format_version"]) <= FORMAT_VERSION:
                return _read(header, archive)
        # On a damaged file, zipfile and NumPy raise almost anything, and it varies with Python.
        except Exception as error:
            raise InputError(
                f"{path} is damaged, or was not written by jaxcl.save: {error}"
            ) from error
    raise InputError(f"{path} has format {version}, which needs a newer jaxcl.")


def _read(
    header: Mapping[str, Any], archive: Mapping[str, np.ndarray]
) -> Moments | Subspaces | Curvature:
    def array(name: str, shape: tuple[int | None, ...], dtype: Any) -> jax.Array:
        value = archive[name]
        fits = value.ndim == len(shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, value.shape, strict=True)
        )
        if not (fits and value.dtype == dtype and np.isfinite(value).all()):
            raise InputError(f"{name!r} is not a finite {np.dtype(dtype)} array of shape {shape}.")
        return jnp.asarray(value)

    def moment(leaf: Leaf) -> Moment | Sketch:
        def field(name: str, *shape: int | None) -> jax.Array:
            return array(f"{name}/{leaf.path}", (*leaf.stack, *shape), np.float32)

        norms = field("norms", NORM_BINS) if f"norms/{leaf.path}" in archive else None
        if f"product/{leaf.path}" in archive:
            return Sketch(field("product", leaf.width, None), field("trace"), field("count"), norms)
        return Moment(field("gram", leaf.width, leaf.width), field("count"), norms)

    def subspace(leaf: Leaf) -> Subspace:
        basis = array(f"basis/{leaf.path}", (*leaf.stack, leaf.width, None), np.float32)
        rank = array(f"rank/{leaf.path}", leaf.stack, np.int32)
        if not np.array_equal(np.any(basis, axis=-2).sum(axis=-1), rank):
            raise InputError(f"The basis of {leaf.path!r} does not have its rank.")
        return Subspace(basis, rank)

    layout = Layout(tuple(map(_read_leaf, header["leaves"])))
    if header["kind"] == "curvature":
        return read_curvature(header, layout, array)
    sources = header["sources"]
    leaves, dtype = layout.layers, {"moments": np.float32, "subspaces": np.bool_}[header["kind"]]
    lookups = {
        path: array(f"lookups/{path}", (leaf.table_rows,), dtype)
        for path, leaf in layout.tables.items()
    }
    if header["kind"] == "moments":
        moments = Moments.of(layout, lookups, sources.__getitem__, moment)
        return moments.replace(is_normalized=bool(header.get("is_normalized")))
    spaces = {source: subspace(leaves[source]) for source in set(sources.values())}
    layers = {path: spaces[sources[path]] for path in leaves}
    return Subspaces(layers, lookups, layout, jnp.asarray(header["tasks"], jnp.int32))


def _read_leaf(fields: Mapping[str, Any]) -> Leaf:
    input_axes, old_shape = fields["input_axes"], fields.get("old_shape")
    return Leaf(
        path=fields["path"],
        shape=tuple(fields["shape"]),
        policy=Policy[fields["policy"].upper()],
        reason=fields["reason"],
        input_axes=None if input_axes is None else tuple(input_axes),
        group_axes=tuple((axis, count) for axis, count in fields["group_axes"]),
        lookup_axis=fields["lookup_axis"],
        old_shape=None if old_shape is None else tuple(old_shape),
        is_partial=bool(fields.get("is_partial")),
    )
