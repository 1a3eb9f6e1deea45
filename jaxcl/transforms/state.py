"""The optimizer state of a projection, and the check that it is current and complete."""

import functools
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
from jaxcl._utils.eager import array_module, is_traced
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.transforms.fingerprints import fingerprints

DECLARED_FROZEN = "is named in frozen="


def without_bases(subspaces: Subspaces, frozen: Collection[str]) -> Subspaces:
    """Returns the subspaces without the bases of parameters that are declared frozen."""
    leaves = subspaces.layout.leaves
    dropped = [
        x.path for x in leaves if x.path in frozen and (x.policy == Policy.PROJECTED or x.old_shape)
    ]
    return subspaces.freezing(dropped, DECLARED_FROZEN) if dropped else subspaces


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
    def held(self) -> dict[str, Array]:
        """Whether each parameter is frozen, by its path."""
        return dict(
            zip(sorted(self.subspaces.layout.by_path), jnp.unstack(self.frozen), strict=True)
        )

    def check_stale(self, tasks: Array, identity: Array) -> Array | None:
        """Raises if this state is older than the subspaces of its transformation.

        Traced values cannot raise without a call to the host in every step. For them it returns
        whether the state is stale, to be given to `poison`, and otherwise None.
        """
        if not is_traced(tasks) and np.asarray(tasks) == 0:
            return None  # Nothing is older.
        values = (self.subspaces.task_count, self.fingerprints, tasks, identity)
        own, known, wanted, new = map(array_module(values).asarray, values)
        is_stale = (own < wanted) | ((own == wanted) & (known[:, None] != new.reshape(-1)).all())
        if is_traced(is_stale):
            return is_stale
        if is_stale:
            raise InputError(
                f"The optimizer's state protects {own} task(s), but the optimizer was made with "
                f"other subspaces, for {wanted}. Call optimizer.init(params) again for each task, "
                "or jaxcl.replace_subspaces."
            )
        return None

    def check_complete(self) -> Array | None:
        """Raises if the subspaces are not those that were put in, as after a partial restore.

        For traced values it returns whether they are not, as `check_stale` does.
        """
        xp = array_module(self, actual := fingerprints(self.subspaces))
        is_damaged = (xp.asarray(self.fingerprints)[1] != actual).all()
        if is_traced(is_damaged):
            return is_damaged
        if is_damaged:
            raise InputError(
                "The optimizer's state no longer holds the subspaces that were put into it. Was it "
                "restored into a state with fewer projected parameters, another max_rank or "
                "another dtype? Restore it into one like the saved one, or call "
                "jaxcl.replace_subspaces with the subspaces of all tasks so far."
            )
        return None

    def checked_against(self, tasks: Array, identity: Array) -> Self:
        """Returns this state, or raises as `check_stale` does, for traced values too.

        Those need a call to the host, so jaxcl's own transformations do not use this method.
        """

        def check_on_host(state: ProjectionState, tasks: Array, identity: Array) -> None:
            state.check_stale(tasks, identity)

        if self.check_stale(tasks, identity) is not None:
            jax.debug.callback(check_on_host, self, tasks, identity)
        return self


def poison(updates: PyTree, *faults: Array | None) -> PyTree:
    """Makes every floating-point update NaN if any of the traced checks has found a fault."""
    if not (traced := [fault for fault in faults if fault is not None]):
        return updates
    is_faulty = functools.reduce(jnp.logical_or, traced)

    def poison_leaf(update: Array) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(update), jnp.inexact)
        return jnp.where(is_faulty, jnp.nan, update) if is_float else update

    return jax.tree.map(poison_leaf, updates)


class ProjectGradientsState(ProjectionState):
    """The state of `project_gradients`."""


class ProjectToNullSpaceState(ProjectionState):
    """The state of `project_to_null_space`. It leaves out the moments, which are large."""
