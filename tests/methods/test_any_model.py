"""Whole methods, in jaxcl's loop, on layers that are not plain matrix products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcl import methods
from jaxcl._networks.layers import cross_entropy
from jaxcl.testing import assert_outputs_unchanged
from jaxcl.training import Schedule, TaskData, learn_tasks
from tests.common import KEY, WIDTH
from tests.models import randomized

SHAPES = {"embed": (WIDTH, WIDTH), "stack": (2, WIDTH, WIDTH), "cell": (WIDTH, WIDTH)}
PARAMS = randomized(
    {name: np.empty(shape) for name, shape in {**SHAPES, "dense": (WIDTH, WIDTH)}.items()}
)


def apply_fn(params, tokens):
    x = 4 * params["embed"][tokens]
    x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0]
    x = jax.lax.scan(lambda x, _: (x + jnp.tanh(x @ params["cell"]), None), x, length=2)[0]
    return x @ params["dense"] @ params["embed"].T


def task(tokens, labels):
    return methods.Task(apply_fn, cross_entropy, jnp.array(tokens), jnp.array(labels))


TASKS = [task([0, 1, 2], [5, 6, 7]), task([2, 3, 4], [7, 8, 9])]
FACTORIES = {
    "gpm": functools.partial(methods.gpm, energy=1.0),
    "trgp": functools.partial(methods.trgp, energy=1.0, projection_threshold=0.0),
    "lmsp": functools.partial(
        methods.lmsp, anchors=2, rank=8, bandwidth=2.0, correlation_threshold=0.999
    ),
}


def learn(method, tasks):
    schedule = Schedule(epochs=30, batch_size=3, learning_rate=0.05)
    makers = [lambda task=task: TaskData(task, task) for task in tasks]
    return learn_tasks(KEY, method, PARAMS, makers, schedule=schedule)


@pytest.mark.parametrize("name", FACTORIES)
def test_the_first_task_is_kept_and_the_second_is_learnt(name, recwarn):
    method = FACTORIES[name]()
    first, both = learn(method, TASKS[:1]), learn(method, TASKS)
    served = [method.task_params(both.state, both.params, index) for index in (0, 1)]
    assert_outputs_unchanged(apply_fn, first.params, served[0], TASKS[0].inputs, rtol=2e-4)
    assert TASKS[1].loss(served[1]) < 0.5 * TASKS[1].loss(first.params)
    if method.needs_task_id:
        assert both.state.memory.tasks[1].scalings.keys() == {"embed", "cell", "dense"}
        assert "['stack'] have groups" in str(recwarn.pop(UserWarning).message)


def test_a_token_outside_the_sample_is_protected_too():
    method = methods.gpm(samples=2)
    state = method.after_task(KEY, method.init(PARAMS, TASKS[0]), PARAMS, TASKS[0])
    np.testing.assert_array_equal(np.flatnonzero(state.memory.lookups["embed"]), [0, 1, 2])
