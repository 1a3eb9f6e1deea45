"""Applies gates to the hidden units of a chain of layers, without editing the model.

A gate on a unit's output is a factor on the weights that read it. That is so after any activation,
pooling or batch norm, as long as nothing else reads the unit.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxcl._tracing.layout import Policy
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.errors import InputError
from jaxcl.methods.base import Task
from jaxcl.methods.task_statistics import task_layout


class Link(NamedTuple):
    """One hidden layer of the chain, and the layer that reads it.

    Attributes:
        layer: The path of its weights.
        units: The number of its outputs, which lie along their `output_axes`.
        output_axes: Those axes.
        vectors: The paths of its bias and norm layer.
        reader: The path of the next layer or the head.
        input_axes: The reader's axes over which the units repeat, as those of flattened pixels do.
    """

    layer: str
    units: int
    output_axes: tuple[int, ...]
    vectors: tuple[str, ...]
    reader: str
    input_axes: tuple[int, ...]


def _spread(values: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """Repeats values over some axes, so that they broadcast to `shape`."""
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return jnp.tile(values, math.prod(sizes) // len(values)).reshape(sizes)


def apply_gates(chain: Sequence[Link], gates: Mapping[str, Array], params: PyTree) -> PyTree:
    """Returns the parameters with the gates {layer: (units,)} multiplied in."""
    leaves = leaves_by_path(params)
    for link in chain:
        weights = leaves[link.reader]
        gate = _spread(gates[link.layer], weights.shape, link.input_axes)
        leaves[link.reader] = weights * gate.astype(weights.dtype)
    return replace_leaves(params, leaves)


def update_masks(
    chain: Sequence[Link], used: Mapping[str, Array], params: PyTree
) -> dict[str, Array]:
    """Computes 1 − min(ā_out, ā_in) for the chain's parameters. Inputs and outputs have ā = 1."""
    leaves, usage = leaves_by_path(params), dict[str, Array]()
    for link in chain:
        gate = used[link.layer]
        outputs = _spread(gate, leaves[link.layer].shape, link.output_axes)
        usage[link.layer] = jnp.minimum(usage.get(link.layer, 1), outputs)
        usage[link.reader] = _spread(gate, leaves[link.reader].shape, link.input_axes)
        usage |= dict.fromkeys(link.vectors, gate)
    return {path: 1 - share for path, share in usage.items()}


def find_chain(params: PyTree, task: Task) -> tuple[Link, ...]:
    """Finds the model's hidden layers, in order.

    Raises:
        InputError: If closing a unit's gate would not cut it off from the outputs.
    """
    leaves, statistics = task_layout(params, task).leaves, task.statistics_paths(params)
    places = [i for i, leaf in enumerate(leaves) if leaf.input_axes is not None]
    # The heads are a table of matrices, one for each task, which is read after the last layer.
    tables = [i for i, leaf in enumerate(leaves) if leaf.lookup_axis == 0 and len(leaf.shape) == 3]
    heads = [i for i in tables if i > max(places, default=0)]
    chain = []
    for start, end in itertools.pairwise(places + heads[:1]):
        layer, reader = leaves[start], leaves[end]
        input_axes = (1,) if reader.input_axes is None else reader.input_axes
        if (
            layer.stack
            or reader.stack
            or math.prod(reader.shape[a] for a in input_axes) % layer.outputs
        ):
            raise _no_chain(f"{reader.path!r} does not read the units of {layer.path!r}")
        vectors = tuple(
            leaf.path
            for leaf in leaves[start:end]
            if (leaf.policy, leaf.shape) == (Policy.FROZEN, (layer.outputs,))
            and leaf.path not in statistics
        )
        output_axes = tuple(a for a in range(len(layer.shape)) if a not in (layer.input_axes or ()))
        chain.append(Link(layer.path, layer.outputs, output_axes, vectors, reader.path, input_axes))
    if not chain:
        raise _no_chain("this model has no hidden layer")
    if not _leak(tuple(chain), params, task.take(np.arange(8) % task.size)) <= 1e-3:
        raise _no_chain("here a closed unit still reaches the outputs")
    return tuple(chain)


def _no_chain(cause: str) -> InputError:
    return InputError(
        f"hat needs a plain chain of layers, but {cause}. It cannot serve residual connections, "
        "layer norm, grouped layers, or images that are flattened with their channels first."
    )


@functools.partial(jax.jit, static_argnames="chain")
def _leak(chain: tuple[Link, ...], params: PyTree, batch: Task) -> Array:
    """Measures the outputs' relative change when free weights move, with half the gates shut."""
    keys, leaves = map(jax.random.key, itertools.count()), leaves_by_path(params)
    halves = {link.layer: 1 - jnp.arange(link.units) % 2.0 for link in chain}
    gates = {path: jax.random.permutation(next(keys), half) for path, half in halves.items()}
    masks = update_masks(chain, gates, params)

    def noise(path: str) -> Array:
        return jax.random.normal(next(keys), leaves[path].shape)

    # A head that starts at zero would hide any leak.
    start = {path: jnp.where(leaves[path] == 0, 0.1 * noise(path), leaves[path]) for path in masks}
    moved = {path: start[path] + masks[path] * noise(path) for path in masks}

    def outputs(changed: dict[str, Array]) -> Array:
        tree = optax.tree.cast_like(replace_leaves(params, changed), params)
        return ravel_pytree(batch.apply_fn(apply_gates(chain, gates, tree), batch.inputs))[0]

    before, after = outputs(start), outputs(moved)
    # Each output is its own measure, since a class may be masked out by a huge logit.
    return jnp.max(jnp.abs(after - before) / (jnp.abs(before) + 1e-2))
