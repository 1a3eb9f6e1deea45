"""Converts a curvature to the named arrays of a saved file, and back."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.limit.curvature import Curvature, diagonal_paths
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._utils.pytrees import leaves_by_path
from jaxcl.subspaces.kronecker import Factor, Kronecker

# (name, shape, dtype) -> the checked array. None in the shape stands for any size.
ReadArray = Callable[[str, tuple[int | None, ...], Any], Array]


def _stored_dtype(dtype: Any) -> np.dtype:
    return np.dtype(jnp.promote_types(dtype, np.float32))  # A `.npy` file cannot hold bfloat16.


def curvature_entries(curvature: Curvature) -> tuple[dict[str, Any], dict[str, Array]]:
    """Returns the header's entries and the arrays that stand for a curvature."""
    header = {
        "kind": "curvature",
        "dtypes": {path: value.dtype.name for path, value in curvature.reference.items()},
        "left_out": sorted(curvature.checksums),
    }
    widened = {
        p: value.astype(_stored_dtype(value.dtype)) for p, value in curvature.reference.items()
    }
    return header, leaves_by_path(curvature.replace(reference=widened))


def read_curvature(header: Mapping[str, Any], layout: Layout, array: ReadArray) -> Curvature:
    """Rebuilds the curvature from what `curvature_entries` gave."""
    leaves, diagonals = layout.by_path, diagonal_paths(layout)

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
    return Curvature(
        layers={path: kronecker(leaf) for path, leaf in layout.layers.items()},
        diagonals={p: array(f"diagonals/{p}", leaves[p].shape, np.float32) for p in diagonals},
        blind={p: array(f"blind/{p}", leaves[p].stack, bool) for p in (*layout.layers, *diagonals)},
        lookups={p: array(f"lookups/{p}", (leaves[p].table_rows,), bool) for p in layout.tables},
        reference={path: reference(path) for path in {*projected, *header["dtypes"]}},
        checksums={path: array(f"checksums/{path}", (), np.uint32) for path in header["left_out"]},
        depth=array("depth", (), np.int32),
        task_count=array("task_count", (), np.int32),
        layout=layout,
    )
