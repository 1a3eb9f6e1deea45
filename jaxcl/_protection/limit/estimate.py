"""Predicts the KL divergence of changed parameters, and projects them back within a limit on it."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.limit.curvature import Curvature, checksum
from jaxcl._protection.overrides import resolve_policies
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.traceable import parameter_arrays, traceable_model
from jaxcl._utils.checks import check_interval, check_type, some_of
from jaxcl._utils.eager import eager_check, is_traced
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.selectors import Selector
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.errors import InputError
from jaxcl.subspaces.ellipsoid import kept_fractions, quadratic_form
from jaxcl.subspaces.kronecker import Coordinates, Kronecker, scale_change, split_change


def check_max_kl(max_kl: Array | float) -> None:
    """Raises unless the limit is a positive number. A traced limit cannot be checked."""
    if not is_traced(max_kl):
        check_interval("max_kl", max_kl, "(0, inf)")


def _split(leaf: Leaf, fisher: Kronecker, change: Array) -> Coordinates:
    return leaf.over_groups(split_change)(fisher, leaf.to_matrix(change))


def _scale(leaf: Leaf, fisher: Kronecker, change: Array, *parts: PyTree) -> Array:
    return leaf.from_matrix(leaf.over_groups(scale_change)(fisher, leaf.to_matrix(change), *parts))


def _spectrum(
    curvature: Curvature, changes: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, Array], dict[str, Coordinates]]:
    """Returns the eigenvalues of ½ L F, the changes' energy along each, and the layers' parts."""
    leaves = curvature.layout.layers
    eigenvalues, energies, parts = {}, {}, {}
    for path, change in changes.items():
        if path in curvature.diagonals:
            eigenvalues[path], energies[path] = curvature.diagonals[path], jnp.square(change)
        elif fisher := curvature.layers.get(path):
            parts[path] = with_auto_axes(functools.partial(_split, leaves[path]), fisher, change)
            eigenvalues[path] = leaves[path].over_groups(Kronecker.eigenvalues)(fisher)
            energies[path] = parts[path].energies
    scale = curvature.depth.astype(jnp.float32) / 2
    return {path: scale * values for path, values in eigenvalues.items()}, energies, parts


@jax.jit
def excess(
    curvature: Curvature, changes: Mapping[str, Array], max_kl: Array | float
) -> dict[str, Array]:
    """Returns what to subtract from float32 changes {path: θ − θ*} to bring them within the limit.

    It is exactly zero for changes that are within it. Tables are left out, since they have none.
    """
    eigenvalues, energies, parts = _spectrum(curvature, changes)
    # A traced limit that is not positive cannot raise, so it gives NaN.
    bound = jnp.where(max_kl > 0, max_kl, jnp.nan).astype(jnp.float32)
    removed, leaves = {}, curvature.layout.layers
    for path, kept in kept_fractions(eigenvalues, energies, bound).items():
        if path in parts:
            arguments = curvature.layers[path], changes[path], parts[path], 1 - kept
            scale = functools.partial(_scale, leaves[path])
            removed[path] = with_auto_axes(scale, *arguments, like=changes[path])
        else:
            removed[path] = (1 - kept) * changes[path]
    return removed


def protected_leaves(
    curvature: Curvature, tree: PyTree, *, free: Selector, frozen: Selector = None
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns the floating-point leaves of a tree that are limited, and those that are frozen."""
    try:
        policies = resolve_policies(curvature.layout, tree, free=free, frozen=frozen)
    except ValueError as error:
        error.add_note(
            "A curvature cannot be extended to another model. Add any adapter before the first "
            "collect_curvature, and select the layers that will train with its layers=."
        )
        raise
    leaves = leaves_by_path(tree)
    leaves = {p: x for p, x in leaves.items() if jnp.issubdtype(jnp.result_type(x), jnp.inexact)}
    limited, fixed = (
        {path: leaf for path, leaf in leaves.items() if policies[path] == policy}
        for policy in (Policy.PROJECTED, Policy.FROZEN)
    )
    return limited, fixed


def changes_from(curvature: Curvature, values: Mapping[str, Array]) -> dict[str, Array]:
    """Returns θ − θ* in float32."""
    reference = curvature.reference
    return {p: values[p].astype(jnp.float32) - reference[p].astype(jnp.float32) for p in values}


@jax.jit
def frozen_changes(
    curvature: Curvature, limited: Mapping[str, Array], frozen: Mapping[str, Array]
) -> dict[str, Array]:
    """Returns for each parameter whether any frozen entry of it differs from the reference."""
    reference, leaves = curvature.reference, curvature.layout.by_path
    changed = {
        path: jnp.any(curvature.is_frozen(leaves[path]) & (value != reference[path]))
        for path, value in limited.items()
    }
    for path, value in frozen.items():
        if path in reference:
            changed[path] = jnp.any(value != reference[path])
        elif path in curvature.checksums:
            changed[path] = checksum(value) != curvature.checksums[path]
    return changed


@jax.jit
def _predict(
    curvature: Curvature, limited: Mapping[str, Array], frozen: Mapping[str, Array]
) -> Array:
    eigenvalues, energies, _ = _spectrum(curvature, changes_from(curvature, limited))
    is_unbounded = jnp.any(jnp.array([*frozen_changes(curvature, limited, frozen).values()]))
    return quadratic_form(eigenvalues, energies) + jnp.where(is_unbounded, jnp.inf, 0)


def predicted_kl(curvature: Curvature, params: PyTree, *, free: Selector = None) -> Array:
    """Estimates the KL divergence from the old predictions to those of `params`, with no data.

    The estimate is L · ½ Σₗ ΔWₗᵀ Fₗ ΔWₗ, in nats for each prediction, summed over the old tasks.
    The number of layers L allows for their effects adding up, since ‖Σ vₗ‖² ≤ L Σ ‖vₗ‖².

    Args:
        curvature: From `collect_curvature`.
        params: Later parameters of the same model.
        free: Parameters whose change is ignored: globs on "/"-joined paths, or an optax-style mask.

    Returns:
        A float32 scalar. It is infinite if a frozen parameter has changed, because the curvature
        says nothing about that.
    """
    check_type("curvature", curvature, Curvature, "collect_curvature")
    return _predict(curvature, *protected_leaves(curvature, parameter_arrays(params), free=free))


@jax.jit
def _project(
    curvature: Curvature, limited: Mapping[str, Array], is_beyond_repair: Array, max_kl: Array
) -> dict[str, Array]:
    leaves = curvature.layout.by_path
    values = {
        path: jnp.where(curvature.is_frozen(leaves[path]), curvature.reference[path], value)
        for path, value in limited.items()
    }
    removed = excess(curvature, changes_from(curvature, values), max_kl)
    return {
        path: jnp.where(is_beyond_repair, jnp.nan, value - removed.get(path, 0)).astype(
            limited[path].dtype
        )
        for path, value in values.items()
    }


@eager_check
def _check_repairable(changed: Mapping[str, Array]) -> None:
    if paths := [path for path, flag in changed.items() if np.asarray(flag)]:
        raise InputError(
            f"{some_of(paths)} have changed, but layers= left them out, so the curvature has no "
            "copy to restore. Put their old values back, or collect without layers=."
        )


def project_params(
    curvature: Curvature, params: PyTree, *, max_kl: Array | float, free: Selector = None
) -> PyTree:
    """Returns the parameters nearest to `params` whose `predicted_kl` is at most `max_kl`.

    In the eigenvectors of a layer's factors, its change Z becomes Z / (1 + νΛ), with one ν ≥ 0 for
    the whole model. Frozen parameters return to their reference values. This can repair a finished
    fine-tune, although `limit_forgetting` learns more within the same limit.

    Args:
        curvature: From `collect_curvature`.
        params: Later parameters of the same model. They are not changed in place.
        max_kl: The limit, in nats for each prediction.
        free: Parameters to leave as they are, as in `predicted_kl`.

    Raises:
        InputError: If a parameter that `layers=` left out has changed. Under `jit` the result is
            NaN instead.
    """
    check_type("curvature", curvature, Curvature, "collect_curvature")
    check_max_kl(max_kl)
    rebuild, arrays = traceable_model(lambda model, _: model, params)
    limited, frozen = protected_leaves(curvature, arrays, free=free)
    left_out = {path: frozen.pop(path) for path in curvature.checksums if path in frozen}
    changed = frozen_changes(curvature, {}, left_out)
    _check_repairable(changed)
    values = _project(curvature, limited, jnp.any(jnp.array([*changed.values()])), max_kl)
    # A copy, so that a step that donates the result does not delete the reference.
    restored = {p: jnp.array(curvature.reference[p], frozen[p].dtype) for p in frozen}
    return rebuild(replace_leaves(arrays, values | restored), None)
