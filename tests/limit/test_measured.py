"""A limit that a probe measures."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import jaxcl
from jaxcl._networks.layers import cross_entropy
from jaxcl.testing import measure_kl
from tests.common import WIDTH, mlp, normal
from tests.limit.common import (
    LABELS,
    NEW,
    OLD,
    PARAMS,
    curvature_of,
    mlp_curvature,
    moved,
    trained,
    undamped,
)

MAX_KL = 0.02
HELD_OUT, FRESH = (
    normal(np.random.default_rng(seed), 256, WIDTH) * OLD.std(axis=0) for seed in (7, 8)
)


def loss(params):
    return cross_entropy(mlp(params, NEW), LABELS)


@functools.cache
def probe():
    return jaxcl.collect_probe(mlp, PARAMS, [HELD_OUT[:100], HELD_OUT[100:200], HELD_OUT[200:]])


def limit(curvature=None, **options):
    options = {"max_kl": MAX_KL, "probe": probe(), **options}
    return jaxcl.limit_forgetting(curvature or mlp_curvature(), **options)


def share_used(params, inputs=HELD_OUT):
    return measure_kl(mlp, PARAMS, params, [inputs]) / MAX_KL


def shares_of_all_steps(optimizer, loss=lambda params, step: loss(params), steps=150):
    def step(carry, index):
        updates, state = optimizer.update(jax.grad(loss)(carry[0], index), carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        old, new = (jax.nn.log_softmax(mlp(p, HELD_OUT)) for p in (PARAMS, params))
        return (params, state), optax.losses.kl_divergence_with_log_targets(new, old).mean()

    return jax.lax.scan(step, (PARAMS, optimizer.init(PARAMS)), np.arange(steps))[1] / MAX_KL


@pytest.mark.parametrize("factor", [1e-4, 1, 1e4])
def test_training_ends_at_the_limit_however_wrong_the_estimate_is(factor):
    curvature = undamped(mlp_curvature())
    layers = {p: x._replace(trace=factor * x.trace) for p, x in curvature.layers.items()}
    optimizer = optax.chain(optax.adam(0.02), limit(curvature.replace(layers=layers)))
    params, state = trained(optimizer, PARAMS, loss)
    assert 0.7 < share_used(params) < 1.25
    assert share_used(params, FRESH) < 2
    assert 0.7 * MAX_KL < optax.tree.get(state, "kl") <= MAX_KL
    assert loss(params) < 0.8 * loss(PARAMS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.chain(optax.adam(0.003), limit()),
        lambda: optax.chain(optax.sgd(30.0), limit()),
        lambda: optax.chain(optax.adam(optax.linear_schedule(0, 0.1, 20, 50)), limit()),
        lambda: optax.MultiSteps(optax.chain(optax.adamw(0.05), limit()), 3),
        lambda: optax.chain(
            optax.MultiSteps(optax.adam(0.05), 3).gradient_transformation(), limit()
        ),
        lambda: optax.chain(
            optax.adam(0.02),
            optax.inject_hyperparams(jaxcl.limit_forgetting)(
                mlp_curvature(), max_kl=MAX_KL, probe=probe()
            ),
        ),
    ],
    ids=["slow", "wild", "late", "inside MultiSteps", "after MultiSteps", "inject_hyperparams"],
)
def test_training_may_stop_at_any_step(make):
    assert 0.7 < shares_of_all_steps(make()).max() < 1.25


def test_measuring_every_step_holds_through_a_sudden_conflict():
    def changing(params, step):
        return jnp.where(
            step < 100, loss(params), cross_entropy(mlp(params, HELD_OUT), 0 * LABELS.repeat(8))
        )

    optimizer = optax.chain(optax.adam(0.05), limit(measure_every=1))
    assert 0.9 < shares_of_all_steps(optimizer, changing).max() < 1.001


def test_a_calm_run_is_measured_rarely():
    _, state = trained(optax.chain(optax.adam(0.003), limit()), PARAMS, loss, 400)
    assert state[1].control.interval == 20


def test_each_probe_has_its_own_limit():
    probes = [probe(), jaxcl.collect_probe(mlp, PARAMS, [NEW])]
    optimizer = optax.chain(optax.adam(0.02), limit(probe=probes, max_kl=[MAX_KL, 0.003]))
    params, state = trained(optimizer, PARAMS, loss)
    assert share_used(params) < 0.5
    assert 0.002 < measure_kl(mlp, PARAMS, params, [NEW]) < 1.25 * 0.003
    assert state[1].control.kl[1] == pytest.approx(measure_kl(mlp, PARAMS, params, [NEW]), rel=0.25)


def test_a_train_state_resumes_exactly_and_stores_no_input(tmp_path):
    def fresh_state():
        tx = optax.chain(optax.adamw(0.02), limit())
        return TrainState.create(apply_fn=mlp, params=jax.tree.map(jnp.copy, PARAMS), tx=tx)

    def run(state, steps):
        step = jax.jit(
            lambda s: s.apply_gradients(grads=jax.grad(loss)(s.params)), donate_argnums=0
        )
        return functools.reduce(lambda state, _: step(state), range(steps), state)

    saved = serialization.to_bytes(halfway := run(fresh_state(), 15))
    jaxcl.save(tmp_path / "curvature.npz", mlp_curvature())
    for data in (saved, pickle.dumps(halfway.opt_state), (tmp_path / "curvature.npz").read_bytes()):
        assert HELD_OUT[0].tobytes() not in data
        assert np.asarray(probe().stacks[0][1].outputs[0][0, 0]).tobytes() not in data
    resumed = run(serialization.from_bytes(fresh_state(), saved), 15)
    chex.assert_trees_all_equal(resumed.params, run(halfway, 15).params)
    assert 0.7 < share_used(resumed.params) < 1.25
    with pytest.raises(TypeError, match="not Probe"):
        jaxcl.save(tmp_path / "probe.npz", probe())


def test_a_probe_that_is_an_argument_is_no_constant_of_the_step():
    transformation = limit()
    state, updates = transformation.init(PARAMS), moved(PARAMS, 0.1)

    def update(updates, state, params, probe):
        return transformation.update(updates, state, params, probe=probe)

    traced = jax.make_jaxpr(update)(updates, state, PARAMS, probe())
    assert not traced.effects
    assert max(map(np.size, traced.consts), default=0) < WIDTH**2
    chex.assert_trees_all_close(
        jax.jit(update)(updates, state, PARAMS, probe())[0],
        transformation.update(updates, state, PARAMS)[0],
        atol=1e-5,
    )


def test_an_nnx_optimizer_that_sees_a_part_of_the_model():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(WIDTH, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 4, rngs=rngs))
    before, call, first = nnx.clone(model), nnx.Sequential.__call__, nnx.PathContains(0)
    curvature = curvature_of(call, model, [OLD], layers="layers/0/*")
    last = limit(curvature, probe=jaxcl.collect_probe(call, model, [HELD_OUT]))
    optimizer = nnx.Optimizer(model, optax.chain(optax.adam(0.05), last), wrt=first)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        gradient = nnx.grad(
            lambda m: cross_entropy(m(NEW), LABELS), argnums=nnx.DiffState(0, first)
        )
        optimizer.update(model, gradient(model))

    before = jax.tree.map(jnp.copy, before)
    for _ in range(40):
        step(model, optimizer)
    assert 0.7 * MAX_KL < measure_kl(call, before, model, [HELD_OUT]) < 1.25 * MAX_KL


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_64_bit_mode(dtype):
    with jax.enable_x64():
        params = optax.tree.cast(PARAMS, dtype)
        own = jaxcl.collect_probe(mlp, params, [HELD_OUT])
        last = limit(curvature_of(mlp, params, [OLD]), probe=own)
        tuned, _ = trained(optax.chain(optax.sgd(0.3), last), params, loss, 50)
        assert 0.7 < share_used(tuned) < 1.25


def test_a_step_that_is_told_to_project_is_measured():
    transformation = limit(every=100)
    updates, _ = transformation.update(PARAMS, transformation.init(PARAMS), PARAMS, project=True)
    assert 0 < share_used(optax.apply_updates(PARAMS, updates)) <= 1.001


def test_rows_that_only_the_probe_reads_are_frozen():
    def model(params, tokens):
        return params["table"][tokens] @ params["head"]

    params = {"table": OLD[:6], "head": PARAMS["head"]}
    curvature = curvature_of(model, params, [np.arange(20) % 2])
    last = limit(curvature, probe=jaxcl.collect_probe(model, params, [np.arange(4)]))
    updates, state = last.update(params, last.init(params), params)
    np.testing.assert_array_equal(np.any(updates["table"], axis=1), np.arange(6) >= 4)
    assert state.curvature.lookups["table"].sum() == 2


@pytest.mark.parametrize("size", [0.3, 30.0])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_repair_ends_just_within_the_limit(size, dtype):
    params = optax.tree.cast(PARAMS, dtype)
    curvature, own = curvature_of(mlp, params, [OLD]), jaxcl.collect_probe(mlp, params, [HELD_OUT])
    far = optax.tree.cast(moved(PARAMS, size), dtype)
    repaired = jaxcl.project_params(curvature, far, max_kl=MAX_KL, probe=own)
    assert 0.9 * MAX_KL < measure_kl(mlp, params, repaired, [HELD_OUT]) <= MAX_KL
    chex.assert_trees_all_equal_dtypes(repaired, params)


def test_a_repair_leaves_alone_what_is_within_the_limit():
    near = moved(PARAMS, 1e-3)
    repaired = jaxcl.project_params(mlp_curvature(), near, max_kl=MAX_KL, probe=probe())
    chex.assert_trees_all_equal(repaired, near)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_kl": 0.1},
        {"probe": 0, "max_estimated_kl": 0.1},
        {"max_kl": 1, "max_estimated_kl": 1},
    ],
)
def test_a_limit_in_neither_form_names_both(options):
    for call in (jaxcl.limit_forgetting, functools.partial(jaxcl.project_params, params=PARAMS)):
        with pytest.raises(ValueError, match=r"max_kl= with probe=.* max_estimated_kl="):
            call(mlp_curvature(), **options)


def test_a_limit_that_could_not_be_kept_is_refused():
    def adapted(params, x):
        return mlp(params, x) + x @ params["extra"]

    with pytest.raises(ValueError, match="free= names"):
        limit(free="head").init(PARAMS)
    with pytest.raises(ValueError, match="already measure"):
        limit(probe=jaxcl.collect_probe(mlp, moved(PARAMS, 0.3), [HELD_OUT])).init(PARAMS)
    with pytest.raises(ValueError, match=r"different models, as \['extra'\]"):
        limit(probe=jaxcl.collect_probe(adapted, {**PARAMS, "extra": PARAMS["head"]}, [HELD_OUT]))
    with pytest.raises(ValueError, match="2 probes, but max_kl has 3"):
        limit(probe=[probe(), probe()], max_kl=[1, 1, 1])
    with pytest.raises(TypeError, match="probe must be Probe"):
        limit(probe=HELD_OUT)
    with pytest.raises(ValueError, match="adapts no bound"):
        limit(stateless=True)
    with pytest.raises(ValueError, match="NaN or infinite"):
        jaxcl.collect_probe(mlp, PARAMS, [HELD_OUT * np.nan])


def test_the_probe_reads_outputs_as_the_curvature_does():
    regression = curvature_of(mlp, PARAMS, [OLD], "gaussian")
    repaired = jaxcl.project_params(regression, moved(PARAMS, 1), max_kl=MAX_KL, probe=probe())
    measured = measure_kl(mlp, PARAMS, repaired, [HELD_OUT], likelihood="gaussian")
    assert 0.9 * MAX_KL < measured <= MAX_KL

    mixed = curvature_of(mlp, PARAMS, [OLD], "categorical", previous=regression)
    with pytest.raises(ValueError, match="Pass likelihood= to collect_probe"):
        limit(mixed)
    limit(mixed, probe=jaxcl.collect_probe(mlp, PARAMS, [HELD_OUT], likelihood="gaussian"))
