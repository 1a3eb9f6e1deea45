"""Shares work among the devices along the "data" axis of the mesh from `jax.set_mesh`.

Without such an axis, of type Auto, nothing here has any effect. Arrays are moved only under `jit`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec

T = TypeVar("T")

AXIS = "data"


def device_count() -> int:
    """The number of devices that share the work."""
    mesh = jax.sharding.get_abstract_mesh()
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    return mesh.shape[AXIS] if types.get(AXIS) == AxisType.Auto else 1


def sharded(tree: T, *, axis: int = 0) -> T:
    """Deals out an axis of every array. It need not divide evenly."""
    if device_count() == 1:
        return tree

    def deal(array: jax.Array) -> jax.Array:
        spec = PartitionSpec(*[None] * (axis % array.ndim), AXIS)
        return jax.lax.with_sharding_constraint(array, spec)

    return jax.tree.map(deal, tree)


def replicated(tree: T) -> T:
    """Gives every device all of every array, so that any process can read it."""
    return tree if device_count() == 1 else jax.lax.with_sharding_constraint(tree, PartitionSpec())


def parallel_map(function: Callable[..., T], *stacks: Any) -> T:
    """`jax.vmap(function)(*stacks)`, with each device taking its part of the leading axis.

    Left to itself, the compiler would repeat every decomposition on all devices.
    """
    if (devices := device_count()) == 1:
        return jax.vmap(function)(*stacks)
    count = len(jax.tree.leaves(stacks)[0])
    padded = jnp.arange(count + -count % devices) % count
    spec = PartitionSpec(AXIS)
    results = jax.shard_map(
        jax.vmap(function), in_specs=spec, out_specs=spec, axis_names={AXIS}, check_vma=False
    )(*jax.tree.map(lambda stack: stack[padded], stacks))
    return replicated(jax.tree.map(lambda stack: stack[:count], results))
