"""Carries a curvature over to a model with fresh adapters, more outputs or a larger vocabulary."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.collect.batch_loop import trace_batch
from jaxcl._protection.extension.changes import find_changes, new_leaves
from jaxcl._protection.extension.hosts import find_adapters
from jaxcl._protection.extension.matching import match_parameters
from jaxcl._protection.limit.adapters import Adapter
from jaxcl._protection.limit.curvature import Curvature, checksum, diagonal_paths
from jaxcl._protection.limit.likelihoods import missing_curvature
from jaxcl._tracing.adapters import find_zeros
from jaxcl._tracing.batches import BatchConverter
from jaxcl._tracing.layer_inputs import read_layer_inputs
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.model import ApplyFn, TracedModel
from jaxcl._tracing.roles import Role
from jaxcl._tracing.topology import output_layers
from jaxcl._tracing.traceable import traceable_model
from jaxcl._utils.checks import some_of
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.selectors import Selector, selected
from jaxcl.errors import InputError
from jaxcl.subspaces.kronecker import Kronecker, with_equal_outputs
from jaxcl.subspaces.moments import zero_moment

# The eigenvectors that are kept of the inputs of a tied embedding that has grown.
_TIED_RANK = 64


def extend_curvature(
    curvature: Curvature, apply_fn: ApplyFn, params: PyTree, inputs: PyTree, trainable: Selector
) -> Curvature:
    """Does for a curvature what `extend_protection` describes."""
    apply_fn, params = traceable_model(apply_fn, params)
    model, values = trace_batch(apply_fn, params, inputs), leaves_by_path(params)
    inputs, uses = BatchConverter(apply_fn, params)(inputs), model.layout.by_path
    curvature = curvature.settled(curvature.reference)
    old = match_parameters(curvature.layout, {path: v.shape for path, v in values.items()})
    _check_same_weights(curvature, old, values)
    layers = [p for p, x in old.items() if x.input_axes and not np.any(curvature.blind[x.path])]
    adapters: list[Adapter] = []

    def find_hosts(paths: set[str], reads: Mapping[str, set[Hashable]]) -> dict[str, Leaf]:
        hosts = {
            uses[down]: [uses[p] for p in layers if p not in paths and reads[down] == reads.get(p)]
            for down in sorted(paths & model.layout.layers.keys())
        }
        ups = [uses[path] for path in sorted(find_zeros(model, params).switches)]
        adapters.extend(find_adapters(apply_fn, params, inputs, hosts, ups))
        return {adapter.down.path: old[adapter.host.path] for adapter in adapters}

    changes = find_changes(model, params, old, find_hosts)
    trained = values.keys() if trainable is None else selected("trainable", trainable, params)
    hosts = {adapter.host.path for adapter in adapters}
    factors = {leaf.path for adapter in adapters for leaf in (adapter.down, adapter.up)}

    is_softmax = curvature.likelihood not in ("bernoulli", "gaussian")

    def with_policy(leaf: Leaf) -> Leaf:
        if leaf.path in hosts or (leaf.path not in trained and leaf.policy != Policy.FREE):
            return leaf.frozen(Role.ADAPTED if leaf.path in hosts else Role.NOT_TRAINABLE)
        if leaf.path in factors:
            return Leaf(leaf.path, leaf.shape, Policy.PROJECTED, Role.LIMITED_FACTOR)
        if leaf.role == Role.OUTPUT_FACTOR:  # Its A keeps responding to old inputs.
            return leaf.frozen(Role.BLIND)
        if leaf.role == Role.TIED and leaf.old_shape:
            return uses[leaf.path]
        # Only outside a softmax do new outputs leave the old predictions as they are.
        is_apart = leaf.input_axes and not is_softmax
        return leaf if is_apart else dataclasses.replace(leaf, old_shape=None)

    layout = Layout(tuple(map(with_policy, new_leaves(model, old, changes, trained))))
    if is_softmax:
        _check_no_joined_head(model, layout)
    fishers = {
        path: _grown(curvature.layers[old[path].path], old[path], uses[path].shape)
        if old[path].path in curvature.layers
        else _tied_fisher(curvature, apply_fn, params, inputs, path)
        for path in (*layout.layers, *sorted(hosts))
    }

    diagonals = {path: curvature.diagonals[old[path].path] for path in diagonal_paths(layout)}
    lookups = {}
    for path, leaf in layout.tables.items():
        all_rows = jnp.ones(old[path].shape[leaf.lookup_axis or 0], bool)
        read = curvature.lookups.get(old[path].path, all_rows)
        lookups[path] = _padded(read, (leaf.table_rows,), False)
    used = [leaf.path for leaf in layout.leaves if leaf.policy != Policy.FREE]
    left_out = {path for path in old if old[path].path in curvature.checksums}
    no, blind = jnp.asarray(False), {p: curvature.blind.get(x.path) for p, x in old.items()}
    return curvature.replace(
        layers=fishers,
        diagonals={p: _padded(x, uses[p].shape, jnp.mean(x)) for p, x in diagonals.items()},
        blind={p: no if blind.get(p) is None else blind[p] for p in (*fishers, *diagonals)}
        | dict.fromkeys(factors, no),
        lookups=lookups,
        reference={
            path: curvature.reference[old[path].path]
            if path in old and old[path].policy and old[path].shape == uses[path].shape
            else jnp.copy(values[path])
            for path in used
            if path not in left_out and jnp.issubdtype(values[path].dtype, jnp.inexact)
        },
        checksums={path: checksum(values[path]) for path in left_out},
        layout=layout,
        adapters=tuple(adapters),
    )


def _check_same_weights(
    curvature: Curvature, old: Mapping[str, Leaf], values: Mapping[str, Array]
) -> None:
    known = curvature.checksums | {p: checksum(x) for p, x in curvature.reference.items()}
    if paths := [
        path
        for path, leaf in old.items()
        if leaf.path in known
        and checksum(values[path][tuple(map(slice, leaf.shape))]) != known[leaf.path]
    ]:
        raise InputError(
            f"The parameters {some_of(paths)} differ from those at which the curvature was "
            "collected. Change the model first, and train it afterwards."
        )


def _check_no_joined_head(model: TracedModel, layout: Layout) -> None:
    for slot in model.program.outputs:
        program = dataclasses.replace(model.program, outputs=(slot,))
        heads = output_layers(dataclasses.replace(model, program=program))
        new = [path for path in heads if layout.by_path[path].policy == Policy.FREE]
        if 0 < len(new) < len(heads):
            raise InputError(
                f"The new head {some_of(new)} shares an output with an old one, so its logits "
                "could overtake the others. Widen the old head's matrix, or return the two apart."
            )


def _padded(array: Array, shape: tuple[int, ...], value: Array | float) -> Array:
    margins = [(0, new - size) for new, size in zip(shape, array.shape, strict=True)]
    return jnp.pad(array, margins, constant_values=value)


def _grown(fisher: Kronecker, old: Leaf, shape: tuple[int, ...]) -> Kronecker:
    """Returns a layer's Fisher matrix for more outputs."""
    if old.shape == shape:
        return fisher
    is_old = dataclasses.replace(old, shape=shape).to_matrix(
        _padded(jnp.ones(old.shape), shape, 0.0)
    )
    columns = np.asarray(is_old).reshape(-1, is_old.shape[-1])[0] > 0
    return old.over_groups(functools.partial(Kronecker.grown, is_old=columns))(fisher)


def _tied_fisher(
    curvature: Curvature, apply_fn: ApplyFn, params: PyTree, inputs: PyTree, path: str
) -> Kronecker:
    """Returns a Fisher matrix that limits the logits of a tied embedding's new rows.

    Its old rows are frozen, so none was collected. The hidden states on `inputs` stand in for the
    old ones, and all rows count alike, so that a projection of the new ones leaves the others be.
    """

    @jax.jit
    def measure(params: PyTree, inputs: PyTree) -> Kronecker:
        batch = read_layer_inputs(apply_fn, params, inputs, layers=path)
        leaf = batch.model.layout.by_path[path]
        zero = zero_moment(leaf.width, 4 * _TIED_RANK)
        moment = batch.fold(path, lambda total, rows, _: total.add(rows), zero)
        value = 1 / leaf.outputs + missing_curvature(leaf.outputs, curvature.depth)
        return with_equal_outputs(moment, leaf.outputs, value, rank=_TIED_RANK)

    return measure(params, inputs)
