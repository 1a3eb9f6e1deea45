"""`kl_budget` in jaxcl's loop and in a user's. The contract tests cover the rest."""

import jax
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl import methods, training
from jaxcl._networks.layers import cross_entropy
from jaxcl.methods import Step, Task, Variables
from tests.common import KEY, WIDTH, make_task, mlp, orthonormal
from tests.limit.common import OLD, PARAMS

BASIS = orthonormal(np.random.default_rng(0), WIDTH, WIDTH)
# Neighbours share half of their directions, and disagree on the labels.
TASKS = [make_task(i, BASIS[:, 3 * i : 3 * i + 6]) for i in range(4)]
SCHEDULE = training.Schedule(epochs=10, batch_size=12, learning_rate=0.1)


def learn(method):
    """The outcome, and the state and parameters with which each task ended."""
    ends = []

    def after_task(key, state, params, task):
        ends.append((state, params))
        return method.after_task(key, state, params, task)

    makers = [lambda task=task: training.TaskData(task, task) for task in TASKS]
    watched = method._replace(after_task=after_task)
    return training.learn_tasks(KEY, watched, PARAMS, makers, schedule=SCHEDULE), ends


@pytest.mark.parametrize("growth", [0.0, 1.0])
def test_every_task_ends_on_its_limit_in_constant_memory(growth):
    # An epoch has six steps, so only the rule for the end of a pass can make the last one project.
    method = methods.kl_budget(max_kl=0.005, damping=(0, 0), growth=growth, every=7)
    outcome, ends = learn(method)
    for old_tasks, (state, params) in enumerate(ends[1:], start=1):
        predicted = jaxcl.predicted_kl(state.plan.curvature, params)
        assert predicted == pytest.approx(0.005 * old_tasks**growth, rel=1e-3)
        assert method.report(state)[:2] == method.report(outcome.state)[:2]
    plain = learn(methods.finetune())[0]
    assert outcome.accuracy[-1][0] > plain.accuracy[-1][0] + 15
    assert TASKS[3].loss(outcome.params) < 0.7 * TASKS[3].loss(ends[2][1])


def own_loop(method, steps):
    """Takes steps on the second task, in batches of 12 that leave out the last 4 examples."""
    state = method.after_task(KEY, method.init(PARAMS, TASKS[0]), PARAMS, TASKS[0])
    state = method.before_task(KEY, state, PARAMS, TASKS[1])
    optimizer, variables = optax.adam(0.1), Variables(PARAMS, None)
    carry = state.plan, variables, method.step.optimizer(optimizer).init(variables)
    step = jax.jit(lambda *arguments: method.step.take_step(optimizer, *arguments))
    for _ in range(steps):
        *carry, _ = step(*carry, Step(KEY, TASKS[1].take(np.arange(12))))
    return method.after_task(KEY, state.replace(plan=carry[0]), carry[1].params, TASKS[1])


def test_a_users_loop_is_refused_unless_it_ends_on_a_projected_step():
    method = methods.kl_budget(every=100)
    assert own_loop(method, 10).plan.curvature.task_count == 2
    with pytest.raises(ValueError, match="end with a whole pass"):
        own_loop(method, 9)


def with_heads(params, inputs):
    tokens, head = inputs
    return mlp({**params, "head": params["heads"][head[0]]}, params["table"][tokens])


def test_all_read_rows_are_frozen_and_a_table_of_heads_may_grow():
    heads = OLD[:12].reshape(3, WIDTH, 4)
    params = {"hidden": PARAMS["hidden"], "table": OLD[:9], "heads": heads[:2]}
    task = Task(with_heads, cross_entropy, (np.arange(6), np.zeros(6, int)), np.zeros(6, int))
    method = methods.kl_budget(samples=2)
    state = method.after_task(KEY, method.init(params, task), params, task)
    np.testing.assert_array_equal(np.flatnonzero(state.plan.curvature.lookups["table"]), range(6))

    grown = {**params, "heads": heads}
    curvature = method.before_task(KEY, state, grown, task).plan.curvature
    kept = jaxcl.project_params(curvature, {**grown, "heads": 2 * heads}, max_estimated_kl=0.01)
    np.testing.assert_array_equal(kept["heads"], [heads[0], *(2 * heads[1:])])


@pytest.mark.parametrize(
    "option", [{"max_kl": 0}, {"growth": 2}, {"rank": 0}, {"every": 0}, {"likelihood": "other"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        methods.kl_budget(**option)


def test_regression_needs_another_likelihood():
    task = TASKS[0].replace(labels=OLD[:64, :4])
    methods.kl_budget(likelihood="gaussian").init(PARAMS, task)
    methods.kl_budget().init(PARAMS, task.replace(labels=jax.nn.one_hot(TASKS[0].labels, 4)))
    with pytest.raises(ValueError, match="likelihood='gaussian'"):
        methods.kl_budget().init(PARAMS, task)


def test_a_network_that_predicts_with_batch_statistics_draws_no_warning(recwarn):
    def normalized(params, x):
        return jax.nn.standardize(x @ params["hidden"], axis=0) @ params["head"]

    task, method = TASKS[0].replace(apply_fn=normalized), methods.kl_budget()
    method.after_task(KEY, method.init(PARAMS, task), PARAMS, task)
    assert not recwarn.list
