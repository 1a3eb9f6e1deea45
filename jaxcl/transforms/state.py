"""The optimizer state of a projection."""

from collections.abc import Collection, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._protection.collect.marks import is_real
from jaxcl._protection.collect.sharding import Shardings, layer_sharding, placed
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Policy
from jaxcl._tracing.roles import Role
from jaxcl._utils.pytrees import PyTree, leaves_by_path, with_later_fields
from jaxcl.errors import InputError
from jaxcl.subspaces.basis import Subspace, refined
from jaxcl.transforms import guard
from jaxcl.transforms.fingerprints import fingerprints, sampled_checksum
from jaxcl.transforms.guard import MESSAGES, Fault
from jaxcl.transforms.watch import Findings, Watch


def without_bases(subspaces: Subspaces, frozen: Collection[str]) -> Subspaces:
    """Returns the subspaces without the bases of parameters that are declared frozen."""
    leaves = subspaces.layout.leaves
    dropped = [
        x.path for x in leaves if x.path in frozen and (x.policy == Policy.PROJECTED or x.old_shape)
    ]
    return subspaces.freezing(dropped, Role.DECLARED_FROZEN) if dropped else subspaces


def sharded_like_weights(subspaces: Subspaces, shardings: Shardings) -> Subspaces:
    """Shards each basis as `layer_sharding` says, wherever it was made or loaded."""
    layers = {
        path: placed(leaf, subspaces.layers[path], layer_sharding(leaf, shardings.get(path)))
        for path, leaf in subspaces.layout.layers.items()
    }
    return subspaces.replace(layers=layers)


class ProjectionState(struct.PyTreeNode):
    """Base class for the optimizer state of a projection.

    Attributes:
        subspaces: The protected subspaces.
        frozen: (leaves,), which parameters are frozen, by sorted path. A checkpoint holds only
            arrays, and would otherwise take this from the state that it is restored into.
        fingerprints: (2,), of the subspaces that the state started from and that it holds now.
        watch: What shows whether the weights move in protected directions.
    """

    subspaces: Subspaces
    frozen: Array
    fingerprints: Array
    watch: Watch

    @classmethod
    def of(cls, subspaces: Subspaces) -> Self:
        """Returns a new state that holds a copy of `subspaces`, with `refined` bases."""
        leaves = subspaces.layout.by_path
        frozen = np.array([leaves[path].policy == Policy.FROZEN for path in sorted(leaves)])
        # A copy, so that a step that donates its state does not delete the user's memory.
        held = jax.tree.map(jnp.copy, subspaces.replace(marks=None))
        layers = {
            path: space.replace(basis=refined(space.basis))
            if isinstance(space, Subspace)
            else space
            for path, space in held.layers.items()
        }
        held = held.replace(layers=layers)
        return cls(
            held,
            jnp.logical_and(frozen, subspaces.task_count > 0),
            jnp.stack([fingerprints(subspaces)[0], fingerprints(held)[0]]),
            Watch.of(held.replace(marks=subspaces.marks)),
        )

    @property
    def is_frozen(self) -> dict[str, Array]:
        """Whether each parameter is frozen, by its path."""
        return dict(
            zip(sorted(self.subspaces.layout.by_path), jnp.unstack(self.frozen), strict=True)
        )

    def check_complete(self) -> Array | None:
        """Raises if a restore has lost part of the subspaces. If traced, returns whether it has."""
        return guard.check_complete(self.subspaces, self.fingerprints)

    def check_watched(self) -> Array | None:
        """Works like `check_complete` at a fraction of its cost. The watch shows what it misses."""
        guard.refuse_if(
            not self.watch.fits(self.subspaces.layout.leaves), MESSAGES[Fault.INCOMPLETE]
        )
        is_other = sampled_checksum(self.subspaces) != self.watch.checksum
        return guard.refuse_if(is_other, MESSAGES[Fault.INCOMPLETE])

    def watching(
        self,
        paths: Collection[str],
        params: PyTree,
        updates: PyTree,
        residuals: Mapping[str, Array],
    ) -> tuple[Self, Findings]:
        """Checks the weights at these paths, plus any `residuals` that rounding took from them."""
        if params is None:
            raise InputError(
                "The projection needs the parameters, to check that nothing moves them in "
                "protected directions. Call optimizer.update(gradients, state, params)."
            )
        leaves, is_frozen = self.subspaces.layout.by_path, self.is_frozen
        weights = {
            path: weight + residuals[path] if path in residuals else weight
            for path, weight in leaves_by_path(params).items()
            if path in paths and path in leaves and leaves[path].policy and is_real(weight)
        }
        has_task = self.subspaces.task_count > 0
        is_protected = {p: has_task if p in self.watch.probes else is_frozen[p] for p in weights}
        gradients = {path: x for path, x in leaves_by_path(updates).items() if path in weights}
        watch, found = self.watch.observe(
            leaves, weights, gradients, is_protected, is_rounded=bool(residuals)
        )
        return self.replace(watch=watch), found


class ProjectGradientsState(ProjectionState):
    """The state of `project_gradients`."""


class ProjectToNullSpaceState(ProjectionState):
    """The state of `project_to_null_space`. It leaves out the moments, which are large."""


def _with_watch(state: ProjectionState) -> ProjectionState:
    """Gives a watch to a restored state from commit c198a6c or earlier."""
    if state.watch is not None:
        return state
    state.check_complete()  # The new watch would take what is left for the whole.
    return state.replace(watch=Watch.of(state.subspaces))


with_later_fields(ProjectGradientsState, _with_watch)
with_later_fields(ProjectToNullSpaceState, _with_watch)
