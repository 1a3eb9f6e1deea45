"""Rewrites jaxprs, to spell out what a compound primitive computes or to raise the precision."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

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


def at_full_precision(function: Callable[[], Any]) -> Any:
    """Returns `function()` with no product rounded. For gradients, differentiate inside it."""
    # This replaces only `precision=None`, but so most jaxprs stay the same and compile once.
    with jax.default_matmul_precision("highest"):
        traced, shapes = jax.make_jaxpr(function, return_shape=True)()
        arrays = core.jaxpr_as_fun(_pinned(traced))()
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, arrays))


def _pinned(value: Any) -> Any:
    """Pins all products if `value` is a jaxpr. Returns `value` itself if that changes nothing."""
    if isinstance(value, core.Jaxpr):
        equations = list(map(_pinned_equation, value.eqns))
        return value if equations == value.eqns else value.replace(eqns=equations)
    if isinstance(value, core.ClosedJaxpr) and (jaxpr := _pinned(value.jaxpr)) is not value.jaxpr:
        return value.replace(jaxpr=jaxpr)
    return value


def _pinned_equation(equation: Any) -> Any:
    if "_prim" in equation.params and (body := expand_hijax(equation)) != (new := _pinned(body)):
        return equation.replace(primitive=core.primitives.closed_call_p, params={"call_jaxpr": new})
    options = jax.tree.map(_pinned, equation.params)
    if "precision" in options:
        options["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    return equation if options == equation.params else equation.replace(params=options)
