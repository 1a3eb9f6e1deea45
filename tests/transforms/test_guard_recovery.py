"""The guard keeps watching after a bad step or a restore, and for every optimizer of a step."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import jaxcl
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


def test_a_state_of_narrow_weights_without_residuals_is_restored_by_the_upgrade_step():
    params = optax.tree.cast(jax.device_put(PARAMS), "bfloat16")
    optimizer = jaxcl.constrain(projection(), ADAM)
    params, state = train(optimizer, 3, params=params)
    stored = serialization.to_state_dict(state)
    del stored["residuals"], stored["projection_state"]["watch"]

    fresh = optimizer.init(params)
    old = serialization.from_state_dict(jaxcl.ConstrainState(*fresh[:2]), stored)
    _, state = train(optimizer, 3, params=params, state=fresh._replace(**old._asdict()))
    assert optax.tree.get(state, "count") == 6
