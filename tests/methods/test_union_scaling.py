"""LMSP's one Q on the union of its spaces, and the rows that the spaces are fitted to."""

import chex
import jax
import numpy as np
import optax
import pytest

from jaxcl import methods, training
from jaxcl.errors import InputError
from jaxcl.methods import Step, Task, Variables
from jaxcl.methods.task_statistics import Probe, draw_rows
from tests import resumable
from tests.common import KEY, WIDTH, init_params, make_task, normal, relative_change, unrounded

# Every task fills the layers, so that Q does all the learning.
FULL = {"anchors": 2, "rank": WIDTH, "correlation_threshold": 1.0}
SGD = training.Schedule(epochs=4, batch_size=16, learning_rate=0.1)
TASKS = [make_task(seed, resumable.BASIS) for seed in range(3)]


def learn(method, params, tasks, **options):
    makers = [lambda task=task: training.TaskData(task, task, task) for task in tasks]
    return training.learn_tasks(KEY, method, params, makers, schedule=SGD, **options)


def effective(method, state, params):
    return method.step.effective_params(state.plan, Variables(params, state.extra))


@pytest.mark.parametrize("warm_start", [True, False])
def test_a_task_starts_where_the_last_one_ended(warm_start):
    method = methods.lmsp(**FULL, warm_start=warm_start)
    outcome = learn(method, init_params(), TASKS[:2])
    params, state = outcome.params, outcome.state
    last = method.task_params(state, params, 1)
    assert relative_change(last["hidden"], params["hidden"]) > 0.05
    start = effective(method, method.before_task(KEY, state, params, TASKS[2]), params)
    chex.assert_trees_all_close(start, last if warm_start else params, atol=1e-4)


@pytest.mark.parametrize("scale", [0.2, 5.0])
def test_a_whitened_step_is_a_free_step_whatever_the_size_of_the_weights(scale):
    rng, sgd = np.random.default_rng(0), optax.sgd(0.1)
    params = {"weights": scale * resumable.BASIS[:, :4] * np.float32([1, 1.5, 2, 1])}
    model, loss = unrounded(lambda p, x: x @ p["weights"]), lambda y, t: ((y - t) ** 2).mean()
    task = Task(model, loss, normal(rng, 64, WIDTH), normal(rng, 64, 4))
    free = -0.1 * unrounded(jax.grad(task.loss))(params)["weights"]

    def error(whiten):
        method = methods.lmsp(**FULL, whiten=whiten)
        state = method.after_task(KEY, method.init(params, task), params, task)
        state = method.before_task(KEY, state, params, task)
        variables = Variables(params, state.extra)
        opt_state = method.step.optimizer(sgd).init(variables)
        _, moved, *_ = method.step.take_step(sgd, state.plan, variables, opt_state, Step(KEY, task))
        step = method.step.effective_params(state.plan, moved)["weights"] - params["weights"]
        return relative_change(step, free)

    assert error(whiten=True) < 0.07
    assert error(whiten=False) > 0.8


def test_the_fast_path_takes_the_same_whitened_steps():
    method = methods.lmsp(anchors=2, rank=5, correlation_threshold=0.05)
    runs = [learn(method, init_params(), TASKS, fast=fast) for fast in (True, False)]
    served = [method.task_params(run.state, run.params, 2) for run in runs]
    chex.assert_trees_all_close(*served, atol=2e-3)


@pytest.mark.parametrize("scale", [0.0, 1e-6, 1e-2])
def test_tiny_weights_do_not_make_q_magnify_what_later_tasks_leave(scale):
    method, params = methods.lmsp(**FULL), init_params()
    params["hidden"] *= scale
    old, new = (make_task(seed, resumable.BASIS[:, :6]) for seed in range(2))
    state = method.after_task(KEY, method.init(params, old), params, old)
    state = method.before_task(KEY, state, params, new)
    batches = np.tile(np.arange(64), (200, 1))
    run = training.fast_sgd(params, new, state, batch_size=64, method=method)
    run, _ = run.take_steps(KEY, batches, learning_rate=0.1)
    params, state = run.params, method.after_task(KEY, run.state, run.params, new)
    before = new.apply_fn(method.task_params(state, params, 1), new.inputs)
    # A later task makes the weights large, in directions that the old inputs do not reach.
    later = resumable.BASIS[:, 6:] @ normal(np.random.default_rng(0), WIDTH - 6, WIDTH)
    params = {**params, "hidden": params["hidden"] + later}
    after = unrounded(new.apply_fn)(method.task_params(state, params, 1), new.inputs)
    np.testing.assert_allclose(after, before, atol=5e-3)


def test_drawn_rows_keep_their_gradients_and_leave_out_padding():
    task = TASKS[0].replace(inputs=TASKS[0].inputs.at[::2].set(0))
    probe, params = Probe(task, (64,)), init_params()
    samples, deltas = probe.samples(params), probe.gradients(params).outputs
    drawn, drawn_deltas = draw_rows(KEY, samples, deltas, count=20)
    for path, rows in jax.device_get(drawn.layers).items():
        places = np.abs(rows[:, None] - np.asarray(samples.layers[path])).sum(-1).argmin(axis=1)
        assert len(set(places)) == 20
        assert rows.any(axis=1).all()
        np.testing.assert_array_equal(drawn_deltas[path], deltas[path][places])


def test_a_row_that_is_not_finite_is_refused_even_if_it_is_not_drawn():
    task = TASKS[0].replace(inputs=TASKS[0].inputs.at[5, 0].set(np.nan))
    with pytest.raises(InputError, match="NaN"):
        draw_rows(KEY, Probe(task, (64,)).samples(init_params()), {}, count=1)


def test_max_rows_leaves_a_row_for_every_example_of_the_sample():
    params, task = init_params(), TASKS[0]
    method = methods.lmsp(**FULL, samples=64, max_rows=2)
    state = method.after_task(KEY, method.init(params, task), params, task)
    assert state.memory.subspaces.ranks["hidden"] == WIDTH


@pytest.mark.parametrize("scale", [0.01, 10.0])
def test_weight_decay_pulls_a_whitened_q_at_its_own_rate(scale):
    method, params, task = methods.lmsp(**FULL), optax.tree.scale(scale, init_params()), TASKS[0]
    state = method.after_task(KEY, method.init(params, task), params, task)
    state = method.before_task(KEY, state, params, task)
    variables = Variables(params, optax.tree.scale(2, state.extra))
    optimizer = method.step.optimizer(optax.adamw(0.1, weight_decay=0.5))
    zeros = optax.tree.zeros_like(variables)
    updates, _ = optimizer.update(zeros, optimizer.init(variables), variables, plan=state.plan)
    chex.assert_trees_all_close(updates.extra, optax.tree.scale(-0.05, state.extra), atol=1e-4)
