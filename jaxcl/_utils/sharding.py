"""Keeps arrays sharded as the user's are, on meshes with Auto or Explicit axes."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxcl._utils.eager import is_traced

T = TypeVar("T")


def sharding_of(array: Any) -> NamedSharding | None:
    """Returns how an array is split across a mesh, or None if it is whole on each of its devices.

    A traced array shows only its Explicit axes.
    """
    sharding = jax.typeof(array).sharding if is_traced(array) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and any(sharding.spec) else None


def mesh_axes(sharding: NamedSharding, axis: int) -> tuple[str, ...]:
    """Returns the mesh axes that split one axis of an array."""
    names = sharding.spec[axis] if axis < len(sharding.spec) else None
    return (names,) if isinstance(names, str) else tuple(names or ())


def _only(sharding: NamedSharding, names: Collection[str]) -> NamedSharding:
    axes = (mesh_axes(sharding, axis) for axis in range(len(sharding.spec)))
    kept = (tuple(name for name in own if name in names) or None for own in axes)
    return sharding.update(spec=PartitionSpec(*kept))


def place(array: Array, sharding: NamedSharding | None) -> Array:
    """Gives an array a sharding, inside or outside `jit`. None leaves it as it is."""
    if sharding is None:
        return array
    mesh = sharding.mesh
    if isinstance(mesh, jax.sharding.Mesh) and not is_traced(array):
        return jax.device_put(array, sharding)
    if mesh.explicit_axes:
        array = jax.sharding.reshard(array, _only(sharding, mesh.explicit_axes))
    if any((automatic := _only(sharding, mesh.auto_axes)).spec):
        array = jax.lax.with_sharding_constraint(array, automatic)
    return array


def gathered(tree: T) -> T:
    """Replicates every sharded array, as a decomposition needs."""

    def gather(array: Array) -> Array:
        sharding = sharding_of(array)
        return place(array, sharding and sharding.update(spec=PartitionSpec()))

    return jax.tree.map(gather, tree)


def with_auto_axes(function: Callable[..., T], *arguments: Any, like: Array | None = None) -> T:
    """Calls `function(*arguments)`, and lets the compiler choose the shardings within it.

    Explicit axes would need an annotation on every reshape and contraction. Along those axes the
    result is sharded as `like` is, or else replicated. `function` must close over no sharded array.
    """
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arguments)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    spec = PartitionSpec() if like is None else jax.typeof(like).sharding.spec
    automatic = jax.sharding.auto_axes(
        function, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, spec)
    )
    return jax.jit(automatic)(*arguments)
