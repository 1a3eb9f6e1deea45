"""Estimates the KL divergence of changed parameters, and what part of a change exceeds a bound."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._protection.limit.curvature import Curvature, checksum
from jaxcl._protection.overrides import resolve_policies
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.traceable import parameter_arrays
from jaxcl._utils.checks import check_type
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.selectors import Selector
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.subspaces.ellipsoid import kept_fractions, quadratic_form
from jaxcl.subspaces.kronecker import Coordinates, Kronecker, scale_change, split_change

# A layer's leaf, its Fisher matrix, and the change that this weighs.
_Term = tuple[Leaf, Kronecker, Array]


def _split(leaf: Leaf, fisher: Kronecker, change: Array) -> Coordinates:
    return leaf.over_groups(split_change)(fisher, leaf.to_matrix(change))


def _scale(leaf: Leaf, fisher: Kronecker, change: Array, *parts: PyTree) -> Array:
    return leaf.from_matrix(leaf.over_groups(scale_change)(fisher, leaf.to_matrix(change), *parts))


def _terms(
    curvature: Curvature, changes: Mapping[str, Array], *, by_down: bool = False
) -> dict[str, _Term]:
    """Returns the layers' terms, with each adapter as a function of one factor given the other."""
    fishers = {path: fisher.damped(curvature.damping) for path, fisher in curvature.layers.items()}
    leaves = curvature.layout.layers
    terms = {p: (leaves[p], fishers[p], changes[p]) for p in changes if p in leaves}
    for adapter in curvature.adapters:
        if (up := changes.get(adapter.up.path)) is None:
            continue
        host, path = fishers[adapter.host.path], adapter.down.path
        down = curvature.reference[path].astype(jnp.float32) + changes.get(path, 0)
        if by_down and path in changes:
            terms[path] = adapter.down, adapter.fisher_of_down(host, up), down
        else:
            terms[adapter.up.path] = adapter.up, adapter.fisher_of_up(host, down), up
    return terms


def _spectrum(
    curvature: Curvature, changes: Mapping[str, Array], terms: Mapping[str, _Term]
) -> tuple[dict[str, Array], dict[str, Array], dict[str, Coordinates]]:
    """Returns the eigenvalues of ½ L F, the changes' energy along each, and the layers' parts."""
    eigenvalues, energies, parts = {}, {}, {}
    for path, (leaf, fisher, change) in terms.items():
        parts[path] = with_auto_axes(functools.partial(_split, leaf), fisher, change)
        eigenvalues[path] = leaf.over_groups(Kronecker.eigenvalues)(fisher)
        energies[path] = parts[path].energies
    for path in (path for path in changes if path in curvature.diagonals):
        diagonal, share = curvature.diagonals[path], max(curvature.damping)
        eigenvalues[path] = diagonal + share * jnp.mean(diagonal)
        energies[path] = jnp.square(changes[path])
    scale = curvature.depth.astype(jnp.float32) / 2
    return {path: scale * values for path, values in eigenvalues.items()}, energies, parts


def estimate(curvature: Curvature, changes: Mapping[str, Array]) -> Array:
    """Returns the estimated KL divergence of float32 changes {path: θ − θ*}."""
    return quadratic_form(*_spectrum(curvature, changes, _terms(curvature, changes))[:2])


def _excess(
    curvature: Curvature, changes: Mapping[str, Array], bound: Array, *, by_down: bool
) -> tuple[dict[str, Array], Array]:
    terms, removed = _terms(curvature, changes, by_down=by_down), {}
    eigenvalues, energies, parts = _spectrum(curvature, changes, terms)
    for path, kept in kept_fractions(eigenvalues, energies, bound).items():
        if path in terms:
            leaf, fisher, change = terms[path]
            scale = functools.partial(_scale, leaf)
            removed[path] = with_auto_axes(
                scale, fisher, change, parts[path], 1 - kept, like=change
            )
        else:
            removed[path] = (1 - kept) * changes[path]
    return removed, quadratic_form(eigenvalues, energies) > bound


@jax.jit
def excess(
    curvature: Curvature, changes: Mapping[str, Array], bound: Array | float
) -> tuple[dict[str, Array], Array]:
    """Returns what to subtract from float32 changes {path: θ − θ*} to bring them within a bound.

    Also returns whether they exceed it. If they do not, the first result is exactly zero.
    """
    # A traced limit that is not positive cannot raise, so it gives NaN.
    bound = jnp.where(bound > 0, bound, jnp.nan).astype(jnp.float32)
    if not (downs := {adapter.down.path for adapter in curvature.adapters}):
        return _excess(curvature, changes, bound, by_down=False)
    # An adapter's factors share the correction. The second step then meets the bound exactly.
    first, exceeds = _excess(curvature, changes, bound, by_down=True)
    halves = {path: removed / 2 for path, removed in first.items() if path in downs}
    changes = {path: change - halves.get(path, 0) for path, change in changes.items()}
    return halves | _excess(curvature, changes, bound, by_down=False)[0], exceeds


def protected_leaves(
    curvature: Curvature, tree: PyTree, *, free: Selector, frozen: Selector = None
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns the floating-point leaves of a tree that are limited, and those that are frozen."""
    policies = resolve_policies(curvature.layout, tree, free=free, frozen=frozen)
    leaves = leaves_by_path(tree)
    leaves = {p: x for p, x in leaves.items() if jnp.issubdtype(jnp.result_type(x), jnp.inexact)}
    limited, fixed = (
        {path: leaf for path, leaf in leaves.items() if policies[path] == policy}
        for policy in (Policy.PROJECTED, Policy.FROZEN)
    )
    return limited, fixed


def changes_from(
    curvature: Curvature, values: Mapping[str, Array], updates: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """Returns θ − θ* + u in float32, for the parameters and entries that count in the estimate."""
    leaves, changes = curvature.layout.by_path, {}
    moving = values if updates is None else updates
    for path in (path for path in curvature.estimated_paths if path in moving):
        change = values[path].astype(jnp.float32) - curvature.reference[path].astype(jnp.float32)
        change += updates[path].astype(jnp.float32) if updates else 0
        changes[path] = leaves[path].free_where_new(jnp.zeros_like(change), change)
    return changes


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
    is_unbounded = jnp.any(jnp.array([*frozen_changes(curvature, limited, frozen).values()]))
    return estimate(curvature, changes_from(curvature, limited)) + jnp.where(
        is_unbounded, jnp.inf, 0
    )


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
