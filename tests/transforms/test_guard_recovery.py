"""The guard keeps watching after a bad step, and for every optimizer of a step."""

import functools

import jax
import numpy as np
import optax
import pytest

from tests.transforms.test_guard import ADAM, MOVED, NEW, PARAMS, SGD, projection, step, train


def test_a_nan_gradient_does_not_switch_the_guard_off():
    optimizer = optax.chain(projection(), optax.zero_nans(), ADAM)
    params, state = train(optimizer, 1, x=NEW * np.nan)
    with pytest.raises(ValueError, match=MOVED):
        train(optimizer, 4, params=params, state=state)


@pytest.mark.parametrize("order", [1, -1])
def test_a_late_fault_of_either_of_two_optimizers_is_reported(order):
    late = optax.chain(projection(), optax.conditionally_transform(ADAM, lambda n: n > 50), SGD)
    optimizers = [late, optax.chain(projection(), SGD)][::order]

    @jax.jit
    def run(carries):
        return [step(one, NEW, carry) for one, carry in zip(optimizers, carries, strict=True)]

    carries = [(PARAMS, optimizer.init(PARAMS)) for optimizer in optimizers]
    with pytest.raises(ValueError, match=MOVED):
        functools.reduce(lambda carries, _: run(carries), range(150), carries)
