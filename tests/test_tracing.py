import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxcl import Policy
from jaxcl.layers.layout import leaves_by_path
from jaxcl.layers.signals import layer_inputs, layer_signals
from jaxcl.layers.tracing import trace_model
from tests.common import KEY, normal

RNG = np.random.default_rng(0)


def flax_case(module, *shape):
    shapes = jax.eval_shape(module.init, KEY, jnp.zeros(shape))
    return module.apply, jax.tree.map(lambda leaf: normal(RNG, *leaf.shape), shapes), shape


def plain_case(function, weight_shape, *shape):
    return lambda p, x: function(p["w"], x), {"w": normal(RNG, *weight_shape)}, shape


LAYERS = {
    "dense": flax_case(nn.Dense(3), 5, 4),
    "dense on a sequence": flax_case(nn.Dense(3), 2, 5, 4),
    "dense general": flax_case(nn.DenseGeneral((2, 3), axis=(-2, -1)), 5, 4, 2),
    "remat": flax_case(nn.remat(nn.Dense)(3), 5, 4),
    "conv": flax_case(nn.Conv(4, (3, 2)), 2, 6, 5, 3),
    "strided conv": flax_case(nn.Conv(4, (3, 3), 2, padding=((1, 0), (2, 1))), 2, 7, 6, 3),
    "dilated conv": flax_case(nn.Conv(4, (2, 2), kernel_dilation=2, padding="VALID"), 2, 6, 6, 3),
    "circular conv in 1d": flax_case(nn.Conv(4, (3,), padding="CIRCULAR"), 2, 6, 3),
    "conv in 3d": flax_case(nn.Conv(2, (2, 2, 2)), 1, 3, 4, 3, 2),
    "transposed conv": flax_case(nn.ConvTranspose(2, (3, 3), (2, 2)), 2, 3, 3, 2),
    "channels first": plain_case(
        lambda w, x: jax.lax.conv(x, w, (1, 1), "SAME"), (4, 3, 2, 3), 2, 3, 5, 5
    ),
    "transposed weight": plain_case(lambda w, x: x @ w.T, (3, 4), 5, 4),
    "weight first": plain_case(lambda w, x: jax.vmap(lambda v: w @ v)(x), (3, 4), 5, 4),
    "einsum": plain_case(lambda w, x: jnp.einsum("aibj,jni->bna", w, x), (2, 3, 4, 5), 5, 6, 3),
    "shuffled outputs": plain_case(
        lambda w, x: jnp.tensordot(x, w.transpose(1, 2, 0), 1), (2, 4, 3), 5, 4
    ),
    "vector": plain_case(lambda w, x: x @ w, (4,), 5, 4),
    "shared, in jit": plain_case(jax.jit(lambda w, x: nn.relu(x @ w) @ w), (4, 4), 5, 4),
}


@pytest.mark.parametrize("name", LAYERS)
def test_rows_times_matrix_is_the_layer_and_its_gradient(name):
    apply_fn, params, shape = LAYERS[name]
    inputs, weights = normal(np.random.default_rng(1), *shape), leaves_by_path(params)
    model = trace_model(apply_fn, params, inputs)
    ((path, leaf),) = model.layout.layers.items()

    def loss(outputs):
        return jnp.sum(jnp.sin(outputs + jnp.arange(outputs.size).reshape(outputs.shape)))

    @jax.jit
    def both_ways(inputs):
        outputs = model.run(params, inputs, lambda _, rows: rows @ leaf.to_matrix(weights[path]))
        signals = layer_signals(apply_fn, loss, params, inputs)
        gradient = leaf.from_matrix(signals.rows[path].T @ signals.deltas[path])
        true_gradient = jax.grad(lambda p: loss(apply_fn(p, inputs)))(params)
        return (outputs, apply_fn(params, inputs)), (gradient, leaves_by_path(true_gradient)[path])

    with jax.default_matmul_precision("highest"):
        for ours, expected in both_ways(inputs):
            np.testing.assert_allclose(ours, expected, atol=2e-4)


def policies(apply_fn, params, inputs):
    return {leaf.path: leaf.policy for leaf in trace_model(apply_fn, params, inputs).layout.leaves}


def test_every_leaf_gets_a_policy_in_order_of_use():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.LayerNorm(name="norm", use_bias=False)(nn.Dense(4, name="trunk")(x))
            old, _ = (nn.Dense(2, use_bias=False, name=name)(x) for name in ("old", "new"))
            return old

    apply_fn, params, shape = flax_case(Model(), 5, 4)
    assert list(policies(apply_fn, params, jnp.ones(shape)).items()) == [
        ("params/trunk/kernel", Policy.PROJECTED),
        ("params/trunk/bias", Policy.FROZEN),
        ("params/norm/scale", Policy.FROZEN),
        ("params/old/kernel", Policy.PROJECTED),
        ("params/new/kernel", Policy.FREE),
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: x @ (2 * w),
        lambda w, x: x @ w + w.sum(),
        lambda w, x: x @ w @ w.T,
        lambda w, x: x @ (w @ jnp.ones((4, 4))),
        lambda w, x: x @ (w @ w),
        lambda w, x: x @ w.astype(jnp.int32),
        lambda w, x: (x @ w, w),
        lambda w, x: jax.lax.dot(1j * x, w, preferred_element_type=jnp.complex64),
        lambda w, x: jnp.einsum("bi,bi->b", x, w),
        lambda w, x: jax.lax.cond(x.sum() > 0, lambda: x @ w, lambda: x),
        lambda w, x: jax.lax.scan(lambda h, _: (h @ w, None), x, length=2)[0],
    ],
)
def test_a_use_that_is_not_understood_freezes_the_leaf(function):
    apply_fn, params, shape = plain_case(function, (4, 4), 4, 4)
    assert policies(apply_fn, params, jnp.ones(shape)) == {"w": Policy.FROZEN}


def test_a_large_frozen_matrix_draws_a_warning():
    apply_fn, params, shape = flax_case(nn.Conv(32, (3, 3), feature_group_count=2), 1, 4, 4, 8)
    with pytest.warns(UserWarning, match="params/kernel.*conv_general_dilated.*frozen"):
        assert set(policies(apply_fn, params, jnp.ones(shape)).values()) == {Policy.FROZEN}


def test_a_function_that_ignores_its_parameters_raises():
    params = {"w": jnp.ones((4, 4))}
    with pytest.raises(ValueError, match="closes over"):
        trace_model(lambda _, x: x @ params["w"], params, jnp.ones((2, 4)))


def test_two_leaves_with_one_path_raise():
    with pytest.raises(ValueError, match="a/b"):
        leaves_by_path({"a": {"b": 1}, "a/b": 2})


def test_inputs_may_be_a_tree_and_are_collected_in_float32():
    params, inputs = {"w": jnp.ones((4, 2))}, {"x": jnp.ones((3, 4)), "gain": jnp.float32(2)}

    def apply_fn(params, inputs):
        return (inputs["gain"] * inputs["x"]).astype("bfloat16") @ params["w"].astype("bfloat16")

    rows, _ = layer_inputs(apply_fn, params, inputs)
    np.testing.assert_array_equal(rows["w"], np.full((3, 4), 2, np.float32), strict=True)


def test_only_nnx_wrappers_lose_the_name_value():
    attention = collections.namedtuple("Attention", ["key", "value"])(1, nnx.Param(2))
    assert leaves_by_path({"a": attention, "b": attention._replace(value=3)}) == {
        "a/key": 1,
        "a/value": 2,
        "b/key": 1,
        "b/value": 3,
    }
