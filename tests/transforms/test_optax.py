"""The transformations inside and around optax's wrappers, and in Flax's training states."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import jaxcl
from jaxcl.testing import assert_orthogonal, assert_outputs_unchanged
from tests.common import WIDTH, init_params, linear_net, normal, relative_change, unrounded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
TASKS = [normal(RNG, 3, WIDTH) for _ in range(3)]
PARAMS = {**init_params(), "bias": jnp.ones(4)}
ADAMW = optax.adamw(1e-2, weight_decay=0.1)
LABELS = {"hidden": "body", "head": "head", "bias": "head"}
IS_BODY = {path: label == "body" for path, label in LABELS.items()}


@jax.jit
def apply_fn(params, inputs):
    return linear_net(params, inputs) + params["bias"]


@jax.jit
def loss(params, inputs):
    return jnp.mean((apply_fn(params, inputs) - inputs[:, :4]) ** 2)


# This compiles once for each shape, where `collect_moments` does so at every call.
update_moments = jax.jit(jaxcl.update_moments, static_argnums=1)


def protect(params, inputs, previous=None, apply_fn=apply_fn):
    moments = update_moments(None, apply_fn, params, inputs)
    return jaxcl.principal_subspaces(moments, energy=1.0, previous=previous, max_rank=12)


def constrained(spaces, optimizer=ADAMW, **overrides):
    return jaxcl.constrain(jaxcl.project_gradients(spaces, **overrides), optimizer)


def injected(spaces):
    make = optax.inject_hyperparams(lambda rate: constrained(spaces, optax.adamw(rate)))
    return make(rate=optax.linear_schedule(2e-2, 1e-2, 100))


OPTIMIZERS = {
    "chain": lambda s: optax.chain(optax.clip(0.1), constrained(s), optax.scale(2.0)),
    "chain of a bare projection": lambda s: optax.chain(jaxcl.project_gradients(s), optax.sgd(0.1)),
    "around masked": lambda s: constrained(
        s, optax.chain(optax.masked(optax.add_decayed_weights(0.1), IS_BODY), optax.adam(1e-2))
    ),
    "inside masked": lambda s: optax.chain(
        optax.masked(constrained(s, free=["head", "bias"]), IS_BODY),
        optax.freeze({path: not is_body for path, is_body in IS_BODY.items()}),
    ),
    "around multi_transform": lambda s: constrained(
        s, optax.multi_transform({"body": ADAMW, "head": optax.lion(1e-3)}, LABELS)
    ),
    "inside multi_transform": lambda s: optax.multi_transform(
        {"body": constrained(s, free=["head", "bias"]), "head": constrained(s, free="hidden")},
        LABELS,
    ),
    "around MultiSteps": lambda s: constrained(s, optax.MultiSteps(ADAMW, 3)),
    "inside MultiSteps": lambda s: optax.MultiSteps(constrained(s), 3),
    "around inject_hyperparams": lambda s: constrained(
        s, optax.inject_hyperparams(optax.adamw)(0.01)
    ),
    "inside inject_hyperparams": injected,
    "inside apply_if_finite": lambda s: optax.apply_if_finite(constrained(s), 1),
    "muon": lambda s: constrained(s, optax.contrib.muon(0.01)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_train_state_and_one_compiled_step_serve_all_tasks(name):
    spaces = jaxcl.empty_subspaces(apply_fn, PARAMS, TASKS[0], max_rank=12)
    state = TrainState.create(apply_fn=apply_fn, params=PARAMS, tx=OPTIMIZERS[name](spaces))
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def train(state, inputs):
        def step(_, state):
            return state.apply_gradients(grads=jax.grad(loss)(state.params, inputs))

        return jax.lax.fori_loop(0, 50, step, state)

    state, history = state.replace(step=jnp.int32(0)), []
    for inputs in TASKS:
        before, state = state.params, train(state, inputs)
        assert loss(state.params, inputs) < 0.8 * loss(before, inputs)
        for params, old_inputs in history:
            assert_outputs_unchanged(apply_fn, params, state.params, old_inputs)
        history.append((state.params, inputs))
        spaces = protect(state.params, inputs, spaces)
        state = jaxcl.replace_subspaces(state, spaces)


def test_empty_subspaces_hold_only_what_the_user_freezes():
    projection = jaxcl.project_gradients(
        jaxcl.empty_subspaces(apply_fn, PARAMS, TASKS[0]), frozen="head"
    )
    updates, _ = projection.update(PARAMS, projection.init(PARAMS))
    chex.assert_trees_all_equal(updates, {**PARAMS, "head": 0 * PARAMS["head"]})


def linear(rng, outputs):
    """An NNX layer whose weights NumPy draws, because JAX would compile to draw them."""
    kernel = jnp.asarray(normal(rng, WIDTH, outputs) / 4)
    return nnx.Linear(WIDTH, outputs, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("own_heads", [False, True])
def test_an_nnx_optimizer_takes_new_subspaces(own_heads):
    class Model(nnx.Module):
        def __init__(self, rng):
            self.body = linear(rng, WIDTH)
            self.heads = nnx.List([linear(rng, 4) for _ in TASKS])

        def __call__(self, inputs, head):
            return self.heads[head](nnx.tanh(self.body(inputs)))

    model, traces, history = Model(np.random.default_rng(0)), [], []
    spaces = jaxcl.empty_subspaces(lambda m, x: m(x, 0), model, TASKS[0], max_rank=12)
    optimizer = nnx.Optimizer(model, constrained(spaces), wrt=nnx.Param)

    @nnx.jit(static_argnums=3)
    def step(model, optimizer, inputs, head):
        traces.append(head)
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(inputs, head) ** 2))(model))

    for task, inputs in enumerate(TASKS):
        head = task * own_heads
        before = model(inputs, head)
        for _ in range(20):
            step(model, optimizer, inputs, head)
        assert np.linalg.norm(model(inputs, head)) < 0.7 * np.linalg.norm(before)
        history.append((inputs, head, unrounded(model)(inputs, head)))
        moments = jaxcl.collect_moments(lambda m, x, head=head: m(x, head), model, [inputs])
        spaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=spaces, max_rank=12)
        jaxcl.replace_subspaces(optimizer, spaces)
    for inputs, head, outputs in history:
        assert relative_change(unrounded(model)(inputs, head), outputs) < 1e-4
    assert traces == ([0, 1, 2] if own_heads else [0])


@pytest.fixture(scope="module")
def spaces():
    return protect(PARAMS, TASKS[0])


def test_extra_arguments_reach_a_line_search(spaces):
    optimizer = optax.chain(jaxcl.project_gradients(spaces), constrained(spaces, optax.lbfgs()))

    @jax.jit
    def search(params, state):
        value, gradients = jax.value_and_grad(loss)(params, TASKS[1])
        extra = {"value": value, "grad": gradients, "value_fn": lambda p: loss(p, TASKS[1])}
        return value, optimizer.update(gradients, state, params, **extra)[0]

    value, updates = search(PARAMS, jax.jit(optimizer.init)(PARAMS))
    assert_orthogonal(updates, spaces)
    assert loss(optax.apply_updates(PARAMS, updates), TASKS[1]) < value


def test_the_state_can_be_mapped_as_sharding_does(spaces):
    optimizer = constrained(spaces)
    state = optax.tree_map_params(optimizer, jnp.ones_like, optimizer.init(PARAMS))
    assert optax.tree.get(state, "mu")["head"].all()
    chex.assert_trees_all_equal(state.projection_state, optimizer.init(PARAMS).projection_state)


def test_a_mask_that_exposes_a_used_leaf_is_refused(spaces):
    with pytest.raises(ValueError, match=r"hides \['head', 'bias'\].*cannot protect"):
        optax.multi_transform({"body": constrained(spaces), "head": ADAMW}, LABELS).init(PARAMS)


def test_replacing_checks_the_state_and_the_model(spaces):
    state = constrained(spaces).init(PARAMS)
    with pytest.raises(ValueError, match="holds no subspaces"):
        jaxcl.replace_subspaces(ADAMW.init(PARAMS), spaces)
    with pytest.raises(TypeError, match="subspaces must be Subspaces"):
        jaxcl.replace_subspaces(spaces, state)
    wider = {**PARAMS, "head": jnp.ones((WIDTH, 1))}
    with pytest.raises(ValueError, match=r"'head' has shape \(16, 1\)"):
        jaxcl.replace_subspaces(state, protect(wider, TASKS[0]))
    renamed = protect({"w": PARAMS["head"]}, TASKS[0], apply_fn=lambda p, x: x @ p["w"])
    with pytest.raises(ValueError, match=r"'hidden'.*another model"):
        jaxcl.replace_subspaces(state, renamed)


def test_replacing_raises_if_old_tasks_are_left_out(spaces):
    with pytest.raises(ValueError, match=r"less of \['hidden', 'head'\].*previous="):
        jaxcl.replace_subspaces(constrained(spaces).init(PARAMS), protect(PARAMS, TASKS[1]))


def test_a_state_from_before_the_first_task_is_refused(spaces):
    state = constrained(jaxcl.empty_subspaces(apply_fn, PARAMS, TASKS[0])).init(PARAMS)
    with pytest.raises(ValueError, match="state is an earlier task"):
        constrained(spaces).update(PARAMS, state, PARAMS)


@pytest.mark.parametrize("transform", [jax.jit, lambda update: update], ids=["jit", "eager"])
def test_a_state_of_other_subspaces_for_as_many_tasks_is_refused(spaces, transform):
    state, more = constrained(spaces).init(PARAMS), protect(PARAMS, np.vstack(TASKS[:2]))
    if transform is jax.jit:
        updates = jax.jit(lambda s: constrained(more).update(PARAMS, s, PARAMS)[0])(state)
        assert all(np.isnan(update).all() for update in updates.values())
    with pytest.raises(ValueError, match="other subspaces"):
        transform(constrained(more).update)(PARAMS, state, PARAMS)
    for optimizer in (constrained(spaces), constrained(more)):
        replaced = jaxcl.replace_subspaces(state, more)
        assert_orthogonal(transform(optimizer.update)(PARAMS, replaced, PARAMS)[0], more)


def test_a_checkpoint_keeps_what_was_frozen_after_its_template_was_made():
    params = {**PARAMS, "later_bias": jnp.ones(4)}
    empty = jaxcl.empty_subspaces(apply_fn, params, TASKS[0], max_rank=12)
    spaces = protect(params, TASKS[1], empty, lambda p, x: apply_fn(p, x) + p["later_bias"])
    optimizer = constrained(empty)
    saved = serialization.to_bytes(jaxcl.replace_subspaces(optimizer.init(params), spaces))
    restored = serialization.from_bytes(optimizer.init(params), saved)
    assert_orthogonal(jax.jit(optimizer.update)(params, restored, params)[0], spaces)


def test_a_step_from_empty_subspaces_can_be_exported_and_its_state_has_no_empty_array(spaces):
    empty = jaxcl.empty_subspaces(apply_fn, PARAMS, TASKS[0])
    optimizer = constrained(empty)
    state = optimizer.init(PARAMS)
    assert all(leaf.size for leaf in jax.tree.leaves(state))
    assert_orthogonal(jax.jit(optimizer.update)(PARAMS, state, PARAMS)[0], empty)
    state = jaxcl.replace_subspaces(state, spaces)
    exported = jax.export.export(jax.jit(optimizer.update))(PARAMS, state, PARAMS)
    assert_orthogonal(exported.call(PARAMS, state, PARAMS)[0], spaces)


def test_variables_that_an_nnx_model_shares_are_protected():
    rng = np.random.default_rng(0)
    body = nnx.Sequential(linear(rng, WIDTH), nnx.LayerNorm(WIDTH, rngs=nnx.Rngs(0)))
    model = nnx.Dict({name: nnx.Sequential(body, linear(rng, 4)) for name in ("new", "old")})
    old_model = nnx.clone(model)
    moments = jaxcl.collect_moments(lambda m, x: m["old"](x), model, [TASKS[0]])
    spaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    optimizer = nnx.Optimizer(model, constrained(spaces), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.sum(m["new"](TASKS[1])))(model))

    step(model, optimizer)
    call = nnx.jit(lambda module, inputs: module(inputs))
    assert_outputs_unchanged(call, old_model["old"], model["old"], TASKS[0])
    old_body = old_model["old"].layers[0]
    assert relative_change(call(body, TASKS[1]), call(old_body, TASKS[1])) > 1e-2
    assert jaxcl.drift(moments, old_model, model).unmeasured == ()
