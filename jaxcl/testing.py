"""Chex-style assertions for your own tests. They need concrete arrays, so call them outside jit."""

import sys
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxcl._protection.collect.batch_loop import collect
from jaxcl._protection.inspection.diagnostics import diagnose
from jaxcl._protection.limit.likelihoods import LIKELIHOODS
from jaxcl._protection.limit.predictions import check_logits, read_predictions, with_predictions
from jaxcl._protection.projection.null_rule import NullSpaces
from jaxcl._protection.projection.spaces import Subspaces
from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.padding import MaskFn
from jaxcl._tracing.rewrites import at_full_precision
from jaxcl._tracing.traceable import traceable_model
from jaxcl._utils.checks import check_choice
from jaxcl._utils.devices import replicated
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.selectors import Selector
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError
from jaxcl.subspaces.basis import Complement, Subspace, as_subspace

__all__ = [
    "assert_kl_within",
    "assert_orthogonal",
    "assert_orthonormal",
    "assert_outputs_unchanged",
    "measure_kl",
]


def _assert_small(errors: dict[str, Any], tolerance: float, claim: str) -> None:
    # `not <=` makes NaN fail too.
    if failed := {name: error for name, error in errors.items() if not error <= tolerance}:
        listed = ", ".join(f"{name}: {error:.3g}" for name, error in failed.items())
        raise AssertionError(f"[jaxcl] {claim} by more than {tolerance:g} ({listed}).")


def assert_orthonormal(
    basis: jax.Array | Subspace | Complement | Subspaces, *, atol: float = 1e-5
) -> None:
    """Checks that a basis is orthonormal (UᵀU = I), and that any padding columns are zero.

    Args:
        basis: Columns (..., width, rank), a `Subspace`, or `Subspaces` for all of its layers.
        atol: The largest error allowed in an entry.
    """

    def error(space: jax.Array | Subspace | Complement) -> float:
        space = as_subspace(space) if isinstance(space, Complement) else space
        columns = np.asarray(space.basis if isinstance(space, Subspace) else space, float)
        indices = np.arange(columns.shape[-1])
        rank = np.asarray(space.rank if isinstance(space, Subspace) else len(indices))
        if isinstance(space, Subspace):
            rank = np.where(space.is_closed, columns.any(axis=-2).sum(axis=-1), rank)
        is_real = indices < rank[..., None, None]
        if np.any(rank > len(indices)) or np.any(columns * ~is_real):
            return np.inf
        return np.max(np.abs(columns.mT @ columns - np.eye(len(indices)) * is_real), initial=0)

    spaces = basis.layers if isinstance(basis, Subspaces) else {"basis": basis}
    errors = {name: error(space) for name, space in spaces.items()}
    _assert_small(errors, atol, "A basis deviates from orthonormality")


def assert_orthogonal(
    updates: PyTree, subspaces: Subspaces | NullSpaces, *, rtol: float = 1e-4, free: Selector = None
) -> None:
    """Checks that an update is orthogonal to the protected subspaces, and zero where frozen.

    Args:
        updates: An optimizer's update, or the difference of two sets of parameters.
        subspaces: The protected subspaces, or the null spaces that updates must stay in.
        rtol: The largest fraction of a parameter's update, by norm, in protected directions.
        free: The parameters that are left unprotected, as given to `project_gradients`.
    """
    leaves = diagnose(subspaces, updates=updates, free=free)
    errors = {path: leaf.update_removed for path, leaf in leaves.items()}
    _assert_small(errors, rtol, "An update overlaps the protected subspace")


def assert_outputs_unchanged(
    apply_fn: ApplyFn, old_params: PyTree, new_params: PyTree, inputs: PyTree, *, rtol: float = 1e-4
) -> None:
    """Checks that ‖f(new) − f(old)‖ ≤ rtol ‖f(old)‖ for every output of `apply_fn` on `inputs`.

    The model's products run at full precision, even if it asks for less. An accelerator rounds the
    old and the new weights differently, which would fail the check under exact protection too.
    """

    def outputs(params: PyTree) -> PyTree:
        try:
            traceable, arrays = traceable_model(apply_fn, params)
            return at_full_precision(lambda: traceable(arrays, inputs))
        except Exception:  # JAX cannot trace it. If it has a fault too, that is raised again here.
            with jax.default_matmul_precision("highest"):
                return apply_fn(params, inputs)

    old, new = leaves_by_path(outputs(old_params)), leaves_by_path(outputs(new_params))
    if not any(np.size(output) for output in old.values()):
        raise AssertionError("[jaxcl] apply_fn has no outputs to compare.")

    def change(path: str) -> float:
        before, after = np.asarray(old[path], complex), np.asarray(new[path], complex)
        # A masked logit is −∞ before and after, and the difference would be NaN.
        is_masked = np.isinf(before) & (before == after)
        before, after = before[~is_masked], after[~is_masked]
        distance, size = float(np.linalg.norm(after - before)), float(np.linalg.norm(before))
        return distance and distance / (size or sys.float_info.min)

    _assert_small({path or "output": change(path) for path in old}, rtol, "Old outputs have moved")


def measure_kl(
    apply_fn: ApplyFn,
    old_params: PyTree,
    new_params: PyTree,
    batches: Iterable[PyTree],
    *,
    likelihood: str = "categorical",
    input_mask: MaskFn | None = None,
    per_input: bool = False,
) -> Any:
    """Measures what `jaxcl.predicted_kl` estimates: the mean KL(old ‖ new) of the predictions.

    Args:
        apply_fn: The model in evaluation mode, as for `collect_curvature`.
        old_params: The parameters before the change.
        new_params: Those after it. They may have added adapters or classes.
        batches: An iterable of inputs from an old task, best others than the curvature's.
        likelihood: How the outputs are read, as in `collect_curvature`.
        input_mask: Leaves out the predictions at padding, as in `collect_curvature`.
        per_input: Whether to return each input's own mean, to find those that changed most.

    Returns:
        The divergence in nats for each prediction, which is an example or a token. It is a float,
        or with `per_input` an array (inputs,), which is zero for an input that is all padding.

    Raises:
        InputError: If the outputs are probabilities or hidden states, as `collect_curvature` does.
    """
    check_choice("likelihood", likelihood, LIKELIHOODS)
    predict = with_predictions(apply_fn, likelihood)
    # The two may be different NNX models, such as one with adapters and one without.
    predict_new, new_params = traceable_model(predict, new_params)
    predict, old_params = traceable_model(predict, old_params)

    def measure(new: PyTree, index: int, total: None, old: PyTree, inputs: PyTree) -> Any:
        before = read_predictions(predict, old, inputs, input_mask)
        after = at_full_precision(lambda: predict_new(new, inputs))
        totals, counts = before.divergences(after, likelihood)
        if per_input and (len(totals),) not in {np.shape(x)[:1] for x in jax.tree.leaves(inputs)}:
            raise InputError("per_input needs outputs whose first axis is that of the batch.")
        return replicated((totals, counts, before.evidence[None]))

    results: list[Any] = []
    options: Any = {"input_mask": input_mask, "any_mode": True, "kept": results}
    collect(measure, new_params, predict, old_params, batches, **options)
    totals, counts, evidence = map(np.concatenate, zip(*gathered(results), strict=True))
    check_logits(evidence.sum(axis=0), likelihood)
    return totals / np.maximum(counts, 1) if per_input else float(totals.sum() / counts.sum())


def assert_kl_within(
    apply_fn: ApplyFn,
    old_params: PyTree,
    new_params: PyTree,
    batches: Iterable[PyTree],
    *,
    max_kl: float,
    likelihood: str = "categorical",
    input_mask: MaskFn | None = None,
) -> None:
    """Checks that `measure_kl`, with the same arguments, is at most `max_kl`."""
    kl = measure_kl(
        apply_fn, old_params, new_params, batches, likelihood=likelihood, input_mask=input_mask
    )
    _assert_small({"KL divergence": kl}, max_kl, "Old predictions have moved")
