import collections
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxcl
from jaxcl import Policy
from jaxcl._tracing import sites
from jaxcl._tracing.gradients import layer_gradients
from jaxcl._tracing.model import trace_model
from jaxcl._utils.pytrees import leaves_by_path
from tests.common import KEY, normal, unrounded
from tests.models import MODELS, filled

RNG = np.random.default_rng(0)
ones = functools.partial(np.ones, dtype=np.float32)


def flax_case(module, *shape):
    shapes = jax.eval_shape(module.init, KEY, np.zeros(shape, np.float32))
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
        rows = jaxcl.update_samples(KEY, None, apply_fn, params, inputs, max_samples=None).layers
        matrices, deltas, _ = layer_gradients(apply_fn, loss, params, inputs)
        gradient = leaf.from_matrix(rows[path].T @ deltas[path])
        true_gradient = jax.grad(lambda p: loss(apply_fn(p, inputs)))(params)
        expected = leaves_by_path(true_gradient)[path]
        return (
            (outputs, apply_fn(params, inputs)),
            (gradient, expected),
            (leaf.from_matrix(matrices[path]), expected),
        )

    with jax.default_matmul_precision("highest"):
        for ours, expected in both_ways(inputs):
            np.testing.assert_allclose(ours, expected, atol=2e-4)


@st.composite
def convolutions(draw):
    dimensions, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * dimensions))

    module = nn.Conv(
        2 * groups,
        kernel_size=each(1, 3),
        strides=each(1, 3),
        padding=tuple(zip(each(-1, 2), each(0, 2), strict=True)),
        input_dilation=each(1, 2),
        kernel_dilation=each(1, 2),
        feature_group_count=groups,
        use_bias=False,
    )
    return module, (2, *each(4, 5), groups * draw(st.integers(1, 2)))


@given(convolutions())
def test_the_moments_of_any_convolution_give_the_norm_of_each_output_channel(case):
    apply_fn, params, shape = flax_case(case[0], *case[1])
    inputs = normal(np.random.default_rng(0), *shape)
    outputs = np.asarray(jax.jit(unrounded(apply_fn))(params, inputs))
    assume(outputs.size)
    moments = jaxcl.collect_moments(apply_fn, params, [inputs])
    ((path, leaf),) = moments.layout.layers.items()
    matrix = np.asarray(jax.jit(leaf.to_matrix)(params["params"]["kernel"]))
    squares = np.sum(matrix * (np.asarray(moments.layers[path].gram) @ matrix), axis=-2)
    expected = np.sum(outputs.reshape(-1, outputs.shape[-1]) ** 2, axis=0)
    np.testing.assert_allclose(squares.ravel(), expected, rtol=1e-3, atol=1e-4)


def test_patches_taken_in_parts_count_once(monkeypatch):
    apply_fn, params, shape = flax_case(nn.Conv(4, (2, 2), feature_group_count=2), 7, 3, 3, 4)
    inputs = normal(RNG, *shape)
    whole = jaxcl.collect_moments(apply_fn, params, [inputs]).layers["params/kernel"]
    monkeypatch.setattr(sites, "_MAX_PATCH_NUMBERS", 400)
    parts = jaxcl.collect_moments(apply_fn, params, [inputs]).layers["params/kernel"]
    np.testing.assert_allclose(parts.gram, whole.gram, atol=1e-4)
    np.testing.assert_array_equal(parts.count, [63, 63])
    rows = np.asarray(
        jaxcl.collect_samples(KEY, apply_fn, params, [inputs]).layers["params/kernel"]
    )
    np.testing.assert_allclose(rows.mT @ rows, whole.gram, atol=1e-4)


def collected(name):
    model = MODELS[name]()
    inputs = model.inputs(np.random.default_rng(0))
    return jaxcl.collect_moments(model.apply_fn, model.params, [inputs, inputs]), model, inputs


def test_each_layer_of_a_stack_has_its_own_moment():
    moments, model, inputs = collected("plain nested scans")
    for stage, stack in enumerate(model.params["w"]):
        for index in (2, 1, 0):
            gram = np.asarray(moments.layers["w"].gram)[3 * stage + index]
            np.testing.assert_allclose(gram, 2 * inputs.T @ inputs, atol=2e-3)
            inputs = inputs + np.tanh(inputs @ stack[index])


def test_an_entry_of_a_stack_that_is_not_used_stays_free():
    apply_fn, params, shape = plain_case(lambda w, x: x @ w[1], (3, 4, 2), 9, 4)
    spaces = jaxcl.principal_subspaces(
        jaxcl.collect_moments(apply_fn, params, [normal(RNG, *shape)]), energy=1.0, previous=None
    )
    np.testing.assert_array_equal(spaces.layers["w"].rank, [0, 4, 0])


@pytest.mark.parametrize(
    ("name", "layers", "inputs"),
    [("linen attention", 4, 2), ("equinox attention", 4, 2), ("linen fused lstm", 8, 2)],
)
def test_layers_that_read_one_input_share_its_moment_and_its_basis(name, layers, inputs):
    moments, *_ = collected(name)
    arrays = jax.tree.leaves(moments.replace(marks=None))  # Each parameter has a mark of its own.
    assert (len(moments.layers), len(arrays)) == (layers, 4 * inputs)
    assert (
        len(set(map(id, jaxcl.principal_subspaces(moments, previous=None).layers.values())))
        == inputs
    )


def test_an_input_is_shared_through_casts_and_only_while_it_is_the_same():
    params = {"q": ones((4, 2)), "k": ones((4, 2))}
    first, second = np.eye(4, dtype=np.float32)[:2, None]

    def apply_fn(params, inputs):
        pairs = zip((inputs[0], inputs[-1]), params.values(), strict=True)
        return [x.astype("bfloat16") @ w.astype("bfloat16") for x, w in pairs]

    assert len(jaxcl.collect_moments(apply_fn, params, [[first]]).distinct) == 1
    moments = jaxcl.collect_moments(apply_fn, params, [[first], [first, second], [first]])
    diagonals = [np.diag(moment.gram).tolist() for moment in moments.layers.values()]
    assert diagonals == [[3, 0, 0, 0], [2, 1, 0, 0]]


def test_a_table_counts_the_rows_that_are_read():
    apply_fn, params, _ = plain_case(lambda w, x: w[x] + w[jnp.arange(2)].sum(), (6, 2))
    moments = jaxcl.collect_moments(apply_fn, params, [np.array([[-1, 3], [3, 0]])])
    np.testing.assert_array_equal(moments.lookups["w"], [2, 1, 0, 2, 0, 1])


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
    assert list(policies(apply_fn, params, ones(shape)).items()) == [
        ("params/trunk/kernel", Policy.PROJECTED),
        ("params/trunk/bias", Policy.FROZEN),
        ("params/norm/scale", Policy.FROZEN),
        ("params/old/kernel", Policy.PROJECTED),
        ("params/new/kernel", Policy.FREE),
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: x @ jnp.tanh(w),
        lambda w, x: x @ (w * jnp.tri(4)),
        lambda w, x: x @ (w * w),
        lambda w, x: x @ (w + w.T),
        lambda w, x: x @ (1 / w),
        lambda w, x: x[:, :2] @ w[:2],
        lambda w, x: x @ jnp.roll(w, 1, axis=0),
        lambda w, x: x[:, :2] @ w.reshape(2, 8),
        lambda w, x: x @ w + w[x[:, 0].astype(int)],
        lambda w, x: x @ w + w.sum(),
        lambda w, x: x @ w @ w.T,
        lambda w, x: x @ jax.lax.map(lambda pair: pair[0] * pair[1], (w, jnp.arange(4.0))),
        lambda w, x: x @ (w @ w),
        lambda w, x: x @ w.astype(jnp.int32),
        lambda w, x: (x @ w, w),
        lambda w, x: jax.lax.dot(1j * x, w, preferred_element_type=jnp.complex64),
        lambda w, x: jax.lax.cond(x.sum() > 0, lambda: x @ w, lambda: x),
        lambda w, x: jax.lax.scan(lambda w, x: (w + 1, x @ w), w, x)[1],
        lambda w, x: jax.lax.scan(lambda h, x: (w, x @ h), jnp.eye(4), x)[1],
        lambda w, x: jax.lax.while_loop(lambda h: h.sum() < 9, lambda h: h @ w, x),
    ],
)
def test_a_use_that_is_not_understood_freezes_the_leaf(function):
    apply_fn, params, shape = plain_case(function, (4, 4), 4, 4)
    assert policies(apply_fn, params, ones(shape)) == {"w": Policy.FROZEN}


def test_a_large_frozen_matrix_draws_a_warning():
    apply_fn, params, shape = flax_case(nn.WeightNorm(nn.Dense(32)), 1, 32)
    with pytest.warns(UserWarning, match="kernel.*frozen instead of projected"):
        assert set(policies(apply_fn, params, ones(shape)).values()) == {Policy.FROZEN}


def test_a_large_matrix_that_a_later_task_freezes_draws_a_warning():
    params, batches = {"w": ones((32, 32))}, [ones((1, 32))]
    first = jaxcl.collect_moments(lambda p, x: x @ p["w"], params, batches)
    second = jaxcl.collect_moments(lambda p, x: x @ p["w"].T, params, batches)
    with pytest.warns(UserWarning, match="'w'.*different axes.*frozen"):
        jaxcl.merge(first, second)


@pytest.mark.filterwarnings("error")
def test_a_table_of_positions_is_a_bias():
    apply_fn, params, shape = plain_case(lambda w, x: x + w[:, :5], (1, 64, 64), 2, 5, 64)
    assert policies(apply_fn, params, ones(shape)) == {"w": Policy.FROZEN}


def test_a_function_that_ignores_its_parameters_raises():
    params = {"w": ones((4, 4))}
    with pytest.raises(ValueError, match="closes over"):
        trace_model(lambda _, x: x @ params["w"], params, ones((2, 4)))


def test_two_leaves_with_one_path_raise():
    with pytest.raises(ValueError, match="a/b"):
        leaves_by_path({"a": {"b": 1}, "a/b": 2})


def test_inputs_may_be_any_tree_and_are_collected_in_float32():
    params = {"heads": [ones((4, 2)), ones((4, 2))]}
    inputs = {"x": ones((3, 4)), "gain": 2.0, "head": 1, "dtype": "bfloat16", "extra": None}

    def apply_fn(params, inputs):
        x, w = inputs["gain"] * inputs["x"], params["heads"][inputs["head"]]
        return x.astype(inputs["dtype"]) @ w.astype(inputs["dtype"])

    (moment,) = jaxcl.collect_moments(apply_fn, params, [inputs]).layers.values()
    np.testing.assert_array_equal(moment.gram, np.full((4, 4), 12, np.float32), strict=True)


def test_a_whole_equinox_model_may_stand_for_its_parameters():
    mlp = filled(eqx.filter_eval_shape(eqx.nn.MLP, 4, 2, 8, 1, key=KEY))
    model = eqx.nn.Sequential([*mlp.layers, eqx.nn.Dropout(0.0)])
    moments = jaxcl.collect_moments(lambda m, x: jax.vmap(m)(x), model, [normal(RNG, 2, 4)])
    spaces = jaxcl.principal_subspaces(moments, previous=None)
    projection = jaxcl.project_gradients(spaces)
    params = eqx.filter(model, eqx.is_array)
    updates, _ = jax.device_get(jax.jit(projection.update)(params, projection.init(params)))
    assert updates.layers[0].weight.any()
    assert not updates.layers[0].bias.any()
    assert len(jaxcl.diagnose(spaces, model)) == 4


def test_only_nnx_wrappers_lose_the_name_value():
    attention = collections.namedtuple("Attention", ["key", "value"])(1, nnx.Param(2))
    assert leaves_by_path({"a": attention, "b": attention._replace(value=3)}) == {
        "a/key": 1,
        "a/value": 2,
        "b/key": 1,
        "b/value": 3,
    }
