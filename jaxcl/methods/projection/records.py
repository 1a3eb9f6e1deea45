"""The records that TRGP, CUBER and LMSP keep of each task, and the functions that fill them."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Layout
from jaxcl._utils.checks import PerLayer
from jaxcl._utils.eager import array_module, first_indices, is_traced
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError, NoRoomWarning
from jaxcl.methods.base import MethodState, Task
from jaxcl.methods.projection.step import Constraint, Release
from jaxcl.methods.task_statistics import task_layout
from jaxcl.subspaces.basis import Subspace, bucket, contain, take_columns


class Vectors(struct.PyTreeNode):
    """Spaces stored as their own bases: `array` is (spaces, width, rank), padded with zeros."""

    array: Array
    padding: ClassVar[int] = 0

    def bases(self, protected: Subspace) -> Array:
        """Returns the bases, (spaces, width, rank)."""
        return self.array

    def contained(self, protected: Subspace) -> Self:
        """Returns the nearest spaces that lie wholly inside the protected subspace."""
        return type(self)(contain(protected, self.array))

    @property
    def ranks(self) -> np.ndarray:
        """The rank of each space."""
        return np.any(np.asarray(self.array), axis=1).sum(axis=1)

    @property
    def nbytes(self) -> int:
        """The size in bytes, without padding."""
        return int(self.ranks.sum()) * self.array.shape[1] * self.array.itemsize


class Columns(struct.PyTreeNode):
    """Spaces stored as indices of protected basis columns.

    `array` is (spaces, rank), padded with −1. The protected basis only ever gains columns, so the
    indices stay valid.
    """

    array: Array
    padding: ClassVar[int] = -1

    @classmethod
    def of(cls, mask: Array, *, max_rank: int | None) -> Self:
        """Returns the one space that consists of the columns in a mask (width,)."""
        if max_rank is None and not is_traced(mask):
            max_rank = bucket(max(int(np.asarray(mask).sum()), 1), len(mask))
        return cls(jax.device_put(first_indices(mask, min(max_rank or len(mask), len(mask)))[None]))

    @jax.jit
    def bases(self, protected: Subspace) -> Array:
        """Returns the bases, (spaces, width, rank)."""
        return jnp.moveaxis(take_columns(protected.basis, self.array), 1, 0)

    def contained(self, protected: Subspace) -> Self:
        """Returns these spaces, which lie inside the protected subspace already."""
        return self

    @property
    def ranks(self) -> np.ndarray:
        """The rank of each space."""
        return np.sum(np.asarray(self.array) >= 0, axis=1)

    @property
    def nbytes(self) -> int:
        """The size in bytes, without padding."""
        return int(self.ranks.sum()) * self.array.itemsize


Spaces = Vectors | Columns


class Candidates(struct.PyTreeNode):
    """The spaces that one layer of a finished task offers to later tasks.

    Attributes:
        spaces: One space for TRGP and CUBER, and one for each anchor for LMSP.
        gradients: Sᵀ G / ‖G‖ for each, (spaces, rank, outputs). None where regime 3 is off.
        diagnostics: {name: scalar}, on how well the spaces describe the task.
    """

    spaces: Spaces
    gradients: Array | None = None
    diagnostics: dict[str, Array] = struct.field(default_factory=dict)


def gather(candidates: Sequence[Candidates], wanted: Array, count: int) -> Spaces:
    """Stacks the `wanted` spaces of several tasks, padded to one rank and to `count` spaces."""
    kind, xp = type(candidates[0].spaces), array_module(candidates, wanted)
    arrays = [xp.asarray(group.spaces.array) for group in candidates]
    masks = xp.split(wanted, np.cumsum(list(map(len, arrays)))[:-1])
    ranks = (a.shape[-1] for a, m in zip(arrays, masks, strict=True) if is_traced(m) or m.any())
    rank = max(ranks, default=arrays[-1].shape[-1])

    def with_rank(array: Array) -> Array:
        widths = [(0, 0)] * (array.ndim - 1) + [(0, max(0, rank - array.shape[-1]))]
        return xp.pad(array[..., :rank], widths, constant_values=kind.padding)

    # The index −1 picks the empty space at the end.
    spaces = xp.concatenate([*map(with_rank, arrays), with_rank(arrays[0][:1, ..., :0])])
    return kind(jax.device_put(spaces[first_indices(wanted, count)]))


class Choice(struct.PyTreeNode):
    """The regimes that one layer of a task gives to the spaces of all earlier tasks, in order.

    Attributes:
        regimes: (candidates,), each 1, 2 or 3, as chosen before the task.
        released: (candidates,), which of those in regime 3 are still released.
        scaled: The spaces that Q scales. If there are none, it is None or holds only padding.
        orthogonality: λ₃ of the best-matching local space, as a diagnostic.
    """

    regimes: Array
    released: Array
    scaled: Spaces | None = None
    orthogonality: Array | None = None


class LearntTask(struct.PyTreeNode):
    """A finished task. Each field maps a layer's path to its value.

    Attributes:
        choices: The regimes that it gave to the spaces of earlier tasks.
        scalings: Its Q, for the layers whose choice has scaled spaces.
        candidates: The spaces that it offers to later tasks.
    """

    choices: dict[str, Choice]
    scalings: dict[str, Array]
    candidates: dict[str, Candidates]


class Memory(struct.PyTreeNode):
    """The protected subspaces, all finished tasks, and the regimes of the task being learnt."""

    subspaces: Subspaces | None = None
    tasks: tuple[LearntTask, ...] = ()
    choices: dict[str, Choice] = struct.field(default_factory=dict)

    def candidates(self, path: str) -> list[Candidates]:
        """Returns the spaces that the finished tasks offer in one layer."""
        return [task.candidates[path] for task in self.tasks if path in task.candidates]

    def protected(self) -> Subspaces:
        """Returns the protected subspaces of the finished tasks."""
        if self.subspaces is None:
            raise InputError("No task has been finished yet; call after_task first.")
        return self.subspaces

    def shared_layers(self, layout: Layout) -> Iterator[tuple[str, list[Candidates], Subspace]]:
        """Yields the path, old spaces and protected subspace of each old layer in a new layout."""
        subspaces = self.protected()
        if (
            lost := subspaces.layers.keys()
            - subspaces.layout.tightened(layout.leaves).layers.keys()
        ):
            raise InputError(f"This task uses {sorted(lost)} in another way than earlier tasks.")
        for path in filter(self.candidates, layout.layers):
            yield path, self.candidates(path), subspaces.layers[path]

    def scaled_bases(self, choices: dict[str, Choice]) -> dict[str, Array]:
        """Returns {path: (spaces, width, rank)} for the layers in which `choices` scale a space."""
        return {
            path: choice.scaled.bases(self.protected().layers[path])
            for path, choice in choices.items()
            if choice.scaled is not None
        }


RECORDS = (Constraint, Release, Memory, LearntTask, Choice, Candidates, Vectors, Columns)


def init_memory(params: PyTree, task: Task, **options: PerLayer[float]) -> MethodState:
    """Returns the state before the first task, after checking the per-layer `options`."""
    layers = task_layout(params, task, **options).layers
    if grouped := [path for path, leaf in layers.items() if leaf.stack]:
        NoRoomWarning.emit(
            f"The layers {grouped} have groups, so they are protected but not scaled."
        )
    return MethodState(Memory())


def add_task(
    state: MethodState, subspaces: Subspaces, candidates: dict[str, Candidates]
) -> MethodState:
    """Records the task that has just been learnt, with its scalings and the spaces it offers."""
    tasks = (*state.memory.tasks, LearntTask(state.memory.choices, state.extra or {}, candidates))
    # The plan protects everything, so a loop that skips `before_task` loses only the transfer.
    return MethodState(Memory(subspaces, tasks), Constraint(subspaces), {})
