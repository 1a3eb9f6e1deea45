import jax
import numpy as np
import pytest
from flax import serialization

import jaxcl
from tests.common import KEY, normal


def test_a_state_that_was_restored_without_a_later_task_s_head_does_not_train():
    rng = np.random.default_rng(0)
    params, x = {name: normal(rng, 4, 3) for name in ("first", "second")}, normal(rng, 32, 4)
    first = jaxcl.collect_curvature(
        KEY, lambda p, x: x @ p["first"], params, [x], likelihood="categorical", previous=None
    )
    both = jaxcl.collect_curvature(
        KEY, lambda p, x: x @ p["second"], params, [x], likelihood="categorical", previous=first
    )
    saved = jaxcl.limit_forgetting(both, max_estimated_kl=0.01).init(params)
    limit = jaxcl.limit_forgetting(first, max_estimated_kl=0.01)
    assert jaxcl.predicted_kl(both, limit_step(limit, params, saved)) < 0.0101

    # The state that is restored into knows only the first head, so the second's factors are lost.
    state = serialization.from_bytes(limit.init(params), serialization.to_bytes(saved))
    with pytest.raises(ValueError, match=r"no longer holds the .* curvature"):
        limit.update(params, state, params)
    with pytest.raises(ValueError, match=r"no longer holds the .* curvature"):
        limit_step(limit, params, state)


def limit_step(limit, params, state):
    return jax.tree.map(np.add, params, jax.jit(limit.update)(params, state, params)[0])
