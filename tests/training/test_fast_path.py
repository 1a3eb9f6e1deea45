import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl import methods, training
from jaxcl._tracing.model import trace_model
from jaxcl.methods import Step, Variables
from jaxcl.methods.projection.step import CONSTRAINED_STEP, Constraint, Release, identity_scalings
from jaxcl.testing import assert_orthogonal
from jaxcl.training.fast_path import reduced_problem
from jaxcl.training.optimizers import Rates
from jaxcl.training.problem import Problem
from tests.common import (
    KEY,
    WIDTH,
    assert_full_precision,
    equations,
    init_params,
    make_task,
    mlp,
    normal,
    orthonormal,
    padded_subspace,
    relative_change,
    run_epoch,
    unrounded,
)

BASIS = orthonormal(np.random.default_rng(0), WIDTH, WIDTH)
TASK = make_task(0, BASIS)
# The fast path and the chain round other numbers, so they agree closely only on this model.
EXACT_TASK = TASK.replace(apply_fn=unrounded(mlp))
RATE, BATCH = 0.1, 4
RATES = Rates(RATE, RATE, RATE)


def subspaces(params, task, rank):
    layout = trace_model(task.apply_fn, params, task.inputs).layout
    layers = {
        path: padded_subspace(
            orthonormal(np.random.default_rng(0), leaf.width, min(rank, leaf.width))
        )
        for path, leaf in layout.layers.items()
    }
    return jaxcl.Subspaces(layers, {}, layout, jnp.int32(1))


def problem_of(*, rank=8, scaling=None, release=False, params=None, task=TASK):
    """Overlapping scaled spaces, with Q away from I and W away from its start, as within a task."""
    rng, params = np.random.default_rng(1), params or init_params()
    plan, extra = (
        Constraint(subspaces(params, task, rank - 2 * release), penalty_weight=0.05),
        {},
    )
    for path, leaf in plan.protected.layout.layers.items():
        columns = orthonormal(np.random.default_rng(0), leaf.width, rank)
        if scaling:
            spaces = [
                np.pad(columns @ orthonormal(rng, rank, 7), ((0, 0), (0, 1))) for _ in range(2)
            ]
            plan.scaled[path], plan.scaling_rates[path] = jnp.asarray(spaces), 1.5 + len(extra) / 2
            identity = identity_scalings(plan.scaled[path], diagonal=scaling == "diagonal")
            extra[path] = identity + 0.05 * normal(rng, *identity.shape)
        if release:
            start = leaf.to_matrix(params[path]) + 0.1 * normal(rng, leaf.width, leaf.outputs)
            held = jnp.asarray([columns[:, -2:], columns[:, -2:] * [0, 1]], jnp.float32)
            plan.released[path] = Release(padded_subspace(columns[:, -2:], 2), held, start)
    return Problem.start(CONSTRAINED_STEP, task, plan, Variables(params, extra))


def one_epoch(problem, batch_size=BATCH):
    return run_epoch(problem, batch_size=batch_size, rates=RATES)


def assert_fast_equals_plain(problem, *, reduced, bulk, batch_size=BATCH):
    fast = reduced_problem.speed_up(problem, batch_size=batch_size)
    assert (set(fast.plan.layers), set(fast.task.inputs[1])) == (reduced, bulk)
    with jax.default_matmul_precision("highest"):
        (fast, fast_loss), (plain, plain_loss) = (
            one_epoch(fast, batch_size),
            one_epoch(problem, batch_size),
        )
    chex.assert_trees_all_close(fast.read()[1], plain.variables, atol=2e-5)
    assert fast_loss == pytest.approx(plain_loss, rel=1e-5)
    return plain


def test_the_constrained_step_is_the_optax_chain():
    problem = problem_of()
    params = problem.variables.params
    chain = optax.chain(jaxcl.project_gradients(problem.plan.protected), optax.sgd(RATE))
    updates, _ = chain.update(jax.grad(TASK.loss)(params), chain.init(params), params)
    _, variables, _, _ = CONSTRAINED_STEP.take_step(
        problem.optimizer.at(RATES),
        problem.plan,
        problem.variables,
        problem.opt_state,
        Step(KEY, TASK),
    )
    chex.assert_trees_all_close(variables.params, optax.apply_updates(params, updates), atol=1e-6)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"rank": 0},
        {"rank": WIDTH, "scaling": "full"},
        {"scaling": "diagonal"},
        {"scaling": "full"},
        {"scaling": "diagonal", "release": True},
        {"scaling": "full", "release": True},
    ],
    ids=str,
)
def test_each_fast_path_equals_the_plain_step(case):
    problem = problem_of(**case)
    plain = assert_fast_equals_plain(problem, reduced={"hidden", "head"}, bulk={"hidden"})
    before, after = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(p.variables)])
        for p in (problem, plain)
    )
    assert relative_change(after, before) > 0.02


def test_with_a_short_last_batch_and_a_layer_left_plain():
    problem = problem_of(scaling="full", release=True)
    assert_fast_equals_plain(problem, reduced={"hidden"}, bulk={"hidden"}, batch_size=10)


def test_data_too_large_for_bulk_is_multiplied_step_by_step(monkeypatch):
    monkeypatch.setattr(reduced_problem, "_MAX_BULK_BYTES", 100)
    assert_fast_equals_plain(problem_of(), reduced={"hidden", "head"}, bulk=set())


def test_a_wide_layer_of_low_rank_keeps_its_thin_basis(monkeypatch):
    monkeypatch.setattr(reduced_problem, "_MAX_FREE_RANK", 4)
    problem = problem_of(rank=2)
    assert reduced_problem.speed_up(problem, batch_size=BATCH) is problem


def test_inputs_that_depend_on_the_batch_are_not_done_in_bulk():
    task = TASK.replace(apply_fn=lambda params, inputs: mlp(params, inputs - inputs.mean(axis=0)))
    assert_fast_equals_plain(problem_of(task=task), reduced={"hidden", "head"}, bulk=set())


def test_with_a_convolution_a_bias_a_shared_layer_and_a_free_head():
    def apply_fn(params, inputs):
        maps = jax.lax.conv(inputs.reshape(-1, 4, 2, 2), params["conv"], (1, 1), "SAME")
        hidden = jnp.tanh(maps.reshape(len(inputs), -1) @ params["hidden"].T + params["bias"])
        return jnp.tanh(hidden @ params["hidden"].T) @ params["head"]

    conv = jnp.asarray(normal(np.random.default_rng(2), 4, 4, 2, 2) / 4)
    params = {**init_params(), "conv": conv, "bias": jnp.ones(WIDTH)}
    # The old task did not use the head.
    old_task = TASK.replace(apply_fn=lambda p, x: apply_fn({**p, "head": jnp.eye(WIDTH)}, x))
    problem = problem_of(scaling="full", params=params, task=old_task)
    problem = problem.replace(task=TASK.replace(apply_fn=apply_fn))
    plain = assert_fast_equals_plain(problem, reduced={"hidden"}, bulk=set())
    np.testing.assert_array_equal(plain.variables.params["bias"], 1)
    assert relative_change(plain.variables.params["head"], params["head"]) > 0.02


def test_a_changed_rule_is_never_bypassed():
    problem = problem_of().replace(rule=CONSTRAINED_STEP._replace(penalty=lambda *_: 1.0))
    assert reduced_problem.speed_up(problem, batch_size=BATCH) is problem


def fast_step(precision, **case):
    """One step of a model whose layers ask for a precision, and the variables that it takes."""

    def apply_fn(params, inputs):
        hidden = jnp.tanh(jnp.dot(inputs, params["hidden"], precision=precision))
        return jnp.dot(hidden, params["head"], precision=precision)

    problem = problem_of(task=TASK.replace(apply_fn=apply_fn), **case)
    fast = reduced_problem.speed_up(problem, batch_size=BATCH)
    sgd, step = fast.optimizer.at(RATES), Step(KEY, fast.task.take(jnp.arange(BATCH)))
    return lambda v: fast.rule.take_step(sgd, fast.plan, v, fast.opt_state, step), fast.variables


@pytest.mark.parametrize("precision", ["highest", "F16_F16_F16"])
def test_the_fast_step_pins_its_products_if_the_model_does_or_names_an_algorithm(precision):
    assert_full_precision(*fast_step(precision, scaling="full", release=True))


@pytest.mark.parametrize(
    ("precision", "expected"), [(None, None), ("high", (jax.lax.Precision.HIGH,) * 2)]
)
def test_the_fast_step_is_otherwise_as_cheap_as_the_models_layers(precision, expected):
    step, variables = fast_step(precision, scaling="full")
    with jax.default_matmul_precision(None):
        traced = equations(jax.make_jaxpr(step)(variables))
    assert {e.params["precision"] for e in traced if "precision" in e.params} == {expected}


def test_rounded_layers_do_not_move_the_protected_directions():
    """It shows this only where products are rounded, as with --emulate."""
    params = init_params()
    spaces, batches = subspaces(params, TASK, 8), np.tile(np.arange(64), 50).reshape(-1, BATCH)
    fast = training.fast_sgd(params, TASK, spaces, batch_size=BATCH)
    fast, losses = fast.take_steps(KEY, batches, learning_rate=RATE)
    assert np.mean(losses[-16:]) < 0.5 * np.mean(losses[:16])
    assert_orthogonal(jax.tree.map(jnp.subtract, fast.params, params), spaces, rtol=1e-6)


def test_a_users_own_loop_reaches_the_fast_path_and_gets_the_optax_chain():
    params = init_params()
    spaces, batches = subspaces(params, EXACT_TASK, 8), np.arange(64).reshape(-1, BATCH)
    fast = training.fast_sgd(params, EXACT_TASK, spaces, batch_size=BATCH)
    assert fast._problem.frames
    fast, first = fast.take_steps(KEY, batches[:8], learning_rate=RATE)
    fast, second = fast.take_steps(KEY, batches[8:], learning_rate=RATE)

    chain, losses = optax.chain(jaxcl.project_gradients(spaces), optax.sgd(RATE)), []
    for batch in batches:
        loss, gradients = jax.value_and_grad(EXACT_TASK.take(batch).loss)(params)
        params = optax.apply_updates(params, chain.update(gradients, chain.init(params), params)[0])
        losses.append(loss)
    chex.assert_trees_all_close(fast.params, params, atol=2e-5)
    np.testing.assert_allclose(np.concatenate([first, second]), losses, rtol=1e-4)


def test_so_does_a_whole_method():
    method, params = methods.trgp(energy=0.9, projection_threshold=0.1), init_params()
    state = method.after_task(KEY, method.init(params, EXACT_TASK), params, EXACT_TASK)
    state = method.before_task(KEY, state, params, EXACT_TASK)
    fast = training.fast_sgd(params, EXACT_TASK, state, batch_size=BATCH, method=method)
    fast, _ = fast.take_steps(KEY, np.arange(BATCH)[None], learning_rate=RATE)

    sgd, variables = optax.sgd(RATE), Variables(params, state.extra)
    opt_state, step = (
        method.step.optimizer(sgd).init(variables),
        Step(KEY, EXACT_TASK.take(np.arange(4))),
    )
    _, variables, _, _ = method.step.take_step(sgd, state.plan, variables, opt_state, step)
    assert state.extra
    chex.assert_trees_all_close(Variables(fast.params, fast.state.extra), variables, atol=2e-5)


@pytest.mark.parametrize("batches", [[[0, 64]], [[-1, 2]], [0, 1], [[0.0, 1.0]]])
def test_batches_that_jax_would_silently_clip_are_refused(batches):
    params = init_params()
    fast = training.fast_sgd(params, TASK, subspaces(params, TASK, 8), batch_size=BATCH)
    with pytest.raises(ValueError, match="batches must"):
        fast.take_steps(KEY, batches, learning_rate=RATE)
