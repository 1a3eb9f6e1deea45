"""Saves and loads moments, subspaces and curvatures as `.npz` files without pickles."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.collect.marks import matrix_shape, views_of
from jaxcl._protection.collect.statistics import Moments
from jaxcl._protection.limit.adapters import Adapter
from jaxcl._protection.limit.curvature import (
    DAMPING,
    Curvature,
    checked_damping,
    checksum,
    diagonal_paths,
)
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.roles import Role, fields_of_stored_reason
from jaxcl._tracing.traceable import parameter_arrays
from jaxcl._utils.archives import Archive
from jaxcl._utils.files import replacing
from jaxcl._utils.pytrees import PyTree, as_tuples, leaves_by_path
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError
from jaxcl.subspaces.basis import Subspace, as_subspace
from jaxcl.subspaces.kronecker import Factor, Kronecker
from jaxcl.subspaces.moments import Moment, Sketch
from jaxcl.subspaces.row_norms import NORM_BINS

FORMAT_VERSION = 5

# (name, shape, dtype) -> the checked array. None in the shape stands for any size.
_ReadArray = Callable[[str, tuple[int | None, ...], Any], Array]


def _stored_dtype(dtype: Any) -> np.dtype:
    return np.dtype(jnp.promote_types(dtype, np.float32))  # A `.npy` file cannot hold bfloat16.


def _leaf_entry(leaf: Leaf) -> dict[str, Any]:
    return {**dataclasses.asdict(leaf), "policy": leaf.policy.name.lower(), "role": leaf.role.name}


def _entries(
    value: Moments | Subspaces | Curvature, *, with_params: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the header's entries and the arrays that stand for a value."""
    if isinstance(value, Curvature):
        dtypes = {path: weight.dtype.name for path, weight in value.reference.items()}
        widened = {p: w.astype(_stored_dtype(w.dtype)) for p, w in value.reference.items()}
        about: dict[str, Any] = {
            "kind": "curvature",
            "dtypes": dtypes,
            "left_out": sorted(value.checksums),
        }
        about |= {"likelihood": value.likelihood, "damping": value.damping}
        about["adapters"] = [[*map(_leaf_entry, x[:3]), x.scale] for x in value.adapters]
        if not with_params:
            about["reference_checksum"], widened = int(checksum(value.reference)), {}
        return about, leaves_by_path(value.replace(reference=widened))
    arrays: dict[str, Any] = {f"lookups/{name}": counts for name, counts in value.lookups.items()}
    arrays |= {f"marks/{name}": mark for name, mark in (value.marks or {}).items()}
    first: dict[int, str] = {}
    layers = value.layers
    sources = {name: first.setdefault(id(layers[name]), name) for name in value.layout.layers}
    for name in first.values():
        layer = as_subspace(layers[name]) if isinstance(value, Subspaces) else layers[name]
        arrays |= {f"{field}/{name}": x for field, x in vars(layer).items() if x is not None}
    header = {"sources": sources, "has_marks": value.marks is not None}
    if isinstance(value, Subspaces):
        return {"kind": "subspaces", "tasks": int(value.task_count), **header}, arrays
    return {"kind": "moments", "is_normalized": value.is_normalized, **header}, arrays


def save(
    path: str | os.PathLike[str],
    value: Moments | Subspaces | Curvature,
    *,
    with_params: bool = True,
) -> None:
    """Writes moments, subspaces or a curvature to one `.npz` file, which it replaces atomically.

    Most of a curvature's size is its copy of the parameters. Without `with_params`, that is left
    out, and `load` must be given them.
    """
    if not isinstance(value, Moments | Subspaces | Curvature):
        raise TypeError(
            f"save takes a path and Moments, Subspaces or Curvature, not {type(value).__name__}."
        )
    header, arrays = _entries(value, with_params=with_params)
    arrays = {name: np.asarray(gathered(array)) for name, array in arrays.items()}
    if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise InputError(f"{bad[0]!r} is NaN or infinite, so nothing was saved.")
    leaves = list(map(_leaf_entry, value.layout.leaves))
    header = {"format_version": FORMAT_VERSION, "leaves": leaves, **header}
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as file:
        text = json.dumps(header, default=int)
        np.savez(file, allow_pickle=False, header=np.array(text), **arrays)


def load(path: str | os.PathLike[str], *, params: PyTree = None) -> Any:
    """Reads the `Moments`, `Subspaces` or `Curvature` that `save` wrote.

    `params` are those at which a curvature was collected, if it was saved without them.

    Raises:
        InputError: If the file is damaged, is of another kind, has a newer format, or needs other
            parameters.
    """
    with Path(path).open("rb") as file:
        try:
            archive = Archive(file)
            header = json.loads(archive["header"].item())
            if (version := header["format_version"]) <= FORMAT_VERSION:
                value = _read(header, archive)
        # On a damaged file, zipfile and NumPy raise almost anything, and it varies with Python.
        except Exception as error:
            raise InputError(
                f"{path} is damaged, or was not written by jaxcl.save: {error}"
            ) from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, which needs a newer jaxcl.")
    if "reference_checksum" not in header:
        return value
    weights = leaves_by_path(parameter_arrays(params))
    reference = {name: weights[name] for name in header["dtypes"] if name in weights}
    if checksum(reference) != np.uint32(header["reference_checksum"]):
        raise InputError(f"{path} needs the very parameters at which it was collected, as params=.")
    return value.replace(reference=jax.tree.map(jnp.copy, reference))


def _read(
    header: Mapping[str, Any], archive: Mapping[str, np.ndarray]
) -> Moments | Subspaces | Curvature:
    def array(name: str, shape: tuple[int | None, ...], dtype: Any) -> Array:
        value = archive[name]
        fits = value.ndim == len(shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, value.shape, strict=True)
        )
        if not (fits and value.dtype == dtype and np.isfinite(value).all()):
            raise InputError(f"{name!r} is not a finite {np.dtype(dtype)} array of shape {shape}.")
        return jnp.asarray(value)

    def moment(leaf: Leaf) -> Moment | Sketch:
        def field(name: str, *shape: int | None) -> Array:
            return array(f"{name}/{leaf.path}", (*leaf.stack, *shape), np.float32)

        shapes = {"norms": [NORM_BINS], "unit_sum": [leaf.width], "variation": []}
        known = {
            n: field(n, *shape) for n, shape in shapes.items() if f"{n}/{leaf.path}" in archive
        }
        if f"product/{leaf.path}" in archive:
            return Sketch(
                field("product", leaf.width, None), field("trace"), field("count"), **known
            )
        return Moment(field("gram", leaf.width, leaf.width), field("count"), **known)

    def subspace(leaf: Leaf) -> Subspace:
        basis = array(f"basis/{leaf.path}", (*leaf.stack, leaf.width, None), np.float32)
        rank = array(f"rank/{leaf.path}", leaf.stack, np.int32)
        if not np.all((np.any(basis, axis=-2).sum(axis=-1) == rank) | (rank == leaf.width)):
            raise InputError(f"The basis of {leaf.path!r} does not have its rank.")
        return Subspace(basis, rank)

    layout = Layout(tuple(map(_read_leaf, header["leaves"])))
    if header["kind"] == "curvature":
        return _read_curvature(header, layout, array)
    sources = header["sources"]
    leaves, dtype = layout.layers, {"moments": np.float32, "subspaces": np.bool_}[header["kind"]]
    lookups = {
        path: array(f"lookups/{path}", (leaf.table_rows,), dtype)
        for path, leaf in layout.tables.items()
    }
    stored = {
        name: array(f"marks/{name}", (*matrix_shape(view)[:-1], 2), np.float32)
        for name, view in views_of(layout.leaves).items()
        if f"marks/{name}" in archive
    }
    marks = stored if header.get("has_marks") else None
    if header["kind"] == "moments":
        moments = Moments.of(layout, lookups, sources.__getitem__, moment)
        return moments.replace(is_normalized=bool(header.get("is_normalized")), marks=marks)
    spaces = {source: subspace(leaves[source]) for source in set(sources.values())}
    layers = {path: spaces[sources[path]] for path in leaves}
    return Subspaces(layers, lookups, layout, jnp.asarray(header["tasks"], jnp.int32), marks)


def _read_leaf(stored: Mapping[str, Any]) -> Leaf:
    fields = {name: as_tuples(value) for name, value in stored.items()}
    fields["policy"] = Policy[fields["policy"].upper()]
    if "reason" in fields:  # Formats 1 and 2.
        fields |= fields_of_stored_reason(fields.pop("reason"))
    else:
        fields["role"] = Role[fields["role"]]
    return Leaf(**fields)


def _read_curvature(header: Mapping[str, Any], layout: Layout, array: _ReadArray) -> Curvature:
    leaves, diagonals = layout.by_path, diagonal_paths(layout)
    adapters = tuple(
        Adapter(_read_leaf(host), _read_leaf(down), _read_leaf(up), float(scale))
        for host, down, up, scale in header.get("adapters", ())
    )
    layers = layout.layers | {adapter.host.path: adapter.host for adapter in adapters}
    others = [*diagonals, *(leaf.path for x in adapters for leaf in (x.down, x.up))]

    def factor(name: str, stack: tuple[int, ...], size: int) -> Factor:
        vectors = array(f"{name}/vectors", (*stack, size, None), np.float32)
        values = array(f"{name}/values", (*stack, vectors.shape[-1]), np.float32)
        return Factor(vectors, values, array(f"{name}/rest", stack, np.float32))

    def kronecker(leaf: Leaf) -> Kronecker:
        return Kronecker(
            factor(f"layers/{leaf.path}/inputs", leaf.stack, leaf.width),
            factor(f"layers/{leaf.path}/outputs", leaf.stack, leaf.outputs),
            array(f"layers/{leaf.path}/trace", leaf.stack, np.float32),
        )

    def reference(path: str) -> Array:
        dtype = jnp.dtype(header["dtypes"][path])
        return array(f"reference/{path}", leaves[path].shape, _stored_dtype(dtype)).astype(dtype)

    projected = [leaf.path for leaf in layout.leaves if leaf.policy == Policy.PROJECTED]
    stored = set() if "reference_checksum" in header else {*projected, *header["dtypes"]}
    return Curvature(
        layers={path: kronecker(leaf) for path, leaf in layers.items()},
        diagonals={p: array(f"diagonals/{p}", leaves[p].shape, np.float32) for p in diagonals},
        blind={
            p: array(f"blind/{p}", (leaves | layers)[p].stack, bool) for p in (*layers, *others)
        },
        lookups={p: array(f"lookups/{p}", (leaves[p].table_rows,), bool) for p in layout.tables},
        reference={path: reference(path) for path in stored},
        checksums={path: array(f"checksums/{path}", (), np.uint32) for path in header["left_out"]},
        depth=array("depth", (), np.int32),
        task_count=array("task_count", (), np.int32),
        layout=layout,
        likelihood=header.get("likelihood"),
        damping=checked_damping(header.get("damping", DAMPING)),
        adapters=adapters,
    )
