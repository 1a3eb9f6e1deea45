"""The quadratic model of how far old predictions move when the parameters change."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.model import join_layouts
from jaxcl._tracing.roles import Role
from jaxcl._utils.hashing import scramble
from jaxcl._utils.pytrees import PyTree, tree_nbytes
from jaxcl.subspaces.kronecker import Kronecker


class Curvature(struct.PyTreeNode):
    """The old tasks' Fisher matrix F and the parameters θ* around which it was measured.

    It comes from `collect_curvature`. Its size does not depend on the number of tasks.

    Attributes:
        layers: {path: Kronecker factors}, for the weights of dense and convolutional layers.
        diagonals: {path: diagonal of F}, for the parameters that `diagonal=` selected.
        blind: {path: flag, or one for each group}, for all of the above. It is True where an old
            task showed no curvature although it uses the parameter, which is therefore frozen.
        lookups: {path: (rows,)}, the rows of each embedding that old tasks read. They are frozen.
        reference: {path: θ*}, for every floating-point parameter that an old task uses.
        checksums: {path: uint32}, in place of θ* for the parameters that `layers=` left out.
        depth: L, the most layers that one task passes through. A shared one counts for every use.
        task_count: The number of tasks.
        layout: The policy of every parameter.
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

    @property
    def nbytes(self) -> int:
        """The size of all arrays in bytes, the reference parameters included."""
        return tree_nbytes(self)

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
