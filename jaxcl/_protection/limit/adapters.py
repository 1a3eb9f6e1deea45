"""The Fisher matrices of an adapter's two factors, given that of the layer to which it adds."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcl._tracing.layout import Leaf
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.subspaces.kronecker import Kronecker


class Adapter(NamedTuple):
    """An adapter that changes its host's weight by s · down · up, as LoRA (Hu et al., 2021) does.

    Attributes:
        host: The layer, with a weight (width, outputs) whose Fisher matrix is A ⊗ B.
        down: The factor (width, rank).
        up: The factor (rank, outputs), which starts at zero.
        scale: s.
    """

    host: Leaf
    down: Leaf
    up: Leaf
    scale: float

    def fisher_of_up(self, host: Kronecker, down: Array) -> Kronecker:
        """Returns s² · downᵀ A down ⊗ B. It gives exactly the host's estimate for the product."""

        def fisher(host: Kronecker, down: Array) -> Kronecker:
            inputs, trace = host.inputs.through(down)
            return Kronecker(inputs, host.outputs, self.scale**2 * trace * host.trace)

        each = self.host.over_groups(fisher)
        return with_auto_axes(
            lambda h, x: each(h, self.down.to_matrix(x).astype(jnp.float32)), host, down
        )

    def fisher_of_down(self, host: Kronecker, up: Array) -> Kronecker:
        """Returns s² · A ⊗ up B upᵀ, which gives the same estimate from the other factor."""

        def fisher(host: Kronecker, up: Array) -> Kronecker:
            outputs, trace = host.outputs.through(up.T)
            return Kronecker(host.inputs, outputs, self.scale**2 * trace * host.trace)

        each = self.host.over_groups(fisher)
        return with_auto_axes(
            lambda h, x: each(h, self.up.to_matrix(x).astype(jnp.float32)), host, up
        )
