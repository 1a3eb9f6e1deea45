"""Finds the layer to which each fresh adapter adds, and with what scale.

If a model computes x (W + s A B), however it spells that, then any gradient has G_B = s Aᵀ G_W.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl._protection.limit.adapters import Adapter
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.rewrites import at_full_precision
from jaxcl._tracing.roles import Role
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.sharding import gathered

# The two gradients may differ by this share of their norm, as they do with 16-bit activations.
_TOLERANCE = 0.05


def find_adapters(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    hosts: Mapping[Leaf, Collection[Leaf]],
    ups: Collection[Leaf],
) -> list[Adapter]:
    """Matches the factors of fresh adapters to each other and to their layers.

    Args:
        apply_fn: A `traceable_model`.
        params: Its parameters.
        inputs: A batch.
        hosts: {a possible A: the layers that read the same input}.
        ups: The possible B, which are zero.
    """
    if not any(hosts.values()):
        return []
    values = leaves_by_path(params)
    wanted = {leaf.path: values[leaf.path] for leaf in itertools.chain(ups, *hosts.values())}

    @jax.jit
    def differentiate(wanted: dict[str, Array], params: PyTree, inputs: PyTree) -> PyTree:
        def random_sum(weights: dict[str, Array]) -> Array:
            outputs = jax.tree.leaves(apply_fn(replace_leaves(params, weights), inputs))
            outputs = [output.astype(jnp.float32) for output in outputs]
            return optax.tree.vdot(outputs, optax.tree.random_like(jax.random.key(0), outputs))

        return at_full_precision(lambda: jax.grad(random_sum)(wanted))

    gradients = differentiate(wanted, params, inputs)

    def matrix(leaf: Leaf, array: Array) -> np.ndarray:
        return np.asarray(leaf.to_matrix(gathered(array)), float)

    readings = [(up, matrix(up, gradients[up.path])) for leaf in ups for up in _as_layers(leaf)]
    found = {}
    for down, host in [(leaf, layer) for leaf in hosts for layer in hosts[leaf]]:
        expected = matrix(down, values[down.path]).mT @ matrix(host, gradients[host.path])
        for up, actual in (reading for reading in readings if reading[1].shape == expected.shape):
            scale = np.vdot(actual, expected) / (np.vdot(expected, expected) or math.inf)
            if np.linalg.norm(actual - scale * expected) < _TOLERANCE * np.linalg.norm(actual):
                found[down.path] = Adapter(host, down, up, float(scale))
    return list(found.values())


def _as_layers(leaf: Leaf) -> Iterator[Leaf]:
    """Yields the ways to read a B as a matrix. In W + A B, tracing does not show which is right."""
    if leaf.input_axes is not None:
        yield leaf
    elif len(leaf.shape) in (2, 3):
        groups = ((0, leaf.shape[0]),) if len(leaf.shape) == 3 else ()
        for axis in range(len(groups), len(leaf.shape)):
            yield Leaf(leaf.path, leaf.shape, Policy.PROJECTED, Role.WEIGHT, (axis,), groups)
