"""Networks and a method as a user would write them, in a file of their own."""

from __future__ import annotations

import flax.linen as nn
import optax
from flax import nnx

from jaxcl import methods


class Linen(nn.Module):
    hidden: tuple[int, ...] = (8,)
    rate: float = 0
    activation: object = nn.relu

    @nn.compact
    def __call__(self, x, train):
        for width in self.hidden:
            x = nn.BatchNorm(not train, momentum=0.8)(nn.Dense(width)(x))
            x = nn.Dropout(self.rate, deterministic=not train)(self.activation(x))
        return x


class NNX(nnx.Module):
    def __init__(self, input_shape, *, rate=0.0, rngs):
        self.linear = nnx.Linear(input_shape[-1], 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.8, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.linear(x))))


def sequential(*, width):
    return nn.Sequential([nn.Dense(width, use_bias=False), nn.relu])


def stay_close(*, weight: float = 1, note=None):
    def penalty(plan, variables, step):
        distance = plan and optax.tree.sub(variables.params, plan)
        return weight * optax.tree.norm(distance, squared=True) if plan else 0.0

    return methods.Method(
        step=methods.StepRule(penalty=penalty),
        after_task=lambda key, state, params, task: state.replace(plan=params),
    )
