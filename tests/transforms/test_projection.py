import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcl
from jaxcl.testing import assert_outputs_unchanged
from tests.common import (
    KEY,
    WIDTH,
    assert_full_precision,
    init_params,
    linear_net,
    low_rank_rows,
    normal,
    orthonormal,
    projector,
    relative_change,
    seeds,
)
from tests.models import randomized
from tests.subspaces.strategies import spanning_rows, widths, with_rank
from tests.variants import VariantsTest, both_variants

RNG = np.random.default_rng(0)
BASIS = orthonormal(RNG, WIDTH, WIDTH)
OLD, NEW = low_rank_rows(RNG, 64, BASIS[:, :4]), normal(RNG, 64, WIDTH)
PARAMS = {
    **init_params(),
    "bias": np.ones(4, "float32"),
    "new_head": np.ones((WIDTH, 2), "float32"),
}


def biased_net(params, inputs):
    return linear_net(params, inputs) + params["bias"]


@functools.partial(jax.jit, static_argnums=0)
def moments(apply_fn, params, inputs):
    """Compiles once for each shape, where `collect_moments` does so at every call."""
    return jaxcl.update_moments(None, apply_fn, params, inputs)


def protect(apply_fn, params, inputs, **options):
    return jaxcl.principal_subspaces(
        moments(apply_fn, params, inputs), energy=1.0, **{"previous": None, **options}
    )


@pytest.fixture(scope="module")
def spaces():
    return protect(biased_net, PARAMS, OLD)


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(optimizer, apply_fn, params, inputs):
    """100 steps towards other outputs. Returns the parameters and how much of the loss is left."""
    targets = apply_fn(jax.tree.map(lambda leaf: leaf[::-1], params), inputs)

    def step(carry, _):
        params, state = carry
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((apply_fn(p, inputs) - targets) ** 2))(
            params
        )
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), length=100)
    return params, losses[-1] / losses[0]


def project(transform, gradients):
    return transform.update(gradients, transform.init(gradients))[0]


class PoliciesTest(VariantsTest):
    @both_variants
    def test_each_leaf_follows_its_policy(self):
        transform = jaxcl.project_gradients(protect(biased_net, PARAMS, OLD))
        updates, _ = self.call(transform.update, PARAMS, transform.init(PARAMS))
        np.testing.assert_allclose(
            updates["hidden"], projector(BASIS[:, 4:]) @ np.asarray(PARAMS["hidden"]), atol=1e-5
        )
        np.testing.assert_array_equal(updates["bias"], 0)
        np.testing.assert_array_equal(updates["new_head"], PARAMS["new_head"])


def dense(params, inputs):
    return inputs @ params["w"] + params["bias"]


@jax.jit
def project_twice(spaces, gradients):
    transform = jaxcl.project_gradients(spaces)
    once = project(transform, gradients)
    return once, project(transform, once)


@settings(max_examples=50)
@given(seeds, with_rank(widths), st.sampled_from([0, 1, 48]))
def test_the_transformation_is_an_orthogonal_projection(seed, size, spare_rows):
    rng, (width, rank) = np.random.default_rng(seed), size
    basis = orthonormal(rng, width, rank)
    old = spanning_rows(rng, rank + spare_rows, basis, padded_to=64)
    gradients = {"w": normal(rng, width, 4), "bias": normal(rng, 4), "new": normal(rng, 2)}
    spaces = protect(dense, gradients, old, warn_if_full=False)
    once, twice = jax.device_get(project_twice(spaces, gradients))
    chex.assert_trees_all_close(twice, once, atol=1e-5)
    assert abs(sum(np.vdot(once[path], gradients[path] - once[path]) for path in once)) < 1e-4
    np.testing.assert_allclose(old @ once["w"], 0, atol=1e-4)
    np.testing.assert_allclose(
        gradients["w"] - once["w"], projector(basis) @ gradients["w"], atol=1e-5
    )


def test_the_transforms_module_offers_the_main_transformations_too():
    names = {"constrain", "project_gradients", "project_to_null_space", "replace_subspaces"}
    names |= {"ConstrainState", "ProjectGradientsState", "ProjectToNullSpaceState"}
    assert names <= set(jaxcl.transforms.__all__)
    assert all(getattr(jaxcl.transforms, name) is getattr(jaxcl, name) for name in names)


ADAMW = optax.adamw(1e-2, weight_decay=0.1)
EXACT = {
    "sgd": lambda projection: optax.chain(projection, optax.sgd(0.1)),
    "momentum": lambda projection: optax.chain(projection, optax.sgd(0.02, momentum=0.9)),
    "constrained adamw": lambda projection: jaxcl.constrain(projection, ADAMW),
    "projected after adamw": lambda projection: jaxcl.constrain(projection, ADAMW, before=False),
}


@pytest.mark.parametrize("name", EXACT)
def test_old_outputs_stay_fixed_on_rank_deficient_data(spaces, name):
    params, loss_left = train(EXACT[name](jaxcl.project_gradients(spaces)), biased_net, PARAMS, NEW)
    assert_outputs_unchanged(biased_net, PARAMS, params, OLD, rtol=1e-5)
    assert loss_left < 0.7


def test_old_outputs_move_without_the_constraint(spaces):
    unguarded = jaxcl.project_gradients(spaces, stateless=True)
    for optimizer in (optax.sgd(0.1), optax.chain(unguarded, ADAMW)):
        params, _ = train(optimizer, biased_net, PARAMS, NEW)
        assert relative_change(biased_net(params, OLD), biased_net(PARAMS, OLD)) > 0.02


CONVOLUTIONAL = nn.Sequential(
    [nn.Conv(8, (2, 2)), nn.relu, lambda x: x.reshape(len(x), -1), nn.Dense(3)]
)


@jax.jit
def convolutional_net(params, images):
    return CONVOLUTIONAL.apply(params, images)


@jax.jit
def train_convolutional_net(spaces, params, images):
    optimizer = jaxcl.constrain(jaxcl.project_gradients(spaces), ADAMW)
    return train(optimizer, convolutional_net, params, images)


@pytest.mark.parametrize("rule", ["principal", "local"])
def test_a_convolutional_network_keeps_its_outputs(rule):
    rng = np.random.default_rng(0)
    old = low_rank_rows(rng, 3 * 9, orthonormal(rng, 3, 1)).reshape(3, 3, 3, 3)
    new = normal(rng, 8, 3, 3, 3)
    params = randomized(jax.eval_shape(CONVOLUTIONAL.init, KEY, old))
    if rule == "principal":
        spaces = protect(convolutional_net, params, old)
    else:
        samples = jaxcl.collect_samples(KEY, convolutional_net, params, [old])
        spaces = jaxcl.local_subspaces(
            KEY, samples, anchors=3, rank=5, bandwidth=1.0, previous=None
        )
    assert list(spaces.ranks.values()) == [4, 3]
    trained, loss_left = train_convolutional_net(spaces, params, new)
    assert_outputs_unchanged(convolutional_net, params, trained, old)
    assert loss_left < 0.5


def test_a_layer_with_no_room_gets_exactly_zero():
    with pytest.warns(UserWarning, match=r"No room is left in \['hidden', 'head'\].*lower energy"):
        full = protect(biased_net, PARAMS, NEW)
    optimizer = jaxcl.constrain(jaxcl.project_gradients(full), ADAMW)
    updates, _ = jax.jit(optimizer.update)(PARAMS, optimizer.init(PARAMS), PARAMS)
    np.testing.assert_array_equal(updates["hidden"], 0)


def test_narrow_gradients_are_widened_and_products_are_pinned(spaces):
    transform = jaxcl.project_gradients(spaces)
    halves, state = optax.tree.cast(PARAMS, jnp.bfloat16), transform.init(PARAMS)
    updates, _ = jax.jit(transform.update)(halves, state, PARAMS)
    jaxcl.testing.assert_orthogonal(updates, spaces, rtol=1e-5)
    assert_full_precision(lambda gradients: transform.update(gradients, state, PARAMS)[0], halves)


def test_overrides_take_globs_and_masks(spaces):
    mask = {"hidden": False, "head": True, "bias": False, "new_head": True}
    for frozen in ("*head", ["head", "new_*"], mask, lambda params: mask):
        updates = project(jaxcl.project_gradients(spaces, free="bias", frozen=frozen), PARAMS)
        assert {path for path, update in updates.items() if not np.asarray(update).any()} == {
            "head",
            "new_head",
        }
        np.testing.assert_array_equal(updates["bias"], PARAMS["bias"])


def test_a_leaf_that_was_not_traced_must_be_declared(spaces):
    params = {**PARAMS, "adapter": np.ones(3, "float32")}
    with pytest.raises(ValueError, match="'adapter' was not there"):
        jaxcl.project_gradients(spaces).init(params)
    assert project(jaxcl.project_gradients(spaces, free="adapter"), params)["adapter"].all()


def test_misuse_raises(spaces):
    with pytest.raises(ValueError, match="free='haed' matches none"):
        jaxcl.project_gradients(spaces, free="haed").init(PARAMS)
    with pytest.raises(ValueError, match="both free and frozen"):
        jaxcl.project_gradients(spaces, free="head", frozen="h*").init(PARAMS)
    with pytest.raises(ValueError, match="protect 'hidden', which is not among"):
        jaxcl.project_gradients(spaces, free="*").init({"params": PARAMS})
    with pytest.raises(ValueError, match=r"'head' has shape \(16, 9\)"):
        jaxcl.project_gradients(spaces).init({**PARAMS, "head": np.ones((WIDTH, 9))})
    with pytest.raises(TypeError, match="must be Subspaces"):
        jaxcl.project_gradients(jaxcl.collect_moments(biased_net, PARAMS, [OLD]))
    with pytest.raises(TypeError, match="true projection"):
        jaxcl.constrain(ADAMW, jaxcl.project_gradients(spaces))


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: optax.MultiSteps(inner, 1)])
def test_constrain_passes_extra_arguments_on(spaces, wrap):
    scale = optax.GradientTransformationExtraArgs(
        lambda params: (),
        lambda updates, state, params, *, by: (optax.tree.scale(by, updates), state),
    )
    optimizer = jaxcl.constrain(jaxcl.project_gradients(spaces), wrap(scale))
    updates, _ = optimizer.update(PARAMS, optimizer.init(PARAMS), by=3.0)
    np.testing.assert_array_equal(updates["new_head"], 3)


def test_donating_the_optimizer_state_spares_the_subspaces(spaces):
    transform = jaxcl.project_gradients(spaces)
    jax.jit(transform.update, donate_argnums=1)(PARAMS, transform.init(PARAMS))
    assert not spaces.layers["hidden"].basis.is_deleted()


@pytest.mark.parametrize("transform", [jax.jit, lambda update: update], ids=["jit", "eager"])
def test_an_earlier_tasks_optimizer_state_is_refused(spaces, transform):
    later = protect(biased_net, PARAMS, OLD[:, ::-1], previous=spaces)
    first, second = (jaxcl.constrain(jaxcl.project_gradients(s), ADAMW) for s in (spaces, later))
    stale = first.init(PARAMS)
    with pytest.raises(ValueError, match=r"init\(params\) again"):
        transform(lambda updates: second.update(updates, stale, PARAMS))(PARAMS)
    # The state decides, so a step that was compiled for the first serves later tasks too.
    for optimizer in (first, second):
        updates, _ = transform(optimizer.update)(PARAMS, second.init(PARAMS), PARAMS)
        np.testing.assert_allclose(OLD[:, ::-1] @ np.asarray(updates["hidden"]), 0, atol=1e-6)


def test_with_max_rank_a_step_compiles_once():
    optimizer, spaces, traces = None, None, []

    @jax.jit
    def step(state):
        traces.append(None)
        return optimizer.update(PARAMS, state)

    for start in range(0, 12, 4):
        inputs = low_rank_rows(np.random.default_rng(0), 64, BASIS[:, start : start + 4])
        spaces = protect(biased_net, PARAMS, inputs, previous=spaces, max_rank=12)
        optimizer = jaxcl.project_gradients(spaces)
        updates, _ = step(optimizer.init(PARAMS))
        np.testing.assert_allclose(inputs @ np.asarray(updates["hidden"]), 0, atol=1e-5)
    assert len(traces) == 1


def test_a_glob_that_frees_an_old_head_with_a_new_one_is_refused(spaces):
    with pytest.raises(ValueError, match=r"end the protection of \['head'\]"):
        jaxcl.project_gradients(spaces, free="*head").init(PARAMS)


def test_schedule_free_is_exact_around_the_constraint_and_refused_inside_it(spaces):
    projection = jaxcl.project_gradients(spaces)
    with pytest.raises(ValueError, match="its own copy of the weights"):
        jaxcl.constrain(projection, optax.contrib.schedule_free_adamw(0.01)).init(PARAMS)
    ahead = optax.chain(optax.contrib.schedule_free_adamw(0.01), projection)
    with pytest.raises(ValueError, match="its own copy of the weights"):
        ahead.update(PARAMS, ahead.init(PARAMS), PARAMS)
    optimizer = optax.contrib.schedule_free(jaxcl.constrain(projection, optax.rmsprop(0.01)), 0.01)
    params, state, update = PARAMS, optimizer.init(PARAMS), jax.jit(optimizer.update)
    for _ in range(5):
        updates, state = update(params, state, params)
        params = optax.apply_updates(params, updates)
    params = optax.contrib.schedule_free_eval_params(state, params)
    assert_outputs_unchanged(biased_net, PARAMS, params, OLD, rtol=1e-5)
    assert relative_change(biased_net(params, NEW), biased_net(PARAMS, NEW)) > 1e-2
