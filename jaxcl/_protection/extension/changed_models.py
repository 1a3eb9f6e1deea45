"""Carries protection over to a model that has changed since the old tasks, without their data."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jaxcl._protection.collect.batch_loop import trace_batch
from jaxcl._protection.collect.marks import SAME_WEIGHTS, mark_name, mark_weights, marks_of
from jaxcl._protection.extension.carrying import carried_over
from jaxcl._protection.extension.matching import has_grown, match_parameters
from jaxcl._protection.projection.null_rule import NullSpaces, protected_part
from jaxcl._protection.projection.spaces import Subspaces, full_parameters
from jaxcl._tracing.adapters import find_zeros, without_effect
from jaxcl._tracing.dependencies import DATA, input_sources
from jaxcl._tracing.influence import follow_influence
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.model import ApplyFn, TracedModel
from jaxcl._tracing.roles import Role
from jaxcl._tracing.topology import output_layers, read_inputs
from jaxcl._tracing.traceable import traceable_model, with_parameter_arrays
from jaxcl._utils.checks import some_of
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.selectors import Selector, selected
from jaxcl._utils.sharding import gathered, place, sharding_of
from jaxcl.errors import InputError, NoRoomWarning
from jaxcl.subspaces.basis import project_off

Spaces = TypeVar("Spaces", bound=Subspaces | NullSpaces)


_NO_BASIS = (
    "An adapter must read the same input as a layer that was collected in all old tasks and is not "
    "frozen, and its biases must be zero. It must reach the outputs only as x A B, and not also "
    "through a norm of the weight, as DoRA does."
)


class _Changes(NamedTuple):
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


def extend_protection(
    spaces: Spaces, apply_fn: ApplyFn, params: PyTree, inputs: PyTree, *, trainable: Selector = None
) -> tuple[Spaces, PyTree]:
    """Carries protection over to a model with fresh adapters, a larger head or a larger vocabulary.

    An adapter computes (x A) B or x (W + A B), with B zero. Its A takes the basis U of the layer
    that reads x, and starts from A − U Uᵀ A. Then x A = 0 for old inputs, and B is free. It may
    have been added before or after collecting. A head, bias or embedding may have grown at the end
    of its output axis: the old entries keep their policy, and the new ones are free. A new head is
    free, and a weight that has moved to another path is matched where that is unambiguous.

    Args:
        spaces: The old tasks' subspaces or null spaces.
        apply_fn: The new model, as in `collect_moments`.
        params: Its parameters. Those that old tasks use must still have their old values.
        inputs: Any batch for it. Only its shapes are used.
        trainable: The parameters that will be trained, as globs or an optax-style mask. The others
            are frozen, cost no memory, and may be left out of the optimizer's tree.

    Returns:
        Spaces of the same type for the new model, and the parameters from which to start training.
        They give the same outputs as `params`, which are left as they are.

    Raises:
        InputError: If the model has changed in any other way, which would change old outputs.
    """
    protected = protected_part("spaces", spaces)
    traceable, arrays = traceable_model(apply_fn, params)
    model, values = trace_batch(traceable, arrays, inputs), leaves_by_path(arrays)
    old = match_parameters(protected.layout, {path: v.shape for path, v in values.items()})
    changes = _find_changes(model, arrays, old, protected)
    paths = values.keys() if trainable is None else selected("trainable", trainable, arrays)
    if stuck := sorted(changes.stuck.intersection(paths)):
        raise InputError(f"The fresh adapters {some_of(stuck)} cannot be trained. {_NO_BASIS}")
    heads = output_layers(model, through_sums=False)
    leaves = [_new_leaf(use, old.get(use.path), changes, heads) for use in model.layout.leaves]
    origins = {path: leaf.path for path, leaf in (old | changes.input_factors).items()}

    whole = carried_over(protected, Layout(tuple(leaves)), origins)
    starts = _project_all(whole, {path: values[path] for path in changes.input_factors})
    starts = {path: place(start, sharding_of(values[path])) for path, start in starts.items()}
    if full := [path for path in full_parameters(whole) if path in starts]:
        NoRoomWarning.emit(
            f"The old tasks use every input direction of {some_of(full)}, so these adapters cannot "
            "learn. A lower energy would leave them room, but lets old outputs move more."
        )
    layout = whole.freezing(values.keys() - paths, Role.NOT_TRAINABLE).layout
    params = with_parameter_arrays(params, replace_leaves(arrays, starts))
    # Merging a trained adapter into its layer changes the weights, but not the layers' inputs.
    factors = [old[path] for path in changes.output_factors & old.keys()]
    if not any(leaf.policy and leaf.role != Role.ZERO_FACTOR for leaf in factors):
        _check_same_weights(protected, old, values)
    marks = mark_weights(model, replace_leaves(arrays, starts))
    return carried_over(spaces, layout, origins, marks=marks), params


def _check_same_weights(
    protected: Subspaces, old: Mapping[str, Leaf], values: Mapping[str, Array]
) -> None:
    """Raises if protected directions have moved. The optimizer may see only the adapters."""
    for path, leaf in old.items() if protected.task_count else ():
        mark = (protected.marks or {}).get(name := mark_name(leaf))
        if mark is None or leaf.policy == Policy.FREE or leaf.shape != values[path].shape:
            continue
        change = marks_of([leaf], {leaf.path: values[path]})[name] - mark
        if leaf.input_axes is not None:
            change -= project_off(gathered(protected.layers[leaf.path]), change)
        elif leaf.table_rows:
            change *= protected.lookups[leaf.path][:, None]
        if np.linalg.norm(change) > SAME_WEIGHTS * np.linalg.norm(mark):
            raise InputError(
                f"The parameters differ from those at which the old task was collected, as in "
                f"{path!r}. Collect with these, or accept that with spaces.replace(marks=None)."
            )


@jax.jit
def _project_all(subspaces: Subspaces, weights: dict[str, Array]) -> dict[str, Array]:
    leaves = subspaces.layout.by_path
    return {path: subspaces.project(leaves[path], weight) for path, weight in weights.items()}


def _find_changes(
    model: TracedModel, params: PyTree, old: Mapping[str, Leaf], protected: Subspaces
) -> _Changes:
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
    donors = {path: _find_donor(path, reads, old, protected) for path in candidates}
    input_factors = {path: donor for path, donor in donors.items() if donor}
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
    return _Changes(
        input_factors, unreached & (new | zeros.switches), zero_biases, fresh - unreached
    )


def _find_donor(
    path: str, reads: Mapping[str, set[Hashable]], old: Mapping[str, Leaf], protected: Subspaces
) -> Leaf | None:
    """Returns the old layer or table whose protection covers all old inputs of an adapter's A."""
    readers = {
        other: leaf
        for other, leaf in old.items()
        if leaf.policy != Policy.FREE and reads[path] <= reads.get(other, set())
    }
    donors = [leaf for leaf in readers.values() if leaf.policy == Policy.PROJECTED]

    def protection(leaf: Leaf) -> np.ndarray:
        space = protected.layers.get(leaf.path)
        return np.asarray(protected.lookups[leaf.path] if space is None else space.basis)

    if complete := [leaf for leaf in donors if not leaf.is_partial]:
        return max(
            complete, key=lambda leaf: np.sum(getattr(protected.layers.get(leaf.path), "rank", 0))
        )
    # Otherwise it is unknown which of the readers the adapter is added to, so they must all agree.
    are_known = bool(readers.keys() - {path}) and len(donors) == len(readers)
    are_equal = all(np.array_equal(protection(donors[0]), protection(x)) for x in donors[1:])
    return donors[0] if are_known and are_equal else None


def _new_leaf(use: Leaf, old: Leaf | None, changes: _Changes, heads: Collection[str]) -> Leaf:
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
