"""What TRGP, CUBER and LMSP keep of each task."""

from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._protection.protected_spaces import Subspaces
from jaxcl.subspaces.basis import Subspace, contain, take_columns


class Vectors(struct.PyTreeNode):
    """Spaces with bases of their own: `array` is (spaces, width, rank), padded with zeros."""

    array: Array
    padding: ClassVar[int] = 0

    def bases(self, protected: Subspace) -> Array:
        """The bases, (spaces, width, rank)."""
        return self.array

    def contained(self, protected: Subspace) -> Self:
        """The nearest spaces that lie wholly inside what is protected."""
        return type(self)(contain(protected, self.array))

    @property
    def ranks(self) -> np.ndarray:
        """The rank of each space."""
        return np.any(np.asarray(self.array), axis=1).sum(axis=1)

    @property
    def size(self) -> int:
        """The count of stored numbers, without padding."""
        return int(self.ranks.sum()) * self.array.shape[1]


class Columns(struct.PyTreeNode):
    """Spaces made of protected basis columns: `array` is (spaces, rank) indices, padded with −1.

    The protected basis only ever gains columns, so the indices stay valid.
    """

    array: Array
    padding: ClassVar[int] = -1

    @jax.jit
    def bases(self, protected: Subspace) -> Array:
        """The bases, (spaces, width, rank)."""
        return jnp.moveaxis(take_columns(protected.basis, self.array), 1, 0)

    def contained(self, protected: Subspace) -> Self:
        """These spaces, which lie inside what is protected as they are."""
        return self

    @property
    def ranks(self) -> np.ndarray:
        """The rank of each space."""
        return np.sum(np.asarray(self.array) >= 0, axis=1)

    @property
    def size(self) -> int:
        """The count of stored numbers, without padding."""
        return int(self.ranks.sum())


Spaces = Vectors | Columns


def gather(groups: Sequence[Spaces], wanted: np.ndarray) -> Spaces:
    """Stacks the `wanted` spaces of several tasks, padded to a power of two of one common rank."""
    spaces = [space for group in groups for space in np.asarray(group.array)]
    picked = [space for space, is_wanted in zip(spaces, wanted, strict=True) if is_wanted]
    kind, first = type(groups[0]), picked[0]
    count, rank = 1 << (len(picked) - 1).bit_length(), max(space.shape[-1] for space in picked)
    stack = np.full((count, *first.shape[:-1], rank), kind.padding, first.dtype)
    for index, space in enumerate(picked):
        stack[index, ..., : space.shape[-1]] = space
    return kind(jnp.asarray(stack))


class Candidates(struct.PyTreeNode):
    """The spaces that one layer of a finished task offers to later tasks.

    Attributes:
        spaces: One for TRGP and CUBER, and one per anchor for LMSP.
        gradients: Sᵀ G / ‖G‖ for each, (spaces, rank, outputs). None where regime 3 is off.
        diagnostics: {name: scalar}, on how well the spaces describe the task.
    """

    spaces: Spaces
    gradients: Array | None = None
    diagnostics: dict[str, Array] = struct.field(default_factory=dict)


class Choice(struct.PyTreeNode):
    """How one layer of a task treats the candidates of all earlier tasks, taken in order.

    Attributes:
        regimes: (candidates,), each 1, 2 or 3, as chosen before the task.
        released: (candidates,), which of those in regime 3 are there still.
        scaled: The spaces that Q scales, if there are any.
        orthogonality: λ₃ of the best-matching local space, as a diagnostic.
    """

    regimes: np.ndarray
    released: np.ndarray
    scaled: Spaces | None = None
    orthogonality: float | None = None


class LearntTask(struct.PyTreeNode):
    """A finished task. Each field maps a layer's path to its value.

    Attributes:
        choices: How it used earlier tasks.
        scalings: Its Q, for the layers whose choice has scaled spaces.
        candidates: What it offers to later tasks.
    """

    choices: dict[str, Choice]
    scalings: dict[str, Array]
    candidates: dict[str, Candidates]


class Memory(struct.PyTreeNode):
    """All finished tasks, and the choices of the one being learnt."""

    subspaces: Subspaces | None = None
    tasks: tuple[LearntTask, ...] = ()
    choices: dict[str, Choice] = struct.field(default_factory=dict)

    def candidates(self, path: str) -> list[Candidates]:
        """What the finished tasks offer in one layer."""
        return [task.candidates[path] for task in self.tasks if path in task.candidates]

    def protected(self) -> Subspaces:
        """The subspaces of the finished tasks."""
        if self.subspaces is None:
            raise ValueError("No task has been finished yet; call after_task first.")
        return self.subspaces

    def scaled_bases(self, choices: dict[str, Choice]) -> dict[str, Array]:
        """{path: (spaces, width, rank)} for the layers in which `choices` scale something."""
        return {
            path: choice.scaled.bases(self.protected().layers[path])
            for path, choice in choices.items()
            if choice.scaled is not None
        }
