"""The optimizer state of a projection, and the check that it is not left from an earlier task."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._protection.protected_spaces import Subspaces
from jaxcl._tracing.layout import Policy


@jax.jit
def fingerprint(subspaces: Subspaces) -> Array:
    """Returns a uint32 checksum of all the arrays, which tells subspaces apart."""
    arrays = (array.astype(jnp.float32) for array in jax.tree.leaves(subspaces))
    return jnp.sum(
        jnp.array([jnp.sum(array.view(jnp.uint32), dtype=jnp.uint32) for array in arrays]),
        dtype=jnp.uint32,
    )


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
            jnp.full(2, fingerprint(subspaces)),
        )

    @property
    def held(self) -> dict[str, Array]:
        """Whether each parameter is frozen, by its path."""
        return dict(
            zip(sorted(self.subspaces.layout.by_path), jnp.unstack(self.frozen), strict=True)
        )

    def checked_against(self, tasks: Array, identity: Array) -> Self:
        """Returns this state, or raises if it is older than the subspaces of its transformation."""
        if not isinstance(tasks, jax.core.Tracer) and np.asarray(tasks) == 0:
            return self  # Nothing is older.

        def check(is_stale: Array, own: Array, wanted: Array) -> Array:
            if not is_stale:
                return own
            raise ValueError(
                f"The optimizer's state protects {own} task(s), but the optimizer was made with "
                f"other subspaces, for {wanted}. Call optimizer.init(params) again for each task, "
                "or jaxcl.replace_subspaces."
            )

        own = self.subspaces.task_count
        is_stale = (own < tasks) | ((own == tasks) & jnp.all(self.fingerprints != identity))
        if not isinstance(is_stale, jax.core.Tracer):
            check(is_stale, own, tasks)
            return self
        # Only a step that is about to fail reaches the host.
        check_on_host = functools.partial(
            jax.pure_callback, check, jax.ShapeDtypeStruct((), jnp.int32), vmap_method="sequential"
        )
        own = jax.lax.cond(is_stale, check_on_host, lambda *values: values[1], is_stale, own, tasks)
        return self.replace(subspaces=self.subspaces.replace(task_count=own))


class ProjectGradientsState(ProjectionState):
    """The state of `project_gradients`."""


class ProjectToNullSpaceState(ProjectionState):
    """The state of `project_to_null_space`. It leaves out the moments, which are large."""
