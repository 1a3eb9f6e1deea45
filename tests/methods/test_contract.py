"""What every method promises, on a tiny MLP and a tiny convolutional network."""

import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from jaxcl import methods, training
from jaxcl._networks.layers import Conv, Heads, Norm
from jaxcl.methods import Step, Variables
from tests import resumable
from tests.common import KEY, init_params
from tests.made_up import image_stream


class TinyConvNet(nn.Module):
    tasks: int
    classes: int
    width: int

    @nn.compact
    def __call__(self, x, task):
        x = nn.relu(Norm(running=True, name="norm")(Conv(self.width, 3, 4, name="layer")(x)))
        return Heads(self.tasks, self.classes, name="head")(x.reshape(len(x), -1), task)


@functools.cache
def setting(name, network):
    """The method, its schedule, the parameters and two tasks."""
    method, schedule = resumable.RUNS[name]
    if network == "mlp":
        return method, schedule, init_params(), resumable.stream(2)
    stream = image_stream(TinyConvNet, width=4)
    tasks = [lambda make=make: make()._replace(validation=make().train) for make in stream.tasks]
    return method, dataclasses.replace(schedule, batch_size=8), stream.params, tasks


def learn(name, network, key=KEY, checkpoints=None):
    method, schedule, params, tasks = setting(name, network)
    outcome = training.learn_tasks(
        key, method, params, tasks, schedule=schedule, checkpoints=checkpoints
    )
    served = [method.task_params(outcome.state, outcome.params, task) for task in range(2)]
    return served, outcome


every_method = pytest.mark.parametrize("name", methods.METHODS)
both_networks = pytest.mark.parametrize("network", ["mlp", "conv"])


@every_method
@both_networks
def test_a_key_decides_a_run_and_a_stop_changes_nothing(name, network, tmp_path):
    method, _, params, _ = setting(name, network)
    served, outcome = learn(name, network)
    chex.assert_tree_all_finite(served)
    assert len(outcome.accuracy[-1]) == 2
    assert min(method.report(outcome.state)[:2]) >= 0
    with pytest.raises(AssertionError):
        chex.assert_trees_all_close(learn(name, network, jax.random.key(1))[0], served)

    def opened():
        return training.open_checkpoints(tmp_path, method, params, settings={})

    def stop_before_the_last_epoch(progress, save):
        save(progress)
        place = progress.position and (progress.tasks, *progress.position[:2])
        if place == (0 if method.is_joint else 1, len(method.later_stages), 1):
            raise KeyboardInterrupt

    def stopping(checkpoints):
        note = functools.partial(stop_before_the_last_epoch, save=checkpoints.note)
        return checkpoints._replace(note=note)

    with pytest.raises(KeyboardInterrupt), opened() as first:
        learn(name, network, checkpoints=stopping(first))
    with opened() as second:
        assert second.newest.position is not None
        again, resumed = learn(name, network, checkpoints=second)
    chex.assert_trees_all_equal(again, served)
    assert (resumed.accuracy, resumed.steps) == (outcome.accuracy, outcome.steps)


@every_method
@both_networks
def test_in_a_users_loop_a_step_compiles_once_and_keeps_its_types(name, network):
    method, _, params, tasks = setting(name, network)
    optimizer, (old, new) = optax.adamw(0.01), (jax.device_put(make().train) for make in tasks)
    state = method.before_task(KEY, method.init(params, old), params, old)
    state = method.before_task(KEY, method.after_task(KEY, state, params, old), params, new)
    variables = Variables(params, state.extra)
    carry = (state.plan, variables, method.step.optimizer(optimizer).init(variables))
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda *a: method.step.take_step(optimizer, *a), n=1))
    losses = []
    for _ in range(5):
        *carry, loss = step(*carry, Step(KEY, new.take(np.arange(8))))
        losses.append(loss)
    chex.assert_trees_all_equal_shapes_and_dtypes(carry[1], variables)
    assert np.isfinite(losses).all()
    assert losses[-1] != losses[0]


@every_method
def test_an_unfinished_task_has_no_parameters_of_its_own(name):
    method, outcome = resumable.RUNS[name][0], learn(name, "mlp")[1]
    if method.needs_task_id:
        with pytest.raises(ValueError, match="no task 2"):
            method.task_params(outcome.state, outcome.params, 2)
    else:
        served = [method.task_params(outcome.state, outcome.params, task) for task in range(2)]
        chex.assert_trees_all_equal(*served)
