"""A replay buffer whose shape never changes, so that steps compile once."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxcl._utils.devices import sharded
from jaxcl._utils.memory import check_fits
from jaxcl._utils.pytrees import tree_nbytes
from jaxcl.errors import InputError
from jaxcl.methods.base import Task

_EMPTY = -1


class Buffer(struct.PyTreeNode):
    """A fixed number of slots for examples. The filled slots come first.

    Attributes:
        inputs: The leaves (capacity, ...) of their inputs. A checkpoint could not hold the
            user's own kinds of tree.
        labels: Their labels.
        owners: (capacity,), the index of each one's task, or −1 in an empty slot.
    """

    inputs: list[Array]
    labels: Array
    owners: Array

    @classmethod
    def empty(cls, task: Task, capacity: int) -> Self:
        """Returns an empty buffer for examples of the task's shapes and dtypes."""
        check_fits(
            f"A buffer of {capacity:,} examples",
            capacity * task.nbytes // max(task.size, 1),
            on_device=True,
            advice="Lower the capacity.",
        )
        slots = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), task)
        return cls(jax.tree.leaves(slots.inputs), slots.labels, jnp.full(capacity, _EMPTY))

    @property
    def is_filled(self) -> Array:
        """A mask (capacity,) of the slots that hold an example."""
        return self.owners != _EMPTY

    @property
    def nbytes(self) -> int:
        """The size of the examples that it holds."""
        return tree_nbytes(self) * int(self.is_filled.sum()) // len(self.owners)

    def admitting(self, task: Task) -> Self:
        """Returns the buffer with dtypes that are wide enough for the task's examples too."""
        old, new = [*self.inputs, self.labels], jax.tree.leaves(task)
        before, now = ([leaf.shape[1:] for leaf in leaves] for leaves in (old, new))
        if before != now:
            raise InputError(f"Replay needs examples of one shape: {before} before, and now {now}.")
        *inputs, labels = (x.astype(jnp.result_type(x, y)) for x, y in zip(old, new, strict=True))
        return self.replace(inputs=inputs, labels=labels)

    def as_task(self, like: Task) -> Task:
        """Returns all slots as a task that has the model and loss of `like`."""
        inputs = jax.tree.unflatten(jax.tree.structure(like.inputs), self.inputs)
        return like.replace(inputs=inputs, labels=self.labels)

    def draw(self, key: Array, like: Task, count: int, *, among: Array) -> Task:
        """Draws examples from the slots in the mask `among`, repeating none until all are drawn."""
        noise = jnp.where(among, jax.random.uniform(key, among.shape), -1)
        _, slots = jax.lax.top_k(noise, min(count, len(noise)))
        slots = slots[jnp.arange(count) % jnp.maximum(among.sum(), 1)]
        return sharded(self.as_task(like).take(slots))

    def written(self, slots: Array, batch: Task, owner: ArrayLike) -> Self:
        """Writes a batch to distinct `slots`. A slot out of range drops its example."""
        new = type(self)(jax.tree.leaves(batch.inputs), batch.labels, jnp.full(batch.size, owner))
        return jax.tree.map(
            lambda old, part: old.at[slots].set(part.astype(old.dtype), mode="drop"), self, new
        )


def offer(buffer: Buffer, key: Array, batch: Task, *, owner: int, offered: Array) -> Buffer:
    """Adds a batch by reservoir sampling, so that all examples so far are equally likely kept."""
    capacity, numbers = len(buffer.owners), offered + jnp.arange(batch.size)
    slots = jnp.where(
        numbers < capacity, numbers, jax.random.randint(key, numbers.shape, 0, numbers + 1)
    )
    is_replaced = jnp.any(jnp.triu(slots[:, None] == slots, k=1), axis=1)
    return buffer.written(jnp.where(is_replaced, capacity, slots), batch, owner)


def share_with(buffer: Buffer, key: Array, task: Task, *, owner: int) -> Buffer:
    """Shrinks the old tasks to equal shares, and fills a share with examples of task `owner`."""
    owners, capacity = np.asarray(buffer.owners), len(buffer.owners)
    share = capacity // (owner + 1)
    kept = [slot for old in range(owner) for slot in np.flatnonzero(owners == old)[:share]]
    drawn = np.asarray(jax.random.permutation(key, task.size))[:share]
    old = buffer.as_task(task).take(np.array(kept, np.int32))
    shrunk = Buffer.empty(buffer.as_task(task), capacity).written(
        jnp.arange(old.size), old, owners[kept]
    )
    return shrunk.written(old.size + jnp.arange(len(drawn)), task.take(drawn), owner)
