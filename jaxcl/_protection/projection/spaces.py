"""The protected subspaces of a whole model, and how a task is added to them."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxcl._protection.collect.batch_loop import trace_batch
from jaxcl._protection.collect.marks import Marks, mark_weights
from jaxcl._protection.collect.sharding import held_sharding, placed
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.model import ApplyFn, join_layouts
from jaxcl._tracing.roles import Role
from jaxcl._tracing.traceable import traceable_model
from jaxcl._utils.checks import check_count, check_type, some_of
from jaxcl._utils.eager import array_module, eager_check, is_finite, is_traced
from jaxcl._utils.pytrees import PyTree, with_later_fields
from jaxcl._utils.selectors import Selector
from jaxcl._utils.sharding import gathered, with_auto_axes
from jaxcl.errors import NoRoomWarning, NotFiniteError
from jaxcl.subspaces.basis import (
    Complement,
    Subspace,
    as_subspace,
    closed,
    project_off,
    resize,
    shrink_to_bucket,
)

NO_ROOM_ADVICE = (
    "To go on learning there, use a wider layer, or learn a scaling with jaxcl.methods.lmsp. If "
    "the layer is an adapter, add a fresh one with jaxcl.extend_protection. A lower energy, or "
    "fewer anchors and a lower rank, would also leave room, but let old outputs move more."
)


@with_later_fields
class Subspaces(struct.PyTreeNode):
    """The input directions and embedding rows that old tasks use, for every layer of a model.

    Attributes:
        layers: {path: `Subspace`}, for each parameter that multiplies an input. Within
            `NullSpaces`, some are a `Complement`.
        lookups: {path: (rows,)}, True for the rows of an embedding that the old tasks read.
        layout: The policy of every parameter.
        task_count: (), int32, the number of tasks that are covered.
        marks: Projections of the weights at which the newest task was collected. An optimizer
            refuses other weights, unless this is None.
    """

    layers: dict[str, Any]
    lookups: dict[str, Array]
    layout: Layout = struct.field(pytree_node=False)
    task_count: Array
    marks: Marks | None = None

    @property
    def ranks(self) -> dict[str, int]:
        """The protected rank of each layer in the order of use, summed over its groups."""
        return {path: int(np.asarray(self.layers[path].rank).sum()) for path in self.layout.layers}

    @property
    def widths(self) -> dict[str, int]:
        """The input width of each layer, summed over its groups, which is its largest rank."""
        return {path: leaf.groups * leaf.width for path, leaf in self.layout.layers.items()}

    @property
    def nbytes(self) -> int:
        """The size of the bases without their padding, and of the embeddings' masks."""
        return sum(self.leaf_nbytes(leaf.path) for leaf in self.layout.leaves)

    def leaf_nbytes(self, path: str) -> int:
        """Returns one parameter's part of `nbytes`."""
        size = self.lookups[path].nbytes if path in self.lookups else 0
        if space := self.layers.get(path):
            stored = space.free if isinstance(space, Complement) else space
            size += (
                stored.basis.itemsize
                * stored.width
                * int(np.minimum(stored.rank, stored.capacity).sum())
            )
        return size

    def project(self, leaf: Leaf, update: Array) -> Array:
        """Returns the part of one parameter's update that leaves old outputs as they are."""

        def project(update: Array, space: Subspace | Complement, is_read: Array) -> Array:
            kept = jnp.zeros_like(update) if leaf.policy == Policy.FROZEN else update
            if leaf.input_axes is not None:
                kept = leaf.from_matrix(project_off(space, leaf.to_matrix(kept))).astype(kept.dtype)
            if leaf.lookup_axis is not None:
                used = jax.lax.broadcast_in_dim(is_read, leaf.shape, [leaf.lookup_axis])
                kept = jnp.where(used, 0, kept)
            return leaf.free_where_new(update, kept)

        protection = self.layers.get(leaf.path), self.lookups.get(leaf.path)
        return with_auto_axes(project, update, *protection, like=update)

    def freezing(self, paths: Collection[str], role: Role) -> "Subspaces":
        """Returns the subspaces with these parameters frozen, and without their bases."""
        leaves = self.layout.leaves
        layout = Layout(tuple(x.frozen(role) if x.path in paths else x for x in leaves))
        layers = {path: self.layers[path] for path in layout.layers}
        lookups = {path: self.lookups[path] for path in layout.tables}
        return self.replace(layers=layers, lookups=lookups, layout=layout)


def check_subspaces(name: str, value: Any) -> None:
    """Raises unless `value` is `Subspaces`."""
    check_type(name, value, Subspaces, "principal_subspaces or local_subspaces")


def check_max_rank(max_rank: int | None) -> None:
    """Raises unless `max_rank` is None or a positive integer."""
    if max_rank is not None:
        check_count("max_rank", max_rank)


@eager_check
def check_decomposed(path: str, result: PyTree) -> None:
    """Raises if a decomposition has failed in a layer, which JAX reports by returning NaN."""
    if not is_finite(result):
        raise NotFiniteError(
            f"A matrix decomposition failed in layer {path!r}, so it cannot be protected. Repeat "
            "the call on another device, as under jax.default_device(jax.devices('cpu')[0])."
        )


def close_layers(subspaces: Subspaces, where: Mapping[str, Array], cause: str) -> Subspaces:
    """Freezes the layers, or their groups, that a rule could not protect. This runs under `jit`.

    Args:
        subspaces: What the rule has found.
        where: {path: (*stack)}, whether to freeze.
        cause: Completes "These layers are frozen, because" in the warning.
    """
    layers, known = dict(subspaces.layers), []
    for path, flags in where.items():
        space = layers[path]
        if not is_traced(flags, space):
            if not np.any(np.asarray(flags) & (np.asarray(space.rank) < space.width)):
                continue
            known.append(path)
        layers[path] = closed(space, flags)
    if known:
        NoRoomWarning.emit(f"The layers {some_of(known)} are frozen, because {cause}")
    return subspaces.replace(layers=layers)


def close_overflowing(
    subspaces: Subspaces, ranks: Mapping[str, Array], max_rank: int | None
) -> Subspaces:
    """Freezes the layers that need larger `ranks` than `max_rank` allows."""
    if max_rank is None:
        return subspaces
    where = {path: array_module(rank).asarray(rank) > max_rank for path, rank in ranks.items()}
    return close_layers(subspaces, where, f"they need more directions than max_rank={max_rank}.")


def empty_subspaces(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    *,
    max_rank: int | None = None,
    layers: Selector = None,
) -> Subspaces:
    """Returns subspaces that protect nothing, for the optimizer of the first task.

    Every update passes them. They reserve the place in the optimizer's state that
    `replace_subspaces` fills later.

    Args:
        apply_fn: The model, as in `collect_moments`.
        params: Its parameters.
        inputs: One batch. Only its shapes are used.
        max_rank: Fixes the size of every basis, as in `principal_subspaces`.
        layers: The only layers that will be collected, as in `collect_moments`.
    """
    apply_fn, params = traceable_model(apply_fn, params)
    model = trace_batch(apply_fn, params, inputs).only(layers, params)
    # With marks, they have the structure of the later tasks' subspaces, and share compiled code.
    marks = optax.tree.zeros_like(jax.eval_shape(functools.partial(mark_weights, model), params))
    return nothing_protected(model.layout, max_rank=max_rank).replace(marks=marks)


def nothing_protected(layout: Layout, *, max_rank: int | None = None) -> Subspaces:
    """Returns the subspaces of no task."""
    lookups = {path: jnp.zeros(leaf.table_rows) for path, leaf in layout.tables.items()}
    empty = protect_task(None, layout, lookups, lambda path, old: old, max_rank=max_rank)
    return empty.replace(task_count=jnp.zeros_like(empty.task_count))


def protect_task(
    previous: Subspaces | None,
    layout: Layout,
    lookups: Mapping[str, Array],
    grow: Callable[[str, Subspace], Subspace],
    *,
    marks: Marks | None = None,
    identify: Callable[[str], Hashable] = lambda path: path,
    max_rank: int | None = None,
    warn_if_full: bool = False,
    placed_like: Mapping[str, PyTree] | None = None,
) -> Subspaces:
    """Adds a task to the `previous` subspaces, by a rule that extends one layer at a time.

    Args:
        previous: What protects earlier tasks, if there are any.
        layout: How the new task uses the parameters.
        lookups: How often it reads each row of its embeddings.
        grow: `grow(path, subspace)` extends one layer's subspace by the new task's inputs.
        marks: Those of the new task's statistics.
        identify: Equal for layers that `grow` extends alike. It is called once for those that
            also share their old subspace, and they share the result.
        max_rank: The fixed capacity of every layer, or None to pad each rank to its bucket.
        warn_if_full: Whether to warn of the layers in which this task leaves no room.
        placed_like: The statistics of each layer, whose sharding its basis takes.
    """
    check_max_rank(max_rank)
    if previous is None:
        previous = Subspaces({}, {}, Layout(()), jax.device_put(np.int32(0)))
    check_subspaces("previous", previous)
    joint, used = join_layouts(previous.layout, layout), layout.layers
    layers, ranks, done = {}, {}, {}
    for path, leaf in joint.layers.items():
        known = previous.layers.get(path)
        work = (path in used and identify(path), id(known))
        if work not in done:
            old = as_subspace(gathered(known or Subspace.empty(leaf.width, stack=leaf.stack)))
            new = grow(path, old) if path in used else old
            check_decomposed(path, new)
            kept = _pad(new) if max_rank is None else resize(new, capacity=min(max_rank, new.width))
            model = (placed_like or {}).get(path, known)
            done[work] = placed(leaf, kept, model and held_sharding(leaf, model)), new.rank
        layers[path], ranks[path] = done[work]
    xp = array_module(previous, lookups)
    read_rows = {
        path: jax.device_put(xp.logical_or(previous.lookups.get(path, 0), lookups.get(path, 0)))
        for path in joint.tables
    }
    tasks = jax.device_put(xp.add(previous.task_count, 1))
    subspaces = Subspaces(layers, read_rows, joint, tasks, marks)
    if warn_if_full:
        warn_of_full_layers(previous, subspaces)
    return close_overflowing(subspaces, ranks, max_rank)


def _pad(subspace: Subspace) -> Subspace:
    padded = shrink_to_bucket(subspace)
    return padded if padded.capacity else resize(padded, capacity=1)  # Orbax refuses empty arrays.


def full_parameters(subspaces: Subspaces) -> list[str]:
    """Returns the projected parameters that have no room left, so that every update is zero."""
    full = {path for path, used in subspaces.lookups.items() if np.all(used)}
    full |= {path for path, space in subspaces.layers.items() if np.all(space.rank == space.width)}
    return [leaf.path for leaf in subspaces.layout.leaves if leaf.path in full]


@eager_check
def warn_of_full_layers(previous: Subspaces | None, subspaces: Subspaces) -> None:
    """Warns of the layers that the newest task has filled."""
    known = full_parameters(previous) if previous else []
    # The optimizer warns of these, unless `extend_protection` has freed them by then.
    known += [leaf.path for leaf in subspaces.layout.leaves if leaf.role == Role.ZERO_FACTOR]
    if full := [path for path in full_parameters(subspaces) if path not in known]:
        NoRoomWarning.emit(
            f"No room is left in {some_of(full)}: updates are zero. {NO_ROOM_ADVICE}"
        )
