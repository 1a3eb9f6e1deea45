"""Corrects a gradient g with reference gradients from stored examples, as replay methods do.

Each gradient is read as one long vector. These transformations go before the optimizer, and take
the references as keyword arguments of `update`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._utils.checks import check_interval
from jaxcl._utils.pytrees import PyTree
from jaxcl.subspaces.linalg import divide_or_zero, einsum, matmul

_MAX_SWEEPS = 200
# Two were enough for random problems of up to 19 tasks, even with nearly parallel gradients.
_PIVOTS_PER_TASK = 3
# MEGA-I's threshold, below which a loss counts as zero.
_NO_LOSS = 1e-10


def _stateless(rule: Callable[..., PyTree]) -> optax.GradientTransformationExtraArgs:
    def update(
        updates: PyTree, state: optax.EmptyState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.EmptyState]:
        return optax.tree.cast_like(rule(updates, **extra_args), updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def _dot(left: PyTree, right: PyTree) -> Array:
    products = jax.tree.map(lambda x, y: jnp.sum(x.astype(jnp.float32) * y), left, right)
    return optax.tree.sum(products)


def project_to_half_space() -> optax.GradientTransformationExtraArgs:
    """Removes the part of a gradient that conflicts with a reference gradient (A-GEM's rule).

    Given `update(..., reference=r)`, g becomes g − (gᵀr / rᵀr) r if gᵀr < 0.
    From Chaudhry et al., "Efficient Lifelong Learning with A-GEM" (ICLR 2019).
    """

    def rule(gradient: PyTree, *, reference: PyTree, **_: Any) -> PyTree:
        conflict = jnp.maximum(-_dot(gradient, reference), 0)
        weight = divide_or_zero(conflict, _dot(reference, reference))
        return optax.tree.add_scale(gradient, weight, reference)

    return _stateless(rule)


def _minimize_by_descent(quadratic: Array, linear: Array, floor: Array) -> Array:
    """Finds the v ≥ floor that minimises ½ vᵀPv + qᵀv, by coordinate descent."""

    def settle(index: Array, v: Array) -> Array:
        slope = matmul(quadratic[index], v) + linear[index]
        step = divide_or_zero(slope, quadratic[index, index])
        return v.at[index].set(jnp.maximum(v[index] - step, floor))

    def sweep(state: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        sweeps, v, _ = state
        return sweeps + 1, jax.lax.fori_loop(0, len(v), settle, v), v

    def is_moving(state: tuple[int, Array, Array]) -> Array:
        sweeps, v, before = state
        return (sweeps < _MAX_SWEEPS) & ~jnp.allclose(v, before, rtol=1e-6)

    start = jnp.full_like(linear, floor)
    return jax.lax.while_loop(is_moving, sweep, (0, start, start - 1))[1]


def _minimize_by_pivoting(quadratic: Array, linear: Array, floor: Array) -> Array:
    """Finds the same minimum by principal pivoting, in a loop of fixed length.

    Each entry of v is either free or at the floor. The table's last column holds a free entry's
    height above the floor, and any other's slope. At the minimum, none of these is negative.
    """

    def pivot(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, is_free = state
        pivots, values = jnp.diagonal(table), table[:, -1]
        # For a gradient in the span of the free ones, the pivot is only round-off.
        is_usable = is_free | (pivots > 1e-6 * jnp.diagonal(quadratic))
        gains = jnp.where(is_usable & (values < 0), divide_or_zero(values**2, pivots), 0)
        best = jnp.argmax(gains)
        row = table[best].at[best].set(-1) / -pivots[best]
        table = (table.at[:, best].set(0) + jnp.outer(table[:, best], row)).at[best].set(row)
        return optax.tree.where(
            gains[best] > 0, (table, is_free.at[best].set(~is_free[best])), state
        )

    table = jnp.column_stack([quadratic, linear + floor * quadratic.sum(axis=1)])
    start = table, jnp.zeros(len(table), bool)
    table, is_free = jax.lax.fori_loop(0, _PIVOTS_PER_TASK * len(table), pivot, start)
    return floor + jnp.where(is_free, jnp.maximum(table[:, -1], 0), 0)


def project_to_cone(
    *, margin: float = 0.5, ridge: float = 1e-3
) -> optax.GradientTransformationExtraArgs:
    """Projects a gradient so that it conflicts with no old task's gradient (GEM's rule).

    `update(..., references=H)` takes one gradient for each old task, stacked on a first axis.
    If any entry of H g is negative, g becomes g + Hᵀv, where v ≥ `margin` minimises
    ½ vᵀ(H Hᵀ + `ridge` I) v + (H g)ᵀv. From Lopez-Paz and Ranzato, "Gradient Episodic Memory for
    Continual Learning" (NeurIPS 2017).
    """
    check_interval("margin", margin, "[0, inf)")
    check_interval("ridge", ridge, "[0, inf)")

    def rule(gradient: PyTree, *, references: PyTree, **_: Any) -> PyTree:
        dots = jax.vmap(_dot, (0, None))
        agreements = dots(references, gradient)
        gram = jax.vmap(dots, (None, 0))(references, references)
        problem = gram + ridge * jnp.eye(len(gram)), agreements, jnp.float32(margin)
        # Descent is the faster on a CPU, but a GPU needs the host to end a loop of unknown length.
        weights = jax.lax.platform_dependent(
            *problem, cpu=_minimize_by_descent, default=_minimize_by_pivoting
        )
        weights = jnp.where(jnp.any(agreements < 0), weights, 0)
        return jax.tree.map(
            lambda g, h: g + einsum("t,t...->...", weights, h), gradient, references
        )

    return _stateless(rule)


def add_reference() -> optax.GradientTransformationExtraArgs:
    """Adds a reference gradient, weighted by the ratio of the two losses (MEGA-I's rule).

    Given `update(..., reference=r, reference_value=, value=)`, g becomes g + ρ r, where ρ is the
    stored examples' loss over the batch's. If the batch has no loss left, g becomes r.
    From Guo et al., "Improved Schemes for Episodic Memory-based Lifelong Learning" (NeurIPS 2020).
    """

    def rule(
        gradient: PyTree, *, reference: PyTree, reference_value: Array, value: Array, **_: Any
    ) -> PyTree:
        mixed = optax.tree.add_scale(gradient, divide_or_zero(reference_value, value), reference)
        return optax.tree.where(value > _NO_LOSS, mixed, reference)

    return _stateless(rule)


def turn_to_reference() -> optax.GradientTransformationExtraArgs:
    """Rotates a gradient towards a reference gradient, and keeps its length (MEGA-II's rule).

    It takes the arguments of `add_reference`. With φ the angle between the two gradients, the
    rotation θ ≤ π/2 maximises cos θ + ρ cos(φ − θ).
    """

    def rule(
        gradient: PyTree, *, reference: PyTree, reference_value: Array, value: Array, **_: Any
    ) -> PyTree:
        length = jnp.sqrt(_dot(gradient, gradient))
        along = divide_or_zero(_dot(gradient, reference), length)
        normal = optax.tree.add_scale(reference, -divide_or_zero(along, length), gradient)
        across = jnp.sqrt(_dot(normal, normal))
        # θ = atan2(ρ sin φ, 1 + ρ cos φ), with both sides multiplied by the loss and by ‖r‖.
        size = jnp.hypot(along, across)
        angle = jnp.arctan2(reference_value * across, value * size + reference_value * along)
        # Between parallel gradients, `normal` is round-off.
        angle = jnp.where(across > 1e-4 * size, jnp.clip(angle, 0, jnp.pi / 2), 0)
        sideways = divide_or_zero(jnp.sin(angle) * length, across)
        return optax.tree.add_scale(optax.tree.scale(jnp.cos(angle), gradient), sideways, normal)

    return _stateless(rule)
