import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcl import methods
from jaxcl.methods import Step, Variables
from tests.common import (
    CLASSES,
    KEY,
    WIDTH,
    init_params,
    linear_net,
    make_task,
    orthonormal,
    projector,
    relative_change,
    unrounded,
)

BASIS = orthonormal(np.random.default_rng(0), WIDTH, WIDTH)
# Each task shares two input directions with the one before.
TASKS = [make_task(i, BASIS[:, 2 * i : 2 * i + 4], apply_fn=linear_net) for i in range(3)]

small_lmsp = functools.partial(
    methods.lmsp, anchors=3, rank=4, bandwidth=1.0, top_k=2, scaling_rate=1.0
)
PROTECTING = {
    "gpm": methods.gpm(energy=1.0),
    "trgp": methods.trgp(energy=1.0, projection_threshold=0.1),
    "cuber": methods.cuber(energy=1.0, projection_threshold=0.1, correlation_threshold=0.999),
    **{
        f"lmsp {scaling}": small_lmsp(scaling=scaling, correlation_threshold=1.0)
        for scaling in ("diagonal", "full", "merged")
    },
}
SGD, ADAMW = optax.sgd(0.3), optax.adamw(0.03, weight_decay=0.1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def descend(rule, optimizer, plan, variables, task):
    def step(carry, _):
        return rule.take_step(optimizer, *carry, Step(KEY, task))[:3], None

    start = (plan, variables, rule.optimizer(optimizer).init(variables))
    return jax.lax.scan(step, start, length=40)[0][1]


def learn(method, tasks, optimizer=SGD, params=None):
    """A user's own loop. Yields the state and parameters after each task."""
    params = params or init_params()
    state = method.init(params, tasks[0])
    for task in tasks:
        state = method.before_task(KEY, state, params, task)
        params, extra = descend(
            method.step, optimizer, state.plan, Variables(params, state.extra), task
        )
        state = method.after_task(KEY, state.replace(extra=extra), params, task)
        yield state, params


def outputs(method, state, params, index):
    return unrounded(linear_net)(method.task_params(state, params, index), TASKS[index].inputs)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [*((name, SGD) for name in PROTECTING), ("trgp", ADAMW), ("lmsp merged", ADAMW)],
)
def test_a_third_task_leaves_the_first_two_protected(name, optimizer):
    method = PROTECTING[name]
    history = list(learn(method, TASKS, optimizer))
    for index in range(2):
        then, now = (outputs(method, *history[when], index) for when in (index, 2))
        assert relative_change(now, then) < 2e-4
    (_, before), (state, after) = history[1:]
    assert TASKS[2].loss(method.task_params(state, after, 2)) < 0.8 * TASKS[2].loss(before)
    json.dumps(method.report(state), allow_nan=False)


def test_fine_tuning_forgets():
    method = methods.finetune()
    first, _, last = learn(method, TASKS)
    assert relative_change(outputs(method, *last, 0), outputs(method, *first, 0)) > 0.1


@pytest.mark.parametrize("name", ["trgp", "lmsp full", "lmsp merged"])
def test_scaling_learns_a_task_for_which_no_direction_is_free(name):
    tasks = [make_task(seed, BASIS[:, :4], apply_fn=linear_net) for seed in (0, 1)]
    losses = {}
    for method in (PROTECTING["gpm"], PROTECTING[name]):
        state, params = list(learn(method, tasks))[-1]
        losses[method.needs_task_id] = tasks[1].loss(method.task_params(state, params, 1))
    assert losses[True] < 0.5 < 1.5 < losses[False]


def test_inputs_are_collected_through_the_tasks_own_scaling():
    method, task = PROTECTING["trgp"], make_task(1, BASIS[:, :1], apply_fn=linear_net)
    ((state, params),) = learn(method, TASKS[:1])
    state = method.before_task(KEY, state, params, task)
    extra = {
        **state.extra,
        "hidden": jnp.roll(state.extra["hidden"].at[:, 4:].set(0), 1, axis=1).at[:, 0, 3].set(1),
    }
    state = method.after_task(KEY, state.replace(extra=extra), params, task)
    hidden = task.inputs @ method.task_params(state, params, 1)["hidden"]
    assert relative_change(hidden, task.inputs @ params["hidden"]) > 0.5
    (basis,) = (
        state.memory.tasks[1].candidates["head"].spaces.bases(state.memory.subspaces.layers["head"])
    )
    assert relative_change(hidden @ projector(basis), hidden) < 1e-3


RELATED = [make_task(seed, BASIS[:, :4], apply_fn=linear_net, teacher_seed=7) for seed in (0, 1)]


@pytest.mark.parametrize(
    "factory", [small_lmsp, functools.partial(methods.cuber, energy=1.0)], ids=["lmsp", "cuber"]
)
def test_regime_3_improves_a_related_old_task_and_the_penalty_holds_it(factory):
    def old_loss_ratio(**options):
        method = factory(**options)
        (_, first), (state, second) = learn(method, RELATED, optax.sgd(0.03))
        regimes = method.report(state).diagnostics["regimes"]["hidden"]
        return RELATED[0].loss(second) / RELATED[0].loss(first), regimes[2]

    ratio, fired = old_loss_ratio(correlation_threshold=0.1, penalty_weight=0.01)
    assert fired > 0
    assert ratio < 0.85
    ratio, fired = old_loss_ratio(correlation_threshold=0.1, penalty_weight=1.0)
    assert fired > 0
    assert ratio == pytest.approx(1, abs=0.03)
    ratio, fired = old_loss_ratio(correlation_threshold=1.0)
    assert fired == 0
    assert ratio == pytest.approx(1, abs=1e-4)


@pytest.fixture(scope="module")
def released():
    method = methods.cuber(energy=1.0, penalty_weight=2.0)
    ((state, params),) = learn(method, RELATED[:1], optax.sgd(0.03))
    return method, method.before_task(KEY, state, params, RELATED[1]), params


def test_the_penalty_is_an_unsquared_norm_with_a_zero_subgradient(released):
    method, state, params = released

    def penalty(params):
        return method.step.penalty(state.plan, Variables(params, state.extra), None)

    assert not any(gradient.any() for gradient in jax.grad(penalty)(params).values())
    inside, outside = (np.outer(BASIS[:, axis], np.eye(WIDTH)[0]) for axis in (0, 9))
    moved = {**params, "hidden": params["hidden"] + 3 * inside + 5 * outside}
    assert penalty(moved) == pytest.approx(2.0 * 3, rel=1e-4)


def test_cuber_protects_a_space_again_once_the_gradients_disagree(released):
    method, state, params = released
    assert method.after_epoch(KEY, state, params, RELATED[1]) is state
    assert state.plan.protected.ranks == {"hidden": 0, "head": 0}

    opposed = RELATED[1].replace(labels=jnp.argmin(linear_net(params, RELATED[1].inputs), axis=1))
    demoted = method.after_epoch(KEY, state, params, opposed)
    assert not demoted.plan.released
    assert demoted.plan.protected.ranks == {"hidden": 4, "head": 4}
    assert set(demoted.plan.scaled) == {"hidden", "head"}
    assert method.after_epoch(KEY, demoted, params, RELATED[1]) is demoted
    report = method.report(method.after_task(KEY, demoted, params, RELATED[1]))
    assert report.diagnostics["degenerated"] == {"hidden": 1, "head": 1}


@pytest.mark.parametrize("name", ["gpm", "trgp", "lmsp merged"])
def test_each_task_may_have_its_own_head_and_a_bias(name):
    def head_fn(head):
        return lambda params, inputs: (inputs @ params["hidden"] + params["bias"]) @ params[head]

    tasks = [task.replace(apply_fn=head_fn(f"head{i}")) for i, task in enumerate(TASKS)]
    params = {"hidden": init_params()["hidden"], "bias": jnp.ones(WIDTH) / 4}
    params |= {f"head{i}": init_params(i)["head"] for i in range(3)}
    method = PROTECTING[name]
    history = list(learn(method, tasks, params=params))
    for index, task in enumerate(tasks):
        then, now = (
            unrounded(task.apply_fn)(method.task_params(*history[when], index), task.inputs)
            for when in (index, 2)
        )
        assert relative_change(now, then) < 2e-4
        assert task.loss_fn(now, task.labels) < 0.6


@pytest.mark.parametrize(
    ("name", "scaling", "predict", "learn_numbers"),
    [
        # Two layers of width 16. The tasks span 4 directions each, and 6 together.
        # TRGP needs all 6 columns for the second, whose directions are oblique to the old ones.
        # LMSP's local spaces are float16, so two of their numbers count as one.
        ("gpm", None, 0, 2 * 6 * WIDTH),
        ("trgp", 2 * 16, 2 * (16 + 4 + 4 * WIDTH), 2 * (2 * WIDTH + 4 + 6)),
        ("lmsp merged", 2 * 16, 2 * (16 + 4 * WIDTH), 2 * (6 + 2 * 3 * 4 // 2) * WIDTH),
        ("lmsp diagonal", 2 * 2 * 4, 2 * 2 * (4 + 4 * WIDTH), 2 * (6 + 2 * 3 * 4 // 2) * WIDTH),
    ],
)
def test_stored_bytes_are_counted_without_padding(name, scaling, predict, learn_numbers):
    method = PROTECTING[name]
    report = method.report(list(learn(method, TASKS[:2]))[-1][0])
    assert (report.predict_bytes, report.learn_bytes) == (4 * predict, 4 * learn_numbers)
    assert report.diagnostics.get("scaling_numbers") == (scaling and [0, scaling])


def test_old_gradients_are_stored_only_inside_their_space():
    ((state, _),) = learn(small_lmsp(correlation_threshold=0.5), TASKS[:1])
    assert state.memory.tasks[0].candidates["head"].gradients.shape == (3, 4, CLASSES)


def test_a_broken_network_names_its_layer():
    params = {**init_params(), "hidden": jnp.full((WIDTH, WIDTH), jnp.nan)}
    for method in (PROTECTING["gpm"], PROTECTING["lmsp merged"]):
        with pytest.raises(ValueError, match="inputs of layer 'head'"):
            method.after_task(KEY, method.init(params, TASKS[0]), params, TASKS[0])


def test_misuse_raises():
    method = PROTECTING["trgp"]
    ((state, params),) = learn(method, TASKS[:1])
    with pytest.raises(ValueError, match="no task 1"):
        method.task_params(state, params, 1)
    other_use = TASKS[1].replace(apply_fn=lambda p, x: x @ p["hidden"] @ jnp.sin(p["head"]))
    with pytest.raises(ValueError, match=r"uses \['head'\] in another way"):
        method.before_task(KEY, state, params, other_use)
    with pytest.raises(ValueError, match="scaling_rank has 3 values"):
        methods.lmsp(scaling_rank=(1, 2, 3)).init(params, TASKS[0])


@pytest.mark.parametrize(
    "option",
    [{"top_k": -1}, {"scaling": "block"}, {"penalty_weight": -1}, {"cut": 1}, {"scaling_rank": 0}],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        methods.lmsp(**option)


@pytest.mark.parametrize("name", ["gpm", "trgp"])
def test_a_loop_that_skips_before_task_is_still_protected(name):
    method = PROTECTING[name]._replace(before_task=methods.Method().before_task)
    first, second = learn(method, TASKS[:2])
    assert relative_change(outputs(method, *second, 0), outputs(method, *first, 0)) < 2e-4


def test_gpm_takes_an_optimizer_that_names_the_parameters():
    optimizer = optax.adamw(0.03, mask={"hidden": True, "head": False})
    method = PROTECTING["gpm"]
    first, second = learn(method, TASKS[:2], optimizer)
    assert relative_change(outputs(method, *second, 0), outputs(method, *first, 0)) < 2e-4


def test_weight_decay_pulls_a_scaling_towards_the_identity(released):
    method, state, params = released
    doubled = Variables(params, optax.tree.scale(2, state.extra))
    decay = method.step.optimizer(optax.add_decayed_weights(-1.0))
    updates, _ = decay.update(
        optax.tree.zeros_like(doubled), decay.init(doubled), doubled, plan=state.plan
    )
    np.testing.assert_array_equal(
        doubled.extra["head"] + updates.extra["head"], state.extra["head"]
    )
