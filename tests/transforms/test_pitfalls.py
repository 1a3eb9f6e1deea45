"""Faults that users of similar software have reported."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl.testing import assert_orthogonal, assert_orthonormal, assert_outputs_unchanged
from tests import protected
from tests.common import KEY, assert_full_precision, low_rank_rows, normal, orthonormal
from tests.models import MODELS, randomized

RNG = np.random.default_rng(0)
PARAMS = {"kernel": normal(RNG, 16, 8) / 50, "bias": normal(RNG, 8)}
OLD, NEW = low_rank_rows(RNG, 32, orthonormal(RNG, 16, 4)), normal(RNG, 32, 16)


def product(weight, inputs):
    return inputs @ weight


def dense(params, inputs):
    return inputs @ params["kernel"] + params["bias"]


# These compile once for each shape, where the collectors do so at every call.
update_moments = jax.jit(
    functools.partial(jaxcl.update_moments, batch_norm="frozen"), static_argnums=1
)
update_samples = jax.jit(jaxcl.update_samples, static_argnums=2)


def protect(*batches, apply_fn=dense, params=PARAMS, energy=1.0):
    moments = None
    for batch in batches:
        moments = update_moments(moments, apply_fn, params, batch)
    return jaxcl.principal_subspaces(moments, energy=energy, previous=None)


@functools.partial(jax.jit, static_argnums=0)
def train(optimizer, params, state, steps=100):
    def step(_, carry):
        gradients = jax.grad(lambda p: jnp.mean((dense(p, NEW) - NEW[:, :8]) ** 2))(carry[0])
        updates, state = optimizer.update(gradients, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, state))


def leak(spaces, old, new):
    change = jax.tree.map(lambda a, b: np.float32(a) - np.float32(b), new, old)
    return jaxcl.diagnose(spaces, updates=change)["kernel"].update_removed


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(1e-2),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)),
        optax.chain(optax.clip(1e-2), optax.sgd(0.1)),
        optax.sgd(0.1, momentum=0.9),
    ],
    ids=["adam", "weight decay", "clipping", "old momentum"],
)
def test_what_leaks_behind_a_projection_is_exact_under_constrain(optimizer):
    spaces = protect(OLD)
    projection = jaxcl.project_gradients(spaces)
    params, old_state = train(optimizer, PARAMS, optimizer.init(PARAMS), steps=10)
    with pytest.raises(ValueError, match="inside constrain"):
        train(optax.chain(projection, optimizer), params, (projection.init(params), old_state))
    unguarded = optax.chain(jaxcl.project_gradients(spaces, stateless=True), optimizer)
    chained, _ = train(unguarded, params, (optax.EmptyState(), old_state))
    assert leak(spaces, params, chained) > 0.03

    optimizer = jaxcl.constrain(projection, optimizer)
    exact, _ = train(optimizer, params, optimizer.init(params)._replace(inner_state=old_state))
    assert_orthogonal(optax.tree.sub(exact, params), spaces, rtol=1e-5)
    assert_outputs_unchanged(dense, params, exact, OLD, rtol=1e-5)
    assert np.asarray(exact["bias"]).tobytes() == np.asarray(params["bias"]).tobytes()


def test_an_old_head_is_protected_and_a_frozen_one_keeps_its_bits():
    params = {name: normal(RNG, 16, 8) for name in ("old", "frozen", "new")}
    spaces = protect(OLD, apply_fn=lambda p, x: x @ p["old"], params=params)
    optimizer = jaxcl.constrain(jaxcl.project_gradients(spaces, frozen="frozen"), optax.adamw(0.1))
    trained = optax.apply_updates(
        params, jax.jit(optimizer.update)(params, optimizer.init(params), params)[0]
    )
    assert_outputs_unchanged(lambda p, x: x @ p["old"], params, trained, OLD)
    assert [path for path in params if np.array_equal(params[path], trained[path])] == ["frozen"]


def test_a_bias_a_norm_and_an_unknown_layer_are_all_in_the_summary():
    model = nn.Sequential([nn.Dense(8), nn.LayerNorm(use_bias=False), nn.PReLU()])
    params = randomized(jax.eval_shape(model.init, KEY, OLD))
    moments = jaxcl.collect_moments(model.apply, params, [OLD[:2]])
    lines = jaxcl.summary(
        jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    ).splitlines()
    assert [[cell.strip() for cell in line.split("|")[1:4:2]] for line in lines[-4:]] == [
        ["params/layers_0/kernel", "projected"],
        ["params/layers_0/bias", "frozen"],
        ["params/layers_1/scale", "frozen"],
        ["params/layers_2/negative_slope", "frozen"],
    ]


def test_bfloat16_parameters_keep_their_dtype_under_a_wrapper():
    spaces, params = protect(OLD), optax.tree.cast(PARAMS, jnp.bfloat16)
    optimizer = optax.MultiSteps(
        jaxcl.constrain(jaxcl.project_gradients(spaces), optax.adam(1e-4)), 2
    )
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    updates, state = update(params, update(params, state, params)[1], params)
    chex.assert_trees_all_equal_dtypes(updates, params)
    assert (
        state.inner_opt_state.projection_state.subspaces.layers["kernel"].basis.dtype == "float32"
    )


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(3)(nn.BatchNorm(use_running_average=not train)(nn.Dense(16)(x)))


@functools.partial(jax.jit, static_argnames=("train", "mutable"))
def normalised(variables, inputs, **options):
    return Normalised().apply(variables, inputs, **options)


@pytest.fixture(scope="module")
def variables():
    drawn = randomized(jax.eval_shape(Normalised().init, KEY, OLD))
    return {**drawn, "batch_stats": jax.tree.map(lambda x: 1 + x**2, drawn["batch_stats"])}


def test_with_frozen_statistics_the_batch_size_does_not_matter(variables):
    inputs = np.concatenate([OLD, OLD + 1])
    whole = protect(inputs, apply_fn=normalised, params=variables)
    for size in (1, 7):
        batches = np.split(inputs, range(size, 64, size))
        outputs = np.concatenate([normalised(variables, batch) for batch in batches])
        np.testing.assert_allclose(outputs, normalised(variables, inputs), atol=1e-5)
        assert protect(*batches, apply_fn=normalised, params=variables).ranks == whole.ranks


@pytest.mark.parametrize("statistics", ["frozen", "per task", "shared"])
def test_only_shared_running_statistics_forget_and_drift_names_them(variables, statistics):
    old = new = variables
    moments = update_moments(None, normalised, old, OLD)
    for _ in range(3):  # The second task, at a learning rate of zero.
        _, changed = normalised(new, NEW + 5, train=statistics != "frozen", mutable="batch_stats")
        new = {**new, **changed}
    served = {**new, "batch_stats": old["batch_stats"]} if statistics == "per task" else new
    is_kept = np.array_equal(normalised(served, OLD), normalised(old, OLD))
    assert is_kept == (statistics != "shared")
    names = ("batch_stats/BatchNorm_0/mean", "batch_stats/BatchNorm_0/var")
    assert sorted(jaxcl.drift(moments, old, served).unmeasured) == ([] if is_kept else [*names])


@pytest.mark.parametrize(
    ("inputs", "rank"),
    [(0 * OLD, 0), (0 * OLD + 3, 1), (np.tile(OLD[:2], (16, 1)), 2)],
    ids=["zero", "constant", "duplicated"],
)
def test_degenerate_activations_give_a_valid_basis(inputs, rank):
    samples = update_samples(KEY, None, dense, PARAMS, inputs)
    for spaces in (
        protect(inputs),
        jaxcl.local_subspaces(KEY, samples, anchors=3, rank=5, previous=None),
    ):
        assert_orthonormal(spaces)
        assert spaces.ranks == {"kernel": rank}


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_bad_moments_name_the_layer_and_leave_the_old_subspaces_whole(value):
    previous = protect(OLD)
    moments = update_moments(None, dense, PARAMS, np.where(NEW > 2, value, NEW))
    with pytest.raises(ValueError, match="layer 'kernel'"):
        jaxcl.principal_subspaces(moments, previous=previous)
    chex.assert_trees_all_equal(previous, protect(OLD))


@pytest.mark.parametrize("energy", [0.9, 1.0])
def test_repeating_or_rebatching_the_data_keeps_the_rank(energy):
    inputs, params = low_rank_rows(RNG, 60, orthonormal(RNG, 64, 8)), np.ones((64, 2))
    ranks = [
        protect(*batches, apply_fn=product, params=params, energy=energy).ranks[""]
        for batches in ([inputs], [inputs] * 10, np.split(inputs, 20))
    ]
    assert ranks == [8 if energy == 1 else 7] * 3


def test_inputs_that_cancel_in_the_mean_are_protected():
    assert protect(np.concatenate([OLD, -OLD])).ranks == {"kernel": 4}


@pytest.mark.parametrize("groups", [1, 64])
def test_patches_are_never_all_in_memory(groups):
    model = nn.Conv(64, (3, 3), feature_group_count=groups)

    def scratch_bytes(examples):
        inputs = jax.ShapeDtypeStruct((examples, 56, 56, 64), "float32")
        update = jax.jit(lambda params, x: jaxcl.update_moments(None, model.apply, params, x))
        compiled = update.lower(jax.eval_shape(model.init, KEY, inputs), inputs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    # All patches of 256 examples would take 1.85 GB.
    assert scratch_bytes(256) < min(1.25 * scratch_bytes(32), 2e8)


def test_every_product_of_the_core_is_pinned_to_full_precision():
    model = MODELS["linen grouped conv"]()
    inputs = model.inputs(RNG)

    def whole_core(params):
        moments = jaxcl.update_moments(None, model.apply_fn, params, inputs)
        samples = jaxcl.update_samples(KEY, None, model.apply_fn, params, inputs)
        spaces = (
            jaxcl.principal_subspaces(moments, previous=None),
            jaxcl.local_subspaces(KEY, samples, previous=None),
        )
        return protected.project(jaxcl.merge(*spaces), params)

    model = model._replace(apply_fn=model.apply_fn.__self__.clone(precision="highest").apply)
    assert_full_precision(whole_core, model.params)


def test_a_large_projection_leaks_no_more_than_round_off():
    params = {"kernel": normal(RNG, 512, 64), "bias": np.zeros(64)}
    spaces = protect(low_rank_rows(RNG, 512, orthonormal(RNG, 512, 128)), params=params)
    assert spaces.ranks == {"kernel": 128}
    assert_orthogonal(protected.project(spaces, params), spaces, rtol=1e-5)


def compare_four_devices_with_one():
    mesh = jax.make_mesh((4,), ("all",), axis_types=(jax.sharding.AxisType.Auto,))

    def run(params, inputs):
        moments = jaxcl.collect_moments(dense, params, [inputs])
        projection = jaxcl.project_gradients(
            jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
        )
        return moments, jax.jit(projection.update)(params, projection.init(params))[0]

    params = jax.device_put(PARAMS, jax.NamedSharding(mesh, jax.P("all")))
    for spec in (jax.P("all"), jax.P(None, "all")):
        sharded = run(params, jax.device_put(OLD, jax.NamedSharding(mesh, spec)))
        chex.assert_trees_all_close(*jax.device_get((sharded, run(PARAMS, OLD))), atol=1e-5)


def test_sharded_inputs_and_parameters_give_the_result_of_one_device():
    devices = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    script = f"import {__name__} as test; test.compare_four_devices_with_one()"
    finished = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | devices, cwd=Path(__file__).parents[2]
    )
    assert finished.returncode == 0
