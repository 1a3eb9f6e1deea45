"""`limit_forgetting` in the ways that optax transformations are used, and misused."""

import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxcl
from jaxcl._networks.layers import cross_entropy
from jaxcl.testing import measure_kl
from tests.common import KEY, WIDTH, equations, mlp
from tests.limit.common import LABELS, NEW, OLD, PARAMS, mlp_curvature, moved, undamped

MAX_KL = 0.01


def loss(params):
    return cross_entropy(mlp(params, NEW), LABELS)


def limit(**options):
    return jaxcl.limit_forgetting(mlp_curvature(), max_estimated_kl=MAX_KL, **options)


def train(optimizer, steps, *, wrap=jax.jit):
    """The parameters after each step."""

    @wrap
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    path, state = [jax.tree.map(jnp.copy, PARAMS)], optimizer.init(PARAMS)
    for _ in range(steps):
        params, state = step(path[-1], state)
        path.append(params)
    return path[1:]


def predicted(params):
    return float(jaxcl.predicted_kl(mlp_curvature(), params))


def test_training_within_the_limit_learns_more_than_a_repair_or_a_way_back():
    plain = train(optax.adam(0.02), 100)[-1]
    limited = train(optax.chain(optax.adam(0.02), limit()), 100)[-1]
    repaired = jaxcl.project_params(mlp_curvature(), plain, max_estimated_kl=MAX_KL)
    way_back = optax.incremental_update(plain, PARAMS, (MAX_KL / predicted(plain)) ** 0.5)
    assert loss(limited) < loss(repaired) < loss(way_back) < loss(PARAMS)


@pytest.mark.parametrize("max_kl", [1e-4, 1e-3])
def test_a_small_limit_without_damping_is_near_the_measured_divergence(max_kl):
    curvature = undamped(mlp_curvature())
    optimizer = optax.chain(
        optax.adam(0.02), jaxcl.limit_forgetting(curvature, max_estimated_kl=max_kl)
    )
    assert max_kl / 1.5 < measure_kl(mlp, PARAMS, train(optimizer, 100)[-1], [OLD]) < 1.5 * max_kl


def test_damping_holds_where_terms_beyond_the_second_order_would_matter():
    def divergence(curvature):
        last = jaxcl.limit_forgetting(curvature, max_estimated_kl=MAX_KL)
        return measure_kl(mlp, PARAMS, train(optax.chain(optax.adam(0.02), last), 100)[-1], [OLD])

    assert divergence(mlp_curvature()) < MAX_KL < divergence(undamped(mlp_curvature())) / 3


@pytest.mark.parametrize("stateless", [False, True])
def test_an_update_leads_to_the_projected_parameters(stateless):
    start = moved(PARAMS, 0.01)
    updates, transformation = (
        optax.tree.sub(moved(PARAMS, 0.5, 2), PARAMS),
        limit(stateless=stateless),
    )
    limited, _ = transformation.update(updates, transformation.init(start), start, value=1.0)
    wanted = jaxcl.project_params(
        mlp_curvature(), optax.tree.add(start, updates), max_estimated_kl=MAX_KL
    )
    chex.assert_trees_all_close(optax.apply_updates(start, limited), wanted, atol=1e-5)


def test_every_third_step_is_projected_unless_a_step_says_otherwise():
    kls = np.array([predicted(p) for p in train(optax.chain(optax.adam(0.1), limit(every=3)), 6)])
    np.testing.assert_array_equal(kls < 1.001 * MAX_KL, [False, False, True] * 2)
    updates, _ = limit(every=3).update(PARAMS, limit(every=3).init(PARAMS), PARAMS, project=True)
    assert predicted(optax.apply_updates(PARAMS, updates)) == pytest.approx(MAX_KL, rel=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.MultiSteps(optax.chain(optax.adamw(0.1), limit()), 2),
        lambda: optax.chain(
            optax.MultiSteps(optax.adamw(0.1), 2).gradient_transformation(), limit()
        ),
        lambda: optax.apply_if_finite(optax.chain(optax.sgd(1.0, 0.9), limit()), 1),
        lambda: optax.chain(
            optax.adam(0.1),
            optax.inject_hyperparams(jaxcl.limit_forgetting)(
                mlp_curvature(), max_estimated_kl=MAX_KL
            ),
        ),
    ],
    ids=["inside MultiSteps", "after MultiSteps", "apply_if_finite", "inject_hyperparams"],
)
def test_wrappers_keep_every_step_within_the_limit(make):
    assert max(map(predicted, train(make(), 12))) == pytest.approx(MAX_KL, rel=1e-3)


def test_a_donated_train_state_compiles_once_and_calls_no_host():
    optimizer = optax.chain(optax.adamw(0.1), limit(every=2))
    state = TrainState.create(apply_fn=mlp, params=jax.tree.map(jnp.copy, PARAMS), tx=optimizer)
    state = state.replace(step=jnp.int32(0))

    def step(state):
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    traced = jax.make_jaxpr(step)(state)
    assert not traced.effects
    assert "while" not in {equation.primitive.name for equation in equations(traced)}
    assert max(np.size(constant) for constant in traced.consts) <= NEW.size
    chex.clear_trace_counter()
    compiled = jax.jit(chex.assert_max_traces(step, n=1), donate_argnums=0)
    for _ in range(6):
        state = compiled(state)
    assert predicted(state.params) == pytest.approx(MAX_KL, rel=1e-3)
    doubled = optax.tree_map_params(optimizer, lambda leaf: 2 * leaf, state.opt_state)
    chex.assert_trees_all_equal(doubled[1], state.opt_state[1])


def test_an_nnx_optimizer_trains_the_weights_and_freezes_the_biases():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(WIDTH, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(8, 4, rngs=rngs),
    )
    model.eval()
    curvature = jaxcl.collect_curvature(
        KEY,
        lambda model, x: model(x),
        model,
        [OLD],
        likelihood="categorical",
        previous=None,
        batch_norm="frozen",
    )
    chain = optax.chain(
        optax.adamw(0.1), jaxcl.limit_forgetting(curvature, max_estimated_kl=MAX_KL)
    )
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: cross_entropy(model(NEW), LABELS))(model))

    for _ in range(6):
        step(model, optimizer)
    assert jaxcl.predicted_kl(curvature, model) == pytest.approx(MAX_KL, rel=1e-3)
    assert not model.layers[0].bias[...].any()


def test_free_and_frozen_parameters_override_the_curvature():
    transformation = limit(free="head", frozen="hidden")
    updates, _ = transformation.update(PARAMS, transformation.init(PARAMS), PARAMS)
    chex.assert_trees_all_equal(updates, {**PARAMS, "hidden": np.zeros((WIDTH, WIDTH), np.float32)})


def test_updates_keep_a_low_precision():
    params = optax.tree.cast(PARAMS, jnp.bfloat16)
    updates, _ = jax.jit(limit(every=2).update)(params, limit().init(params), params)
    chex.assert_trees_all_equal_dtypes(updates, params)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adamw(1e-4)], ids=["sgd", "adamw"])
def test_a_limit_before_the_optimizer_is_noticed(optimizer):
    with pytest.raises(ValueError, match="Chain it last"):
        train(optax.chain(limit(), optimizer), 5, wrap=lambda step: step)
    with pytest.raises(ValueError, match="Chain it last"):
        train(optax.chain(limit(), optimizer), 5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.chain(optax.contrib.schedule_free_adamw(0.1), limit()),
        lambda: optax.named_chain(("a", optax.contrib.schedule_free_sgd(0.1)), ("b", limit())),
        lambda: optax.MultiSteps(optax.chain(optax.contrib.schedule_free_sgd(0.1), limit()), 2),
        lambda: optax.contrib.schedule_free(optax.chain(optax.sgd(0.5), limit()), 0.5),
    ],
    ids=["chained", "named", "wrapped", "outside"],
)
def test_an_optimizer_with_its_own_copy_of_the_weights_is_refused(make):
    with pytest.raises(ValueError, match="own copy of the weights"):
        train(make(), 30)


def test_what_follows_the_limit_may_shorten_its_steps_but_not_add_to_them():
    clipped = train(optax.chain(optax.adam(0.1), limit(), optax.clip(0.01), optax.scale(0.5)), 30)
    assert max(map(predicted, clipped)) < 1.001 * MAX_KL
    for after in (optax.scale(2.0), optax.add_decayed_weights(-0.1)):
        with pytest.raises(ValueError, match="Chain it last"):
            train(optax.chain(optax.adam(0.01), limit(), after), 30)


def test_going_back_to_older_parameters_is_no_mistake():
    optimizer, params = optax.chain(optax.sgd(0.1), limit()), PARAMS
    state = optimizer.init(params)
    for step in range(12):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates) if step % 2 else PARAMS
    assert loss(params) < loss(PARAMS)


def test_an_earlier_tasks_state_is_refused_and_a_later_ones_is_used():
    later = moved(PARAMS, 0.3)
    curvature = jaxcl.collect_curvature(
        KEY, mlp, later, [OLD], rank=None, likelihood="categorical", previous=mlp_curvature()
    )
    second = jaxcl.limit_forgetting(curvature, max_estimated_kl=MAX_KL)
    with pytest.raises(ValueError, match="again for each task"):
        second.update(PARAMS, limit().init(PARAMS), later)
    with pytest.raises(ValueError, match="again for each task"):
        jax.jit(second.update)(PARAMS, limit().init(PARAMS), later)
    only_updates = jax.jit(lambda *arguments: second.update(*arguments)[0])
    assert np.isnan(only_updates(PARAMS, limit().init(PARAMS), later)["head"]).all()
    other = jaxcl.limit_forgetting(mlp_curvature(3), max_estimated_kl=MAX_KL)
    alone = jaxcl.collect_curvature(
        KEY, mlp, later, [OLD], rank=3, likelihood="categorical", previous=None
    )
    with pytest.raises(ValueError, match="another curvature"):
        jaxcl.limit_forgetting(alone, max_estimated_kl=MAX_KL).update(
            PARAMS, other.init(PARAMS), later
        )
    # So a step that was compiled for the first task also serves the second.
    updates, _ = jax.jit(limit().update)(PARAMS, second.init(later), later)
    new = optax.apply_updates(later, updates)
    assert jaxcl.predicted_kl(curvature, new) == pytest.approx(MAX_KL, rel=1e-3)


def test_a_start_with_other_frozen_parameters_is_refused():
    curvature = jaxcl.collect_curvature(
        KEY, mlp, PARAMS, [OLD], layers="head", likelihood="categorical", previous=None
    )
    with pytest.raises(ValueError, match=r"Frozen parameters, \['hidden'\], have changed"):
        jaxcl.limit_forgetting(curvature, max_estimated_kl=MAX_KL).init(moved(PARAMS, 0.1))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="needs the parameters"):
        limit().update(PARAMS, limit().init(PARAMS))
    with pytest.raises(ValueError, match="every must be"):
        limit(every=0)
    with pytest.raises(ValueError, match="counts no steps"):
        limit(every=2, stateless=True)
    with pytest.raises(TypeError, match="curvature must be Curvature"):
        jaxcl.limit_forgetting(PARAMS, max_estimated_kl=MAX_KL)
    with pytest.raises(ValueError, match="'adapter' was not there"):
        limit().init({**PARAMS, "adapter": PARAMS["head"]})


@pytest.mark.slow
def test_sharded_weights_stay_sharded_and_give_the_same_result():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command, root = [sys.executable, "-m", "tests.limit.on_devices"], Path(__file__).parents[2]
    subprocess.run(command, env=os.environ | devices, cwd=root, check=True, timeout=900)


def test_a_limit_before_accumulated_gradients_is_noticed():
    accumulating = optax.MultiSteps(optax.adam(0.01), 2).gradient_transformation()
    with pytest.raises(ValueError, match="Chain it last"):
        train(optax.chain(limit(), accumulating), 12)
