"""Chex-style assertions for your own tests. They need concrete arrays, so call them outside jit."""

import sys
from typing import Any

import jax
import numpy as np

from jaxcl._protection.diagnostics import diagnose
from jaxcl._protection.null_rule import NullSpaces
from jaxcl._protection.policies import Selector
from jaxcl._protection.protected_spaces import Subspaces
from jaxcl._tracing.model import ApplyFn
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.subspaces.basis import Subspace

__all__ = ["assert_orthogonal", "assert_orthonormal", "assert_outputs_unchanged"]


def _assert_small(errors: dict[str, Any], tolerance: float, claim: str) -> None:
    # `not <=` makes NaN fail too.
    if failed := {name: error for name, error in errors.items() if not error <= tolerance}:
        listed = ", ".join(f"{name}: {error:.3g}" for name, error in failed.items())
        raise AssertionError(f"[jaxcl] {claim} by more than {tolerance:g} ({listed}).")


def assert_orthonormal(basis: jax.Array | Subspace | Subspaces, *, atol: float = 1e-5) -> None:
    """Checks that a basis is orthonormal (UᵀU = I), and that any padding columns are zero.

    Args:
        basis: Columns (..., width, rank), a `Subspace`, or `Subspaces` for all of its layers.
        atol: The largest error allowed in an entry.
    """

    def error(space: jax.Array | Subspace) -> float:
        columns = np.asarray(space.basis if isinstance(space, Subspace) else space, float)
        indices = np.arange(columns.shape[-1])
        rank = np.asarray(space.rank if isinstance(space, Subspace) else len(indices))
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

    The model runs at full float32 precision. An accelerator's default precision rounds the old and
    the new weights differently, which would fail the check even if the protection were exact.
    """
    with jax.default_matmul_precision("highest"):
        old, new = (leaves_by_path(apply_fn(params, inputs)) for params in (old_params, new_params))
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
