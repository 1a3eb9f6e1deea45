"""Turns optax chains on a model's parameters into the optimizer of a method's step."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxcl.methods.base import Variables
from jaxcl.transforms.constraint import init_constrained, with_extra_args


def train_params(
    optimizer: optax.GradientTransformation,
    wrap: Callable[..., optax.GradientTransformation] = lambda optimizer, **_: optimizer,
    *,
    projects_updates: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Builds a `StepRule.optimizer` that trains the model's parameters with an optax chain.

    Args:
        optimizer: The user's optimizer. It sees the model's own tree, for which it may hold a mask.
        wrap: `wrap(optimizer, params=, plan=, step=, value=)` puts stateless transformations around
            the optimizer. It is called in every step, so the chain never holds an outdated plan.
        projects_updates: Whether to refuse an optimizer that projecting cannot constrain.
    """
    inner = with_extra_args(optimizer)

    def init(variables: Variables) -> optax.OptState:
        params = variables.params
        return init_constrained(inner, params) if projects_updates else inner.init(params)

    def update(
        gradients: Variables, state: optax.OptState, variables: Variables, **extra: Any
    ) -> tuple[Variables, optax.OptState]:
        # The optimizer enters the chain with its current state, which is all that the chain holds.
        resumed = optax.GradientTransformationExtraArgs(lambda _: state, inner.update)
        params = variables.params
        chain = wrap(resumed, params=params, **extra)
        updates, chain_state = chain.update(gradients.params, chain.init(params), params, **extra)
        new_state = jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(chain_state))
        return gradients._replace(params=updates), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def clipped(
    optimizer: optax.GradientTransformation, max_norm: float | None
) -> optax.GradientTransformation:
    """Clips the gradient at `max_norm` before the optimizer, unless that is None."""
    clipping = optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()
    return optax.chain(clipping, with_extra_args(optimizer))
