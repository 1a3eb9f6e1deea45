"""Shards computations across the "data" axis of the mesh that `jax.set_mesh` has set.

Without such an axis of type Auto, these functions do nothing. Arrays move only under `jit`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec

T = TypeVar("T")

AXIS = "data"


def device_count() -> int:
    """Returns the size of the mesh's "data" axis, or 1 if it has no such axis of type Auto."""
    mesh = jax.sharding.get_abstract_mesh()
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    return mesh.shape[AXIS] if types.get(AXIS) == AxisType.Auto else 1


def sharded(tree: T, *, axis: int = 0) -> T:
    """Shards one axis of each array across the mesh. Its size need not divide evenly."""
    if device_count() == 1:
        return tree

    def shard(array: jax.Array) -> jax.Array:
        spec = PartitionSpec(*[None] * (axis % array.ndim), AXIS)
        return jax.lax.with_sharding_constraint(array, spec)

    return jax.tree.map(shard, tree)


def replicated(tree: T) -> T:
    """Replicates each array on all devices, so that every process can read it."""
    return tree if device_count() == 1 else jax.lax.with_sharding_constraint(tree, PartitionSpec())


def parallel_map(function: Callable[..., T], *stacks: Any) -> T:
    """Computes `jax.vmap(function)(*stacks)`, with the leading axis sharded across the mesh.

    Without `shard_map`, the compiler would repeat every decomposition on all devices.
    """
    # JAX cannot draw random numbers under `shard_map` if other axes of the mesh are Explicit.
    if (devices := device_count()) == 1 or jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.vmap(function)(*stacks)
    count = len(jax.tree.leaves(stacks)[0])
    padded = jnp.arange(count + -count % devices) % count
    spec = PartitionSpec(AXIS)
    results = jax.shard_map(
        jax.vmap(function), in_specs=spec, out_specs=spec, axis_names={AXIS}, check_vma=False
    )(*jax.tree.map(lambda stack: stack[padded], stacks))
    return replicated(jax.tree.map(lambda stack: stack[:count], results))
