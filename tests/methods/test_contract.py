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
def _images():
    stream = image_stream(TinyConvNet, width=4)
    tasks = [lambda make=make: make()._replace(validation=make().train) for make in stream.tasks]
    return stream.params, tasks


@functools.cache
def setting(name, network):
    """The method, its schedule, the parameters and two tasks."""
    method, schedule = resumable.RUNS[name]
    if network == "mlp":
        return method, schedule, init_params(), resumable.stream(2)
    return method, dataclasses.replace(schedule, batch_size=8), *_images()


def learn(name, network, key=KEY, checkpoints=None):
    method, schedule, params, tasks = setting(name, network)
    outcome = training.learn_tasks(
        key, method, params, tasks, schedule=schedule, checkpoints=checkpoints
    )
    served = [method.task_params(outcome.state, outcome.params, task) for task in range(2)]
    return served, outcome


unbroken = functools.cache(learn)
every_method = pytest.mark.parametrize("name", methods.METHODS)
# One method of each family, and those that revise their plan within a task or before it.
ON_IMAGES = ("lmsp", "cuber", "lrfr", "adns", "kl_budget", "hat", "er", "multitask")
CASES = [(name, "mlp") for name in methods.METHODS] + [(name, "conv") for name in ON_IMAGES]
every_case = pytest.mark.parametrize(("name", "network"), CASES)


@every_case
def test_a_key_decides_a_run(name, network):
    served, outcome = unbroken(name, network)
    chex.assert_tree_all_finite(served)
    assert len(outcome.accuracy[-1]) == 2
    chex.assert_trees_all_equal(learn(name, network)[0], served)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_close(learn(name, network, jax.random.key(1))[0], served)


@every_case
def test_a_method_reports_the_memory_that_it_holds(name, network):
    method, state = resumable.RUNS[name][0], unbroken(name, network)[1].state
    held = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(state))
    report = method.report(state)
    assert (report.predict_bytes > 0) == method.needs_task_id
    assert (report.learn_bytes > 0) == (name not in ("finetune", "multitask"))
    assert report.predict_bytes + report.learn_bytes <= held


# test_checkpoints.py resumes every method on the MLP, except the one that has a single task.
@pytest.mark.parametrize(
    ("name", "network"), [("multitask", "mlp"), *((name, "conv") for name in ON_IMAGES)]
)
def test_a_stop_between_epochs_changes_nothing(name, network, tmp_path):
    (method, _, params, _), (served, outcome) = setting(name, network), unbroken(name, network)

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


@every_case
def test_in_a_users_loop_a_step_compiles_once_keeps_its_types_and_learns(name, network):
    method, _, params, tasks = setting(name, network)
    optimizer, (old, new) = optax.adamw(0.01), (jax.device_put(make().train) for make in tasks)
    state = method.before_task(KEY, method.init(params, old), params, old)
    if name == "hat":  # An untrained task holds every unit, which would leave nothing to learn.
        state = state.replace(extra=jax.tree.map(lambda e: e.at[::2].set(-1), state.extra))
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
    assert losses[-1] < 0.99 * losses[0]


@every_method
def test_an_unfinished_task_has_no_parameters_of_its_own(name):
    method, outcome = resumable.RUNS[name][0], unbroken(name, "mlp")[1]
    if method.needs_task_id:
        with pytest.raises(ValueError, match="no task 2"):
            method.task_params(outcome.state, outcome.params, 2)
    else:
        served = [method.task_params(outcome.state, outcome.params, task) for task in range(2)]
        chex.assert_trees_all_equal(*served)
