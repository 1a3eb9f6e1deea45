"""Measures a step on the probes, shortens it if it exceeds their limit, and adapts the bound.

The estimate gives the set of allowed parameters its shape, and the probes give it its size.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.limit.estimate import changes_from, estimate
from jaxcl._protection.limit.measured import MeasuredLimit
from jaxcl.subspaces.linalg import divide_or_zero
from jaxcl.transforms.limit_state import Control

# The share of the limit at which to aim. The rest is for the drift between two measurements.
_TARGET = 0.92
# The last trial goes back to the reference parameters.
_MAX_TRIALS = 8
# Below this share of the limit, a measurement may be round-off, and says nothing about the bound.
_LEAST_TELLING = 1e-3
# The divergence can rise faster than its estimate, so the bound grows by only a root of the room.
# After a surprise it grows slower still, since each excess takes back some of what was learnt.
_MAX_GROWTH, _CAUTION = 3.0, 20
# Measurements become rarer while they miss what was expected by less than this share of the limit,
# and otherwise more frequent. Each one keeps the second share of an earlier miss.
_CALM, _MEMORY = 0.13, 0.8
# Below this share of the limit, a bound that holds training back is raised at once.
_WELL_USED = 0.7


def is_due(limit: MeasuredLimit, control: Control, is_cut: Array) -> Array:
    """Returns whether to measure a step, given whether the bound on the estimate has cut it."""
    return (control.wait <= 0) | (is_cut & (limit.share_used(control.kl) < _WELL_USED))


@jax.jit
def measured_step(
    limit: MeasuredLimit,
    curvature: Curvature,
    control: Control,
    weights: Mapping[str, Array],
    updates: Mapping[str, Array],
    *,
    max_interval: Array | int,
) -> tuple[dict[str, Array], Control]:
    """Returns updates whose result was measured within the limit, and what that has shown.

    Args:
        limit: The probes and their limits.
        curvature: The state's curvature, `covering` them.
        control: What the earlier measurements have shown.
        weights: {path: θ}, for all parameters that the optimizer sees.
        updates: {path: u}, for the limited ones, already within the bound on the estimate.
        max_interval: The most steps until the next measurement.
    """
    changes = changes_from(curvature, weights, updates)
    # Scaling one factor scales an adapter, and leaves it able to learn.
    downs = {adapter.down.path for adapter in curvature.adapters}
    scaled = {path: change for path, change in changes.items() if path not in downs}

    def shortened(scale: Array) -> dict[str, Array]:
        return {p: (u - (1 - scale) * scaled.get(p, 0)).astype(u.dtype) for p, u in updates.items()}

    def trial(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, scale, divergences, first = carry
        # Near the reference, the divergence is quadratic in the change.
        factor = jnp.clip(jnp.sqrt(_TARGET / limit.share_used(divergences)), 0.1, 0.98**count)
        scale = jnp.where(count == 0, 1, scale * factor * (count < _MAX_TRIALS - 1)).astype(
            scale.dtype
        )
        new = optax.apply_updates({path: weights[path] for path in updates}, shortened(scale))
        divergences = limit.measure({**weights, **new})
        return count + 1, scale, divergences, jnp.where(count, first, limit.share_used(divergences))

    def goes_on(carry: tuple[Array, ...]) -> Array:
        return (limit.share_used(carry[2]) > 1) & (carry[0] < _MAX_TRIALS)

    start: Any = jnp.int32(0), jnp.float32(1), jnp.inf * limit.max_kl, jnp.float32(0)
    _, scale, divergences, first = jax.lax.while_loop(goes_on, trial, start)

    used, slack = limit.share_used(divergences), estimate(curvature, changes) / limit.max_kl.min()
    is_telling = ((used > _LEAST_TELLING) | (slack > 0.99 * control.slack)) & (scale * slack > 0)
    # Under the root, a miss far below the limit counts too. It may be the foot of a steep rise.
    expected = control.ratio * slack
    miss = divide_or_zero(jnp.abs(first - expected), jnp.sqrt(jnp.maximum(first, expected)))
    surprise = jnp.maximum(jnp.fmin(miss, 1) * (expected > 0), _MEMORY * control.surprise)
    growth = jnp.minimum(jnp.sqrt(_TARGET / used), _MAX_GROWTH) ** (1 / (1 + _CAUTION * surprise))
    elapsed = control.interval - control.wait
    stretch = jnp.clip((_CALM / surprise) ** 2, 0.25, 2)
    interval = jnp.round(elapsed * stretch).astype(jnp.int32).clip(1, max_interval)
    return shortened(scale), Control(
        kl=divergences.reshape(control.kl.shape),
        slack=jnp.where(is_telling, scale**2 * slack * growth, control.slack),
        ratio=divide_or_zero(used, scale**2 * slack),
        surprise=surprise,
        interval=interval,
        wait=interval,
    )
