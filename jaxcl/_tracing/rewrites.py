"""Rewrites jaxprs, to spell out what a compound primitive computes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._utils.sharding import with_auto_axes


def expand_hijax(equation: Any) -> Any:
    """Returns the jaxpr of what a hijax primitive computes, without its derivative rules."""
    primitive = equation.params["_prim"]
    arguments = jax.tree.unflatten(primitive.in_tree, [atom.aval for atom in equation.invars])
    return jax.make_jaxpr(primitive.expand)(*arguments)


def expand_ragged_dot(equation: Any) -> Any:
    """Returns a `ragged_dot` as a jaxpr in which each expert gets zeros for the others' rows."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    if not numbers.rhs_group_dimensions or equation.params["group_offset"] is not None:
        return None
    (contracted, features), (batched, stacked) = numbers.dot_dimension_numbers
    (ragged,), (experts,) = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    outer = (*batched, *(axis for axis in range(ragged) if axis not in (*contracted, *batched)))

    def dense(inputs: Array, weights: Array, sizes: Array) -> Array:
        shape, axes = (*inputs.shape, sizes.shape[-1]), (*outer[: sizes.ndim - 1], inputs.ndim)
        spread = partial(jax.lax.broadcast_in_dim, shape=shape, broadcast_dimensions=axes)
        row, ends = jax.lax.broadcasted_iota(int, shape, ragged), jnp.cumsum(sizes, axis=-1)
        rows = jnp.where((spread(ends - sizes) <= row) & (row < spread(ends)), inputs[..., None], 0)
        dimensions = (contracted, features), ((inputs.ndim, *batched), (experts, *stacked))
        precision, dtype = equation.params["precision"], equation.outvars[0].aval.dtype
        return jax.lax.dot_general(rows, weights, dimensions, precision, dtype).sum(0, dtype)

    return jax.make_jaxpr(partial(with_auto_axes, dense))(*(x.aval for x in equation.invars))
