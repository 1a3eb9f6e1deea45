"""Carries protection over to a model that has changed since the old tasks, without their data."""

from collections.abc import Hashable, Mapping
from typing import TypeVar, cast

import jax
import numpy as np
from jax import Array

from jaxcl._protection.collect.batch_loop import trace_batch
from jaxcl._protection.collect.marks import SAME_WEIGHTS, mark_name, mark_weights, marks_of
from jaxcl._protection.extension.carrying import carried_over
from jaxcl._protection.extension.changes import find_changes, new_leaves
from jaxcl._protection.extension.curvatures import extend_curvature
from jaxcl._protection.extension.matching import match_parameters
from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.projection.null_rule import NullSpaces, protected_part
from jaxcl._protection.projection.spaces import Subspaces, full_parameters
from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.roles import Role
from jaxcl._tracing.traceable import parameter_arrays, traceable_model, with_parameter_arrays
from jaxcl._utils.checks import some_of
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.selectors import Selector, selected
from jaxcl._utils.sharding import gathered, place, sharding_of
from jaxcl.errors import InputError, NoRoomWarning
from jaxcl.subspaces.basis import project_off

Spaces = TypeVar("Spaces", bound=Subspaces | NullSpaces | Curvature)


def extend_protection(
    spaces: Spaces, apply_fn: ApplyFn, params: PyTree, inputs: PyTree, *, trainable: Selector = None
) -> tuple[Spaces, PyTree]:
    """Carries protection over to a model with fresh adapters, a larger head or a larger vocabulary.

    An adapter computes (x A) B or x (W + A B), with B zero. Its A takes the basis U of the layer
    that reads x, and starts from A − U Uᵀ A. Then x A = 0 for old inputs, and B is free. It may
    have been added before or after collecting. A head, bias or embedding may have grown at the end
    of its output axis: the old entries keep their policy, and the new ones are free. A new head is
    free, and a weight that has moved to another path is matched where that is unambiguous.

    With a curvature, the layer to which an adapter adds is frozen, and the product A B is limited
    as a change of that layer would be. The new classes of a softmax are limited too, since they
    compete with the old ones.

    Args:
        spaces: The old tasks' subspaces, null spaces or curvature.
        apply_fn: The new model, as in `collect_moments`.
        params: Its parameters. Those that old tasks use must still have their old values.
        inputs: Any batch for it, such as the new task's. Subspaces use only its shapes.
        trainable: The parameters that will be trained, as globs or an optax-style mask. The others
            are frozen, cost no memory, and may be left out of the optimizer's tree.

    Returns:
        Spaces of the same type for the new model, and the parameters from which to start training.
        They give the same outputs as `params`, which are left as they are.

    Raises:
        InputError: If the model has changed in any other way, which would change old outputs.
    """
    if isinstance(spaces, Curvature):
        start = with_parameter_arrays(params, parameter_arrays(params))
        return cast(Spaces, extend_curvature(spaces, apply_fn, params, inputs, trainable)), start
    protected = protected_part("spaces", spaces)
    traceable, arrays = traceable_model(apply_fn, params)
    model, values = trace_batch(traceable, arrays, inputs), leaves_by_path(arrays)
    old = match_parameters(protected.layout, {path: v.shape for path, v in values.items()})

    def find_donors(paths: set[str], reads: Mapping[str, set[Hashable]]) -> dict[str, Leaf]:
        return {p: donor for p in paths if (donor := _find_donor(p, reads, old, protected))}

    changes = find_changes(model, arrays, old, find_donors)
    paths = values.keys() if trainable is None else selected("trainable", trainable, arrays)
    leaves = new_leaves(model, old, changes, paths)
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
