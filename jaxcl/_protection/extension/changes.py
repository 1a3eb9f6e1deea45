"""Finds the adapters and the growth of a changed model, and refuses any other change."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

from jaxcl._protection.extension.matching import has_grown
from jaxcl._tracing.adapters import find_zeros, without_effect
from jaxcl._tracing.dependencies import DATA, input_sources
from jaxcl._tracing.influence import follow_influence
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.model import TracedModel
from jaxcl._tracing.roles import Role
from jaxcl._tracing.topology import output_layers, read_inputs
from jaxcl._utils.checks import some_of
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.errors import InputError

# (the parameters that may be an adapter's A, `read_inputs`) -> {an A: the old layer that covers it}
FindDonors = Callable[[set[str], Mapping[str, set[Hashable]]], dict[str, Leaf]]

_NO_BASIS = (
    "An adapter must read the same input as a layer that was collected in all old tasks and is not "
    "frozen, and its biases must be zero. It must reach the outputs only as x A B, and not also "
    "through a norm of the weight, as DoRA does. To extend a curvature, it must also add to that "
    "layer's whole result, and the inputs must be a real batch."
)


class Changes(NamedTuple):
    """The roles of the parameters that get a new policy.

    Attributes:
        input_factors: {an adapter's A: the old leaf of the layer whose protection it takes}.
        output_factors: The parameters that old inputs no longer reach once A is projected.
        zero_biases: New biases that must stay zero.
        stuck: The old output factors that are zero, but whose A has no basis to take.
    """

    input_factors: dict[str, Leaf]
    output_factors: set[str]
    zero_biases: set[str]
    stuck: set[str]


def find_changes(
    model: TracedModel, params: PyTree, old: Mapping[str, Leaf], find_donors: FindDonors
) -> Changes:
    """Finds the adapters, and raises if any other new parameter would change old outputs."""
    paths, zeros, reads = (
        list(leaves_by_path(params)),
        find_zeros(model, params),
        read_inputs(model),
    )
    used = {
        path
        for path, leaf in old.items()
        if leaf.policy != Policy.FREE or leaf.role == Role.OUTPUT_FACTOR
    }
    new = set(paths) - used
    # A new zero layer, such as a head, must not make the old layers below it look idle.
    idle = without_effect(model, params, zeros.switches) & new
    idle |= without_effect(model, params, zeros.switches & used) - zeros.switches

    # Where A B is not only applied to data, as in DoRA's norm, A's input is B itself.
    multiplied_out = {
        path
        for path, sources in input_sources(model, paths)
        if DATA not in sources and sources & zeros.switches
    }
    candidates = idle & reads.keys() - multiplied_out
    input_factors = find_donors(candidates, reads)
    # An old head that `apply_fn` leaves out may read any activation.
    is_strict = any(model.layout.by_path[path].policy == Policy.FREE for path in used)

    def disruptive(held: Collection[str]) -> set[str]:
        influence = follow_influence(model.program, paths, zeros=held, new=new)
        return influence.disruptive | (influence.before_heads if is_strict else set())

    old_biases = zeros.biases & used
    zero_biases = zeros.biases & disruptive({*input_factors, *old_biases})
    held = {*input_factors, *old_biases, *zero_biases}
    # A parameter that was there, but that no old task used, is known not to affect them.
    if harmful := sorted(disruptive(held) - old.keys()):
        cause = (
            _NO_BASIS
            if (idle - zeros.switches).intersection(harmful)
            else "An adapter must start with a zero output factor. A parameter that only new tasks "
            "use must be in the tree already when the old ones are collected. If it belongs to a "
            "new head, let apply_fn return the old heads' outputs too."
        )
        if model.program.find("random_bits"):
            cause = "apply_fn draws random numbers. Switch dropout off, in the adapters too."
        raise InputError(
            f"The new parameters {some_of(harmful)} would change the old tasks' outputs. {cause}"
        )
    unreached = without_effect(model, params, held) - held
    fresh = zeros.switches & used & without_effect(model, params, held | idle) - idle
    return Changes(
        input_factors, unreached & (new | zeros.switches), zero_biases, fresh - unreached
    )


def new_leaves(
    model: TracedModel, old: Mapping[str, Leaf], changes: Changes, trainable: Collection[str]
) -> list[Leaf]:
    """Returns the policies of the new model, and raises for a `trainable` adapter that is stuck."""
    if stuck := sorted(changes.stuck.intersection(trainable)):
        raise InputError(f"The fresh adapters {some_of(stuck)} cannot be trained. {_NO_BASIS}")
    heads = output_layers(model, through_sums=False)
    return [_new_leaf(use, old.get(use.path), changes, heads) for use in model.layout.leaves]


def _new_leaf(use: Leaf, old: Leaf | None, changes: Changes, heads: Collection[str]) -> Leaf:
    """Returns a parameter's policy, given how the new model uses it and how old tasks did."""
    if donor := changes.input_factors.get(use.path):
        return use.in_role(Role.INPUT_FACTOR, is_partial=donor.is_partial)
    if use.path in changes.output_factors:
        return Leaf(use.path, use.shape, Policy.FREE, Role.OUTPUT_FACTOR)
    if use.path in changes.zero_biases:
        return use.frozen(Role.NEW_BIAS)
    if old is None or old.policy == Policy.FREE:
        return Leaf(use.path, use.shape, Policy.FREE, old.role if old else Role.NEW)
    _check_compatible(old, use, is_head=use.path in heads)
    is_table = old.lookup_axis is not None and old.input_axes is None  # Its new rows are unread.
    old_shape = None if old.shape == use.shape or is_table else old.shape
    return dataclasses.replace(
        old, path=use.path, shape=use.shape, old_shape=old.old_shape or old_shape
    )


def _check_compatible(old: Leaf, use: Leaf, *, is_head: bool) -> None:
    """Raises unless a parameter is read as before, and has grown only by outputs or table rows."""
    if old.input_axes and use.input_axes and old.input_axes != use.input_axes:
        raise InputError(f"Parameter {use.path!r} is now read along other axes than by old tasks.")
    if old.shape == use.shape:
        return
    read = old if use.policy == Policy.FREE else use
    growable = set(range(len(old.shape))) if read.role == Role.BIAS else set()
    if read.input_axes is not None and (is_head or use.policy == Policy.FREE):
        growable = set(range(len(old.shape))) - {*read.input_axes, *dict(read.group_axes)}
    elif read.lookup_axis is not None:
        growable = {read.lookup_axis}
    if not has_grown(old.shape, use.shape) or any(
        size != use.shape[axis] for axis, size in enumerate(old.shape) if axis not in growable
    ):
        raise InputError(
            f"Parameter {use.path!r} has gone from {old.shape} to {use.shape}, which would change "
            "the old tasks' outputs. Only a head's outputs, their biases and an embedding's rows "
            f"can grow, and this one {read.reason}."
        )
