"""The guard on the weights refuses whatever moves protected directions, and nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxcl
from tests import protected
from tests.common import normal, relative_change, unrounded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
OLD, NEW = normal(RNG, 2, 6, 32)
PARAMS = {"w": normal(RNG, 32, 32) / 6, "bias": normal(RNG, 32), "head": normal(RNG, 32, 2) / 6}
SGD, MOMENTUM, ADAM = optax.sgd(0.05), optax.sgd(0.05, momentum=0.9), optax.adam(1e-3)
MOVED = r"protected directions(.|\n)*jaxcl\.constrain\(jaxcl\.project_gradients"


def apply_fn(params, x):
    return jnp.tanh(x @ params["w"] + params["bias"]) @ params["head"]


def loss(params, x):
    return optax.l2_loss(apply_fn(params, x), x[:, :2]).mean()


@functools.cache
def projection(kind="principal", **options):
    moments = jaxcl.collect_moments(apply_fn, PARAMS, [OLD])
    if kind == "null":
        return jaxcl.project_to_null_space(jaxcl.null_spaces(moments, previous=None, energy=1.0))
    spaces = jaxcl.principal_subspaces(moments, previous=None, energy=1.0)
    return jaxcl.project_gradients(spaces, **options)


def step(optimizer, x, carry):
    params, state = carry
    updates, state = optimizer.update(jax.grad(loss)(params, x), state, params)
    return optax.apply_updates(params, updates), state


def train(optimizer, steps, *, params=PARAMS, state=None, x=NEW):
    """Runs all steps in one compiled loop."""
    carry = params, optimizer.init(params) if state is None else state
    return jax.lax.fori_loop(0, steps, lambda _, carry: step(optimizer, x, carry), carry)


def moved(params, start=PARAMS):
    outputs = (unrounded(apply_fn)(optax.tree.cast(p, "float32"), OLD) for p in (params, start))
    return relative_change(*outputs)


BEHIND = {
    "adam": ADAM,
    "adam at a rate of 1e-5": optax.adam(1e-5),
    "lion": optax.lion(1e-5),
    "rmsprop": optax.rmsprop(1e-4),
    "weight decay": optax.chain(optax.add_decayed_weights(1e-3), SGD),
    "decay of the bias alone": optax.chain(
        optax.add_decayed_weights(1e-3, {"w": False, "bias": True, "head": False}), SGD
    ),
    "clipping": optax.chain(optax.clip(1e-2), SGD),
    "noise": optax.chain(optax.add_noise(1e-6, 0.0, key=0), SGD),
    "accumulated adam": optax.MultiSteps(ADAM, 3).gradient_transformation(),
    "schedule-free": optax.contrib.schedule_free_adamw(1e-3),
}


@pytest.mark.parametrize("name", BEHIND)
def test_what_moves_protected_directions_is_refused_within_a_few_steps(name):
    with pytest.raises(jaxcl.errors.InputError, match=MOVED):
        train(optax.chain(projection(), BEHIND[name]), 6)


def test_a_decay_of_a_millionth_in_each_step_is_refused_before_it_does_harm():
    decay = optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(0.01))
    with pytest.raises(ValueError, match=MOVED):
        train(optax.chain(projection(), decay), 100)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: optax.chain(inner, optax.clip(5e-4)),
        lambda inner: optax.chain(inner, optax.add_decayed_weights(-1e-4)),
        lambda inner: optax.MultiSteps(optax.chain(inner, ADAM), 4),
        lambda inner: optax.apply_if_finite(optax.chain(inner, ADAM), 3),
    ],
    ids=["clipping", "decay", "MultiSteps", "apply_if_finite"],
)
def test_what_acts_after_constrain_is_refused_inside_any_wrapper(wrap):
    with pytest.raises(ValueError, match=MOVED):
        train(wrap(jaxcl.constrain(projection(), ADAM)), 12)


@pytest.mark.parametrize("kind", ["principal", "null"])
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, functools.partial(jax.jit, donate_argnums=0)],
    ids=["eager", "jit", "donating"],
)
def test_a_loop_of_steps_raises_before_it_gives_nan(kind, transform):
    optimizer = optax.chain(projection(kind), ADAM)
    run, carry = transform(functools.partial(step, optimizer, NEW)), jax.device_put(PARAMS)
    carry = run((carry, optimizer.init(carry)))
    assert np.isfinite(carry[0]["w"]).all()
    with pytest.raises(ValueError, match=MOVED):
        run(carry)


def test_a_late_fault_is_reported_too():
    optimizer = optax.chain(projection(), optax.conditionally_transform(ADAM, lambda n: n > 150))
    optimizer = optax.chain(optimizer, optax.scale(-0.05))
    state = TrainState.create(apply_fn=apply_fn, params=PARAMS, tx=optimizer)

    @jax.jit
    def run(state):
        return state.apply_gradients(grads=jax.grad(loss)(state.params, NEW))

    state = functools.reduce(lambda state, _: run(state), range(150), state)
    with pytest.raises(ValueError, match=MOVED):
        functools.reduce(lambda state, _: run(state), range(100), state)


def test_an_nnx_optimizer_raises_too():
    model = nnx.Linear(32, 2, rngs=nnx.Rngs(0))
    moments = jaxcl.collect_moments(nnx.Linear.__call__, model, [OLD])
    spaces = jaxcl.principal_subspaces(moments, previous=None)
    chain = optax.chain(jaxcl.project_gradients(spaces), ADAM)
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)

    @nnx.jit
    def run(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(NEW) ** 2))(model))

    with pytest.raises(ValueError, match=MOVED):
        [run(model, optimizer) for _ in range(4)]


def test_a_step_that_hides_its_state_gives_nan_and_the_next_collector_names_the_cause():
    params = jax.jit(lambda: train(optax.chain(projection(), ADAM), 4)[0])()
    assert np.isnan(params["w"]).all()
    with pytest.raises(ValueError, match="outside jit to see the cause"):
        jaxcl.collect_moments(apply_fn, params, [NEW])


def test_a_chain_needs_the_parameters_and_a_direct_call_does_not():
    chain = optax.chain(projection(), ADAM)
    with pytest.raises(ValueError, match=r"update\(gradients, state, params\)"):
        chain.update(PARAMS, chain.init(PARAMS))
    for alone in (projection(), jaxcl.constrain(projection(), ADAM)):
        updates, _ = alone.update(PARAMS, alone.init(PARAMS))
        assert moved(optax.apply_updates(PARAMS, updates)) < 1e-4


@pytest.mark.parametrize("name", ["embed", "left", "experts", "bias"])
def test_every_kind_of_parameter_is_watched(name):
    params, watched = protected.PARAMS, jaxcl.project_gradients(protected.subspaces(protected.OLD))
    update = jax.jit(watched.update)
    _, state = update(params, watched.init(params), params)
    update(params, state, {**params, "new_head": 2 * params["new_head"]})
    with pytest.raises(ValueError, match=MOVED):
        update(params, state, {**params, name: 1.001 * params[name]})


@pytest.mark.parametrize(
    ("optimizer", "x"),
    [(SGD, NEW), (MOMENTUM, OLD), (MOMENTUM, np.vstack([OLD, NEW]))],
    ids=["sgd", "momentum on a task that conflicts", "momentum on one that conflicts in part"],
)
def test_chained_sgd_stays_legal_and_exact_for_100_000_steps(optimizer, x):
    params, _ = train(optax.chain(projection(), optimizer), 100_000, x=x)
    assert moved(params) < 1e-3


def test_steps_that_are_mostly_rounded_away_raise_no_alarm():
    params, _ = train(optax.chain(projection(), optax.sgd(1e-6)), 20_000)
    assert moved(params) < 1e-3


LEGAL = {
    "a schedule and a norm": lambda p: optax.chain(
        p, optax.clip_by_global_norm(0.1), optax.sgd(optax.cosine_decay_schedule(0.1, 500), 0.9)
    ),
    "projection last": lambda p: optax.chain(optax.adamw(1e-2), p),
    "an average": lambda p: optax.chain(jaxcl.constrain(p, ADAM), optax.ema(0.9)),
    "schedule-free": lambda p: optax.contrib.schedule_free(jaxcl.constrain(p, ADAM), 0.1),
    "accumulation": lambda p: optax.MultiSteps(optax.chain(p, SGD), 4),
}


@pytest.mark.parametrize("name", LEGAL)
def test_exact_optimizers_raise_no_alarm(name):
    params, _ = train(LEGAL[name](projection()), 1000)
    assert moved(params) < 1e-4
    assert loss(params, NEW) < 0.5 * loss(PARAMS, NEW)


def test_freed_parameters_and_a_divergence_raise_no_alarm():
    decayed = optax.chain(projection(free=("w", "bias", "head")), optax.adamw(1e-2))
    assert moved(train(decayed, 20)[0]) > 0.1
    diverged, _ = train(optax.chain(projection(), SGD), 5, x=NEW * np.nan)
    assert np.isnan(diverged["w"]).all()


def test_zero_weights_under_a_gradient_that_is_all_protected_raise_no_alarm():
    zeros = {**PARAMS, "head": 0 * PARAMS["head"]}
    assert (
        not train(optax.chain(projection(), SGD), 5000, params=zeros, x=OLD)[0]["head"].max() > 1e-3
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optax.chain(p, optax.sgd(0.05, momentum=0.9)),
        lambda p: optax.chain(jaxcl.constrain(p, ADAM), optax.ema(0.9)),
        lambda p: optax.contrib.schedule_free(jaxcl.constrain(p, ADAM), 0.1),
    ],
    ids=["momentum", "an average", "schedule-free"],
)
def test_state_that_is_carried_over_behind_the_projection_is_refused(make):
    empty = jaxcl.empty_subspaces(apply_fn, PARAMS, OLD, max_rank=8)
    optimizer = make(jaxcl.project_gradients(empty))
    params, state = train(optimizer, 10, x=OLD)
    moments = jaxcl.collect_moments(apply_fn, params, [OLD])
    spaces = jaxcl.principal_subspaces(moments, previous=None, max_rank=8)
    with pytest.raises(ValueError, match="momentum from an earlier task"):
        train(optimizer, 4, params=params, state=jaxcl.replace_subspaces(state, spaces))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_rounding_of_narrow_weights_does_not_add_up(dtype):
    start = optax.tree.cast(jax.device_put(PARAMS), dtype)
    optimizer = jaxcl.constrain(projection(), optax.sgd(0.01))
    params, state = train(optimizer, 3000, params=start)
    assert params["w"].dtype == dtype
    assert moved(params, start) < 2 * jnp.finfo(dtype).eps
    assert loss(params, NEW) < 0.1 * loss(start, NEW)
    assert jax.tree.structure(optax.tree_map_params(optimizer, abs, state)) == (
        jax.tree.structure(state)
    )
    for refused in (
        optax.chain(projection(), SGD),
        jaxcl.constrain(projection(stateless=True), SGD),
    ):
        with pytest.raises(ValueError, match=f"is {jnp.dtype(dtype).name}, and rounding"):
            train(refused, 1, params=start)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_guard_calls_no_host_and_has_no_branch(platform):
    optimizer = optax.chain(projection(), SGD)
    run = jax.jit(functools.partial(step, optimizer, NEW))
    text = jax.export.export(run, platforms=[platform])(
        (PARAMS, optimizer.init(PARAMS))
    ).mlir_module()
    assert not any(word in text for word in ("callback", "stablehlo.case", "stablehlo.while"))


def test_adam_does_not_exploit_the_round_off_of_a_task_that_conflicts():
    params, _ = train(jaxcl.constrain(projection(), optax.adam(1e-2)), 5000, x=OLD)
    as_predicted = (jax.jit(apply_fn)(weights, OLD) for weights in (params, PARAMS))
    assert relative_change(*as_predicted) < 1e-4
