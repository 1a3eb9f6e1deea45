import contextlib

import jax.numpy as jnp
import numpy as np
import pytest

from jaxcl import methods
from jaxcl._networks.layers import cross_entropy
from tests.common import KEY, WIDTH, init_params, mlp, normal

INPUTS = normal(np.random.default_rng(0), 16, WIDTH)


def second_half(params, inputs):
    return jnp.where(np.arange(4) < 2, -jnp.inf, mlp(params, inputs))


@pytest.mark.parametrize(
    ("likelihood", "apply_fn", "first_class", "is_refused"),
    [
        ("categorical", mlp, 2, True),
        ("categorical", mlp, 0, False),
        ("categorical", second_half, 2, False),
        ("gaussian", mlp, 2, False),
    ],
)
def test_new_classes_in_a_shared_softmax_are_refused(likelihood, apply_fn, first_class, is_refused):
    method, params, labels = (
        methods.kl_budget(likelihood=likelihood),
        init_params(),
        np.arange(16) % 2,
    )
    old = methods.Task(mlp, cross_entropy, INPUTS, labels)
    state = method.after_task(KEY, method.init(params, old), params, old)
    new = methods.Task(apply_fn, cross_entropy, INPUTS, labels + first_class)
    refusal = pytest.raises(ValueError, match="likelihood='gaussian'")
    with refusal if is_refused else contextlib.nullcontext():
        assert method.before_task(KEY, state, params, new).plan.size == len(INPUTS)
