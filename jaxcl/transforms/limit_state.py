"""The optimizer state of a limit, which notices when something else moves the weights."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxcl._protection.limit.curvature import Curvature
from jaxcl._utils.sharding import with_auto_axes
from jaxcl.transforms.guard import Fault, raise_on_arrival, recorded

# Restoring older parameters can undo one update, but only a later optimizer overrules them all.
_MAX_REVERSALS = 4
# A move may leave its update by this share of its own norm, besides rounding.
_TOLERANCE = 0.1


class LimitForgettingState(struct.PyTreeNode):
    """The state of `limit_forgetting`.

    Attributes:
        steps: The number of steps so far.
        curvature: The curvature, without the reference values of frozen parameters.
        fingerprint: A checksum of it, which shows a state that is stale or incomplete.
        last_params: The first row of each limited parameter, as it was before the last step.
        last_updates: The updates of those rows in that step.
        reversals: For how many steps in a row they have moved against or beyond their updates. Once
            a traced step has found a fault, it holds that fault's code instead.
    """

    steps: Array
    curvature: Curvature
    fingerprint: Array
    last_params: dict[str, Array]
    last_updates: dict[str, Array]
    reversals: Array

    def __post_init__(self) -> None:
        """Raises the fault that a compiled step has found, as its state arrives back in Python."""
        raise_on_arrival(self.reversals)

    def advanced(
        self,
        weights: Mapping[str, Array],
        updates: Mapping[str, Array],
        faults: Mapping[Fault, Array | None],
    ) -> Self:
        """Counts the step, records `faults`, and checks that the last update was applied."""

        def first_rows(arrays: Mapping[str, Array]) -> dict[str, Array]:
            return {p: arrays[p][(0,) * (arrays[p].ndim - 1)].astype(jnp.float32) for p in arrays}

        watched = [path for path in self.last_params if path in updates]
        now, steps = (
            with_auto_axes(first_rows, {path: tree[path] for path in watched})
            for tree in (weights, updates)
        )
        astray = travelled = jnp.float32(0)
        for path in watched:
            move, update = now[path] - self.last_params[path], self.last_updates[path]
            # A shorter step in the same direction, as from clipping, stays within the limit.
            rounding = 2 * float(jnp.finfo(weights[path].dtype).eps) * jnp.abs(now[path])
            longest = update + jnp.sign(update) * rounding
            astray += jnp.sum((move - move.clip(longest.clip(max=0), longest.clip(min=0))) ** 2)
            travelled += jnp.sum(move**2)
        # A step that moves nothing, as while gradients accumulate, shows nothing either way.
        is_astray = astray > _TOLERANCE**2 * travelled
        count = jnp.where(is_astray, self.reversals + 1, self.reversals * (travelled == 0))
        count = jnp.where(self.reversals >= min(Fault).value, self.reversals, count)
        return self.replace(
            steps=optax.safe_increment(self.steps),
            last_params=self.last_params | jax.tree.map(jnp.copy, now),
            last_updates=self.last_updates | jax.tree.map(jnp.copy, steps),
            reversals=recorded(count, {**faults, Fault.MISPLACED: count >= _MAX_REVERSALS}),
        )


class Control(NamedTuple):
    """What a measured limit remembers of its measurements.

    Attributes:
        kl: The divergence that was last measured, with one value for each of a list of probes.
        slack: The bound on the estimate, as a multiple of the least `max_kl`.
        ratio: The last measurement's share of its limit, for each unit of that bound.
        surprise: How far recent measurements were from what `ratio` foretold, as such a share.
        interval: The number of steps from the last measurement to the next.
        wait: How many of those are left, or below zero how long the measurement is overdue.
    """

    kl: Array
    slack: Array
    ratio: Array
    surprise: Array
    interval: Array
    wait: Array


class MeasuredLimitState(LimitForgettingState):
    """The state of `limit_forgetting` with a probe, of which it holds nothing.

    Attributes:
        control: The last measurement, as `control.kl`, and when to take the next.
    """

    control: Control
