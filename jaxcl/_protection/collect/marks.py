"""Records a few projections of the weights, which show later whether they are still the same."""

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._tracing.dependencies import input_sources
from jaxcl._tracing.layout import Leaf
from jaxcl._tracing.model import TracedModel
from jaxcl._tracing.roles import Role
from jaxcl._utils.hashing import scramble
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.subspaces.linalg import matmul

# {`mark_name`: W V, (..., rows, 2)}, for a weight W as a matrix and a fixed matrix V.
Marks = dict[str, Array]
# Weights count as the same within this share of their size, which 100,000 exact steps stay below.
SAME_WEIGHTS = 3e-3


def noise(*shape: int) -> np.ndarray:
    """Returns fixed pseudo-random numbers of variance 1. They are part of the saved format."""
    bits = scramble(np.arange(1, math.prod(shape) + 1, dtype=np.uint32))
    return ((bits / 2**31 - 1) * 3**0.5).astype(np.float32).reshape(shape)


def mark_name(leaf: Leaf) -> str:
    """Names the mark of a parameter, which depends on how it is read as a matrix."""
    view = "layer" if leaf.input_axes is not None else "table" if leaf.table_rows else "whole"
    return f"{view}/{leaf.path}"


def views_of(leaves: Iterable[Leaf]) -> dict[str, Leaf]:
    """Returns the leaves by their marks' names. A layer is read whole once it has been frozen."""
    return {mark_name(x): x for leaf in leaves for x in (leaf, leaf.frozen(Role.NOT_TRAINABLE))}


def matrix_shape(leaf: Leaf) -> tuple[int, ...]:
    """Returns (*stack, rows, columns), where the rows are a layer's inputs or a table's rows."""
    if leaf.input_axes is not None:
        return *leaf.stack, leaf.width, leaf.outputs
    rows = leaf.table_rows or math.prod(leaf.shape[:-1])
    return rows, math.prod(leaf.shape) // max(rows, 1)


def as_matrix(leaf: Leaf, array: Array) -> Array:
    """Rearranges any parameter into a float32 matrix of `matrix_shape`."""
    array = jnp.asarray(array, jnp.float32)
    if leaf.input_axes is not None:
        return leaf.to_matrix(array)
    rows_first = array if leaf.lookup_axis is None else jnp.moveaxis(array, leaf.lookup_axis, 0)
    return rows_first.reshape(matrix_shape(leaf))


def is_real(array: Any) -> bool:
    """Returns whether a leaf holds real floating-point numbers."""
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


def mark_weights(model: TracedModel, params: PyTree) -> Marks:
    """Marks the parameters on which the layers' inputs depend. A change to others does no harm."""
    weights = leaves_by_path(params)
    upstream = set[str]().union(*(sources for _, sources in input_sources(model, list(weights))))
    leaves = [x for x in model.layout.leaves if x.path in upstream and is_real(weights[x.path])]
    return marks_of(leaves, weights)


def marks_of(leaves: Iterable[Leaf], weights: dict[str, Array]) -> Marks:
    """Returns the marks of the given parameters."""
    views = views_of(leaves)

    def mark(weights: dict[str, Array]) -> Marks:
        matrices = {name: as_matrix(leaf, weights[leaf.path]) for name, leaf in views.items()}
        return {name: matmul(x, jnp.asarray(noise(x.shape[-1], 2))) for name, x in matrices.items()}

    return with_auto_axes(mark, {leaf.path: weights[leaf.path] for leaf in views.values()})
