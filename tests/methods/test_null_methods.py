"""Adam-NSCL and LRFR, in a user's own loop."""

import functools
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcl import methods
from jaxcl._networks.layers import cross_entropy
from jaxcl.methods import Step, Task, Variables
from jaxcl.methods.null_space.lrfr import keep_strongest
from jaxcl.testing import assert_outputs_unchanged
from tests.common import KEY, normal

WIDTH = 32
RNG = np.random.default_rng(0)
PARAMS = {
    "hidden": {"kernel": normal(RNG, WIDTH, WIDTH) / 6, "bias": np.zeros(WIDTH, np.float32)},
    "norm": {"scale": 1 + normal(RNG, WIDTH) / 10},
    "head": normal(RNG, WIDTH, 4) / 6,
}
UNITS = [["hidden/kernel", "norm/scale", "hidden/bias"]]
ADAM = optax.chain(optax.add_decayed_weights(1e-3), optax.adam(0.02))


def apply_fn(params, inputs):
    hidden = inputs @ params["hidden"]["kernel"] + params["hidden"]["bias"]
    return jnp.tanh(hidden) * params["norm"]["scale"] @ params["head"]


TASKS = [Task(apply_fn, cross_entropy, normal(RNG, 4, WIDTH), RNG.permutation(4)) for _ in range(3)]
METHODS = {
    "adam_nscl": methods.adam_nscl(energy=1.0),
    "adam_nscl per task": methods.adam_nscl(energy=1.0, norm_layers="per_task", normalize=True),
    "lrfr": methods.lrfr(energy=1.0, sparsity=1e-2),
    "lrfr frozen": methods.lrfr(energy=1.0, norm_layers="frozen", units=UNITS),
    "lrfr norm scales": methods.lrfr(energy=1.0, ranking="norm_scales", units=UNITS, sparsity=1e-2),
}


@functools.partial(jax.jit, static_argnums=0)
def descend(rule, plan, params, task):
    def step(carry, _):
        return rule.take_step(ADAM, *carry, Step(KEY, task))[:3], None

    variables = Variables(params, None)
    start = (plan, variables, rule.optimizer(ADAM).init(variables))
    return jax.lax.scan(step, start, length=60)[0][1].params


def learn(method, tasks=TASKS):
    """Yields the state and parameters after each stage, and says whether it ended a task."""
    params, state = PARAMS, method.init(PARAMS, tasks[0])
    for task in tasks:
        for prepare in (method.before_task, *method.later_stages):
            state = prepare(KEY, state, params, task)
            params = descend(method.step, state.plan, params, task)
            yield state, params, False
        state = method.after_task(KEY, state, params, task)
        yield state, params, True


@functools.cache
def history(name):
    return list(learn(METHODS[name]))


@pytest.mark.parametrize("name", METHODS)
def test_every_stage_and_pruning_leave_old_outputs_unchanged(name):
    method, finished = METHODS[name], []
    for state, params, is_finished in history(name):
        for index, old in enumerate(finished):
            now = method.task_params(state, params, index)
            assert_outputs_unchanged(apply_fn, old, now, TASKS[index].inputs)
        if is_finished:
            finished.append(method.task_params(state, params, len(finished)))
    assert all(task.loss(params) < 0.3 for task, params in zip(TASKS, finished, strict=True))
    json.dumps(method.report(state), allow_nan=False)


@pytest.mark.parametrize("name", ["lrfr", "lrfr norm scales"])
def test_a_pruned_unit_is_silent_and_keeps_its_weights(name):
    (_, sparse, _), (_, tuned, _), (first, _, _), *_, (last, _, _) = history(name)
    masks = [np.asarray(task.masks["hidden/kernel"]) for task in last.memory.tasks]
    assert [mask.sum() for mask in masks] == [WIDTH // 2] * 3
    pruned = ~masks[0]
    np.testing.assert_array_equal(*(p["hidden"]["kernel"][:, pruned] for p in (sparse, tuned)))
    np.testing.assert_array_equal(first.memory.null.moments.layers["head"].gram[pruned], 0)


def test_a_unit_that_one_task_pruned_serves_a_later_one():
    name = "lrfr norm scales"
    last, _, _ = history(name)[-1]
    masks = [np.asarray(task.masks["hidden/kernel"]) for task in last.memory.tasks]
    revived = np.flatnonzero(~masks[0] & (masks[1] | masks[2]))
    assert revived.size
    assert np.all(np.diag(last.memory.null.moments.layers["head"].gram)[revived] > 0)
    assert METHODS[name].report(last).diagnostics["mask_overlap"][0] == np.mean(masks[0][masks[1]])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lrfr", np.linalg.norm(PARAMS["hidden"]["kernel"], axis=0).sum()),
        ("lrfr norm scales", np.abs(PARAMS["norm"]["scale"]).sum()),
    ],
)
def test_only_the_first_stage_has_the_sparsity_penalty(name, expected):
    penalties = [
        METHODS[name].step.penalty(state.plan, Variables(PARAMS, None), None)
        for state, _, _ in history(name)[:2]
    ]
    assert penalties == [pytest.approx(1e-2 * expected), 0]


def test_a_weight_that_only_a_later_task_cannot_project_is_not_freed():
    odd = TASKS[1].replace(apply_fn=lambda p, x: apply_fn({**p, "head": jnp.tanh(p["head"])}, x))
    method = METHODS["adam_nscl per task"]
    finished = [(s, p) for s, p, done in learn(method, [TASKS[0], odd, TASKS[2]]) if done]
    then, now = (method.task_params(*finished[when], 0) for when in (0, 2))
    assert_outputs_unchanged(apply_fn, then, now, TASKS[0].inputs)


def test_no_layer_loses_all_its_units():
    scores = {"weak": np.array([0.1, 0.2]), "strong": np.array([4.0, 1, 3, 2, 5, 6])}
    jointly, apart = (keep_strongest(scores, keep=0.5, jointly=flag) for flag in (True, False))
    assert [mask.tolist() for mask in jointly.values()] == [[0, 1], [1, 0, 1, 0, 1, 1]]
    assert [mask.tolist() for mask in apart.values()] == [[0, 1], [1, 0, 0, 0, 1, 1]]
    assert [m.sum() for m in keep_strongest(scores, keep=0.01, jointly=False).values()] == [1, 1]


def test_the_ewc_term_is_the_sum_over_tasks_and_is_absent_at_weight_zero():
    method = methods.adam_nscl(energy=1.0, norm_layers="ewc", ewc_weight=3.0)
    finished = [(state, params) for state, params, done in learn(method, TASKS[:2]) if done]

    def by_hand(params):
        total = 0
        for task, (_, old) in zip(TASKS, finished, strict=False):
            own = task.replace(labels=apply_fn(old, task.inputs).argmax(axis=1))
            gradients = jax.grad(own.loss)(old)
            for pick in (lambda p: p["norm"]["scale"], lambda p: p["hidden"]["bias"]):
                total += 3 * jnp.sum(4 * pick(gradients) ** 2 * (pick(params) - pick(old)) ** 2)
        return total

    def ours(params):
        return method.step.penalty(finished[-1][0].plan, Variables(params, None), None)

    chex.assert_trees_all_close(
        jax.grad(ours)(PARAMS), jax.grad(by_hand)(PARAMS), rtol=1e-2, atol=1e-12
    )
    free, per_task = (
        list(learn(methods.adam_nscl(energy=1.0, **options), TASKS[:2]))[-1][1]
        for options in ({"norm_layers": "ewc", "ewc_weight": 0.0}, {"norm_layers": "per_task"})
    )
    chex.assert_trees_all_equal(free, per_task)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0.0}, "keep"),
        ({"ranking": "rows"}, "ranking"),
        ({"norm_layers": "ewc"}, "norm_layers"),
        ({"ranking": "norm_scales", "norm_layers": "frozen"}, "needs norm_layers='per_task'"),
        ({"ranking": "norm_scales"}, "finds no units"),
        ({"units": [["hidden/kernal"]]}, "'hidden/kernal'"),
        ({"units": ["hidden/kernel"]}, "lists of paths"),
        ({"units": [["hidden/kernel", "head"]]}, "differ in the size"),
    ],
)
def test_bad_options_are_named_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        methods.lrfr(**options).init(PARAMS, TASKS[0])


def test_units_on_an_input_axis_are_refused():
    task = TASKS[0].replace(apply_fn=lambda p, x: apply_fn(p, x @ p["first"].T))
    with pytest.raises(ValueError, match=r"\['first'\] has inputs there"):
        methods.lrfr(units=[["first"]]).init({**PARAMS, "first": np.eye(WIDTH)}, task)
