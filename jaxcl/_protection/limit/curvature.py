"""The quadratic model of how far old predictions move when the parameters change."""

from collections.abc import Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._protection.limit.adapters import Adapter
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.model import join_layouts
from jaxcl._tracing.roles import Role
from jaxcl._utils.checks import check_interval, check_layers
from jaxcl._utils.hashing import scramble
from jaxcl._utils.pytrees import PyTree, tree_nbytes
from jaxcl.errors import InputError
from jaxcl.subspaces.kronecker import Kronecker

# Without damping, training moves into dead units and unseen features, which would cost nothing.
DAMPING = (0.15, 0.5)


class Curvature(struct.PyTreeNode):
    """The old tasks' Fisher matrix F and the parameters θ* around which it was measured.

    It comes from `collect_curvature`. Its size does not depend on the number of tasks.

    Attributes:
        layers: {path: Kronecker factors}, for the weights of dense and convolutional layers,
            and for the adapters' hosts.
        diagonals: {path: diagonal of F}, for the parameters that `diagonal=` selected.
        blind: {path: flag, or one for each group}, for all of the above. It is True where an old
            task showed no curvature although it uses the parameter, which is therefore frozen.
        lookups: {path: (rows,)}, the rows of each embedding that old tasks read. They are frozen.
        reference: {path: θ*}, for every floating-point parameter that an old task uses.
        checksums: {path: uint32}, in place of θ* for the parameters that `layers=` left out.
        depth: L, the most layers that one task passes through. A shared one counts for every use.
        task_count: The number of tasks.
        layout: The policy of every parameter.
        likelihood: How the outputs were read, or None if that is unknown or differs between tasks.
        damping: The shares of the identity that are added to each layer's two factors.
        adapters: The adapters that `extend_protection` has found.
    """

    layers: dict[str, Kronecker]
    diagonals: dict[str, Array]
    blind: dict[str, Array]
    lookups: dict[str, Array]
    reference: dict[str, Array]
    checksums: dict[str, Array]
    depth: Array
    task_count: Array
    layout: Layout = struct.field(pytree_node=False)
    likelihood: str | None = struct.field(pytree_node=False, default=None)
    # The default is for a checkpoint from before damping, whose task must end as it began.
    damping: tuple[float, float] = struct.field(pytree_node=False, default=(0.0, 0.0))
    adapters: tuple[Adapter, ...] = struct.field(pytree_node=False, default=())

    @property
    def nbytes(self) -> int:
        """The size of all arrays in bytes, the reference parameters included."""
        return tree_nbytes(self)

    @property
    def estimated_paths(self) -> list[str]:
        """The paths of the parameters whose changes count in the estimate."""
        factors = (leaf.path for adapter in self.adapters for leaf in (adapter.down, adapter.up))
        return [*self.layout.layers, *self.diagonals, *factors]

    def leaf_nbytes(self, path: str) -> int:
        """Returns the size of one parameter's Fisher matrix, or of its mask of rows."""
        return tree_nbytes([part.get(path) for part in (self.layers, self.diagonals, self.lookups)])

    def is_frozen(self, leaf: Leaf) -> Array:
        """Returns which entries of a projected parameter must stay, as a broadcastable mask."""
        if leaf.lookup_axis is not None:
            others = [axis for axis in range(len(leaf.shape)) if axis != leaf.lookup_axis]
            return jnp.expand_dims(self.lookups[leaf.path], others)
        if not leaf.stack:
            return self.blind[leaf.path]
        shape = (*leaf.stack, leaf.width, leaf.outputs)
        return leaf.from_matrix(jnp.broadcast_to(self.blind[leaf.path][:, None, None], shape))

    def settled(self, weights: Mapping[str, Array]) -> Self:
        """Turns each trained adapter into two plain layers, to which a later task's can be added.

        An adapter that `weights` lack has been merged into its host, which may then train again.
        """
        leaves, layers = self.layout.by_path, dict(self.layers)
        for adapter in self.adapters:
            host, down, up, _ = adapter
            leaves[host.path], fisher = host, layers[host.path]
            del leaves[down.path], leaves[up.path]
            if down.path in weights and up.path in weights:
                leaves |= {leaf.path: leaf.in_role(Role.LIMITED_FACTOR) for leaf in (down, up)}
                layers[down.path] = adapter.fisher_of_down(fisher, weights[up.path])
                layers[up.path] = adapter.fisher_of_up(fisher, weights[down.path])
        reference = {path: value for path, value in self.reference.items() if path in leaves}
        layout = Layout(tuple(leaves.values()))
        return self.replace(layers=layers, reference=reference, layout=layout, adapters=())


def checked_damping(damping: Sequence[float]) -> tuple[float, float]:
    """Returns the option `damping` as a pair, and raises unless it is two shares."""
    if np.shape(damping) != (2,):
        raise InputError(f"damping must be two numbers, such as {DAMPING}, got {damping!r}.")
    check_layers(check_interval, "damping", damping, "[0, inf)")
    return float(damping[0]), float(damping[1])


def diagonal_paths(layout: Layout) -> list[str]:
    """Returns the paths of the parameters that have a diagonal Fisher matrix."""
    return [leaf.path for leaf in layout.leaves if leaf.role == Role.DIAGONAL]


def join_uses(old: Layout, new: Layout) -> Layout:
    """Merges two layouts. Curvatures of different forms do not add, so those parameters freeze."""

    def form(leaf: Leaf) -> tuple[object, ...]:
        return leaf.input_axes, leaf.group_axes, leaf.lookup_axis

    joint, before = join_layouts(old, new), old.by_path
    return joint.tightened(
        leaf.frozen(Role.MIXED_USES)
        for leaf in new.leaves
        if leaf.path in before
        and leaf.policy == before[leaf.path].policy == Policy.PROJECTED
        and form(leaf) != form(before[leaf.path])
    )


@jax.jit
def checksum(tree: PyTree) -> Array:
    """Returns a uint32 hash of the values in a tree, which does not depend on their sharding."""
    bits = (scramble(leaf.astype(jnp.float32).view(jnp.uint32)) for leaf in jax.tree.leaves(tree))
    return sum((jnp.sum(part, dtype=jnp.uint32) for part in bits), jnp.uint32(0))
