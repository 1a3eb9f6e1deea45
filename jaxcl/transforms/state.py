"""The optimizer state of a projection."""

from collections.abc import Collection
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._protection.collect.sharding import Shardings, layer_sharding, placed
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.layout import Policy
from jaxcl._tracing.roles import Role
from jaxcl.transforms import guard
from jaxcl.transforms.fingerprints import fingerprints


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
    """

    subspaces: Subspaces
    frozen: Array
    fingerprints: Array

    @classmethod
    def of(cls, subspaces: Subspaces) -> Self:
        """Returns a new state that holds a copy of `subspaces`."""
        leaves = subspaces.layout.by_path
        frozen = np.array([leaves[path].policy == Policy.FROZEN for path in sorted(leaves)])
        return cls(
            # A copy, so that a step that donates its state does not delete the user's memory.
            jax.tree.map(jnp.copy, subspaces),
            jnp.logical_and(frozen, subspaces.task_count > 0),
            jnp.full(2, fingerprints(subspaces)[0]),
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


class ProjectGradientsState(ProjectionState):
    """The state of `project_gradients`."""


class ProjectToNullSpaceState(ProjectionState):
    """The state of `project_to_null_space`. It leaves out the moments, which are large."""
