"""Recognises fresh adapters, which add (x A) B to a layer's output, or A B to its weight.

While B is zero, A has no effect and may be changed at will. Once x A = 0 for all old inputs x, B
has no effect on them, whatever it learns. Both facts are read from the traced model, so they hold
for any library, weight layout and scaling.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcl._tracing.influence import follow_influence
from jaxcl._tracing.layout import Layout, Policy
from jaxcl._tracing.model import TracedModel
from jaxcl._tracing.roles import Role
from jaxcl._utils.eager import is_traced, is_tracing
from jaxcl._utils.pytrees import PyTree, leaves_by_path


class Zeros(NamedTuple):
    """The parameters that are all zero, by their role.

    Attributes:
        biases: Those that are only added to activations.
        switches: Those that switch off a branch of the model, as an adapter's B does.
    """

    biases: set[str]
    switches: set[str]


@jax.jit
def _are_zero(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {path: jnp.all(array == 0) for path, array in arrays.items()}


def find_zeros(model: TracedModel, params: PyTree) -> Zeros:
    """Finds a model's zero parameters. They must have values, and so not be traced."""
    values, leaves = leaves_by_path(params), model.layout.by_path
    floats = {p: v for p, v in values.items() if jnp.issubdtype(v.dtype, jnp.floating)}
    zeros = {path for path, is_zero in jax.device_get(_are_zero(floats)).items() if is_zero}
    biases = {path for path in zeros if leaves[path].role == Role.BIAS}
    if zeros == biases:
        return Zeros(biases, set())
    return Zeros(
        biases, follow_influence(model.program, list(values), zeros=zeros).switched_off - biases
    )


def without_effect(model: TracedModel, params: PyTree, zeros: Collection[str]) -> set[str]:
    """Returns the used parameters that cannot affect the outputs while `zeros` are zero."""
    live = follow_influence(model.program, list(leaves_by_path(params)), zeros=zeros).live
    return {leaf.path for leaf in model.layout.leaves if leaf.policy != Policy.FREE} - live


def mark_fresh_adapters(layout: Layout, model: TracedModel, params: PyTree) -> Layout:
    """Marks the output factors of fresh adapters, which their policy would keep from learning."""
    if is_tracing() or is_traced(params) or not (zeros := find_zeros(model, params)).switches:
        return layout
    projected = model.layout.layers.keys() | model.layout.tables.keys()
    inputs = without_effect(model, params, zeros.switches) & projected - zeros.switches
    outputs = zeros.switches & without_effect(model, params, inputs | zeros.biases)
    return Layout(
        tuple(
            leaf.in_role(Role.ZERO_FACTOR) if leaf.path in outputs else leaf
            for leaf in layout.leaves
        )
    )
