"""Every reader of a traced model understands ragged products, barriers and hijax primitives."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from jaxcl import Policy
from jaxcl._tracing.gradients import layer_gradients
from jaxcl._tracing.model import trace_model
from jaxcl._tracing.topology import output_layers
from jaxcl.testing import assert_outputs_unchanged, measure_kl
from tests.common import KEY, equations, normal, unrounded
from tests.models import UPGRADED, D, randomized
from tests.protected import project

RNG = np.random.default_rng(0)
SIZES = np.array([2, 0, 3])
ROWS = normal(RNG, 6, 8)  # The last one goes to no expert.


def weights(**shapes):
    return randomized({name: np.empty(shape) for name, shape in shapes.items()})


def ragged(x, w, sizes=SIZES):
    return jax.lax.ragged_dot(x, w, jnp.asarray(sizes))


def experts(params, x):
    return ragged(x, params["w"])


def test_each_expert_collects_only_its_own_rows():
    params, own = weights(w=(3, 8, 4)), np.split(ROWS, np.cumsum(SIZES))[:3]
    moments = jaxcl.collect_moments(experts, params, [ROWS])
    np.testing.assert_array_equal(moments.layers["w"].count, SIZES)
    np.testing.assert_allclose(moments.layers["w"].gram, [x.T @ x for x in own], atol=1e-5)
    spaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    np.testing.assert_array_equal(spaces.layers["w"].rank, SIZES)
    samples = jaxcl.collect_samples(KEY, experts, params, [ROWS], max_samples=3).layers["w"]
    np.testing.assert_allclose(np.sum(samples, axis=1), [x.sum(axis=0) for x in own], atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "kernel", "sizes", "numbers"),
    [
        ((4, 5), (4, 3, 2), [1, 2, 2], ((([0], [0]), ([], [])), [1], [1])),
        ((5, 2, 4), (2, 4, 3, 2), [4, 1], ((([1, 2], [3, 1]), ([], [])), [0], [0])),
        ((2, 5, 4), (2, 3, 4, 2), [[1, 2, 2], [0, 4, 0]], ((([2], [2]), ([0], [0])), [1], [1])),
        ((5, 2, 4), (3, 2, 4, 2), [[1, 2, 2], [0, 4, 0]], ((([2], [2]), ([1], [1])), [0], [0])),
        ((2, 5, 4), (3, 4, 2), [3, 1, 1], ((([2], [1]), ([], [])), [1], [0])),
    ],
)
def test_any_layout_of_experts_is_read_as_jax_computes_it(inputs, kernel, sizes, numbers):
    def apply_fn(params, x):
        dimensions = jax.lax.RaggedDotDimensionNumbers(*numbers)
        return jax.lax.ragged_dot_general(x, params["w"], jnp.array(sizes), dimensions)

    params, x = weights(w=kernel), normal(RNG, *inputs)
    model, expected = trace_model(unrounded(apply_fn), params, x), unrounded(apply_fn)(params, x)
    recorded, _ = model.program.record([params["w"], x], [model.uses[0].operand])
    np.testing.assert_allclose(recorded[0], expected, atol=1e-5)
    gram = np.asarray(jaxcl.collect_moments(apply_fn, params, [x]).layers["w"].gram)
    matrix = np.asarray(model.layout.layers["w"].to_matrix(params["w"]))
    np.testing.assert_allclose(np.sum(matrix * (gram @ matrix)), np.sum(expected**2), rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: ragged(w, x.reshape(3, 8, 2)),
        lambda w, x: jax.lax.ragged_dot(x, jnp.stack([w] * 3), SIZES, group_offset=1),
        lambda w, x: jax.lax.ragged_dot_general(
            x, w, SIZES, jax.lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])
        ),
    ],
    ids=["weight on the left", "offset", "ragged features"],
)
def test_other_ragged_products_freeze_their_weight(function):
    model = trace_model(lambda p, x: function(p["w"], x), weights(w=(8, 8)), ROWS)
    assert model.layout.by_path["w"].policy == Policy.FROZEN


def test_a_layer_below_experts_is_no_output_layer():
    params = weights(v=(8, 8), w=(3, 8, 4))
    assert output_layers(trace_model(lambda p, x: experts(p, x @ p["v"]), params, ROWS)) == {"w"}


def test_the_model_still_runs_its_own_ragged_product():
    params = weights(v=(8, 8), w=(3, 8, 4))
    model = trace_model(lambda p, x: experts(p, x @ p["v"]), params, ROWS)
    traced = jax.make_jaxpr(lambda p: model.run(p, ROWS, lambda *_: None))(params)
    assert "ragged_dot_general" in {equation.primitive.name for equation in equations(traced)}


def test_experts_have_the_curvature_of_separate_layers():
    def separate(params, x):
        return jnp.concatenate([x[:1000] @ params["0"], x[1000:] @ params["1"]])

    def together(params, x):
        return ragged(x, params["w"], [1000, 3000])

    rng = np.random.default_rng(1)
    old, x = weights(w=(2, 8, 4)), normal(rng, 4000, 8)
    new = {"w": old["w"] + normal(rng, 2, 8, 4) / 50}
    curvature = jaxcl.collect_curvature(
        KEY, together, old, [x] * 32, likelihood="categorical", damping=(0, 0), previous=None
    )
    apart = [dict(zip("01", params["w"], strict=True)) for params in (old, new)]
    measured = measure_kl(separate, *apart, [x])
    assert measure_kl(together, old, new, [x]) == pytest.approx(measured, rel=1e-2)
    assert jaxcl.predicted_kl(curvature, new) == pytest.approx(measured, rel=0.15)


def test_a_barrier_does_not_mix_its_operands():
    def apply_fn(params, x):
        params, x = jax.lax.optimization_barrier((params, x))
        return x @ params["w"] + params["bias"]

    layout = trace_model(apply_fn, weights(w=(8, 2), bias=(2,), unused=(8, 2)), ROWS).layout
    policies = {leaf.path: leaf.policy for leaf in layout.leaves}
    assert policies == {"w": Policy.PROJECTED, "bias": Policy.FROZEN, "unused": Policy.FREE}


def test_a_weight_in_the_announced_scan_is_not_taken_for_unused(request):
    def apply_fn(params, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, params["stack"])[0] @ params["head"]

    request.addfinalizer(lambda: jax.config.update("jax_scan3", False))
    jax.config.update("jax_scan3", True)
    layout = trace_model(apply_fn, weights(stack=(2, 8, 8), head=(8, 2)), ROWS).layout
    assert layout.by_path["stack"].policy != Policy.FREE


@pytest.mark.parametrize(("rows", "stack"), [("x", None), (None, "x"), ("x", "x")])
def test_experts_are_collected_on_an_explicit_mesh(rows, stack):
    def apply_fn(params, x):
        return jax.lax.ragged_dot(x, params["w"], SIZES, out_sharding=jax.P(rows)) @ params["head"]

    # A CPU cannot compile a ragged product of sharded rows, so this only traces it.
    with jax.set_mesh(jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        params = {"w": jax.device_put(normal(RNG, 3, 8, 4), jax.P(stack)), "head": jnp.ones((4, 2))}
        collect = functools.partial(jaxcl.update_moments, None, apply_fn)
        moments = jax.eval_shape(collect, params, jax.device_put(ROWS, jax.P(rows)))
    assert moments.layers["w"].gram.shape == (3, 8, 8)


def with_vjp(x, w):
    layer = jax.custom_vjp(lambda x, w: x @ w)
    layer.defvjp(lambda x, w: jax.vjp(jnp.matmul, x, w), lambda pull_back, g: pull_back(g))
    return layer(x, w)


def with_jvp(x, w):
    layer = jax.custom_jvp(lambda x, w: x @ w)
    layer.defjvp(lambda primals, tangents: jax.jvp(jnp.matmul, primals, tangents))
    return layer(x, w)


# Each computes x @ w.
LAYERS = {
    "barrier": lambda x, w: jnp.matmul(*jax.lax.optimization_barrier((x, w))),
    "remat": lambda x, w: jax.checkpoint(jnp.matmul)(x, w),
    "custom vjp": with_vjp,
    "custom jvp": with_jvp,
    "vmap of custom vjp": jax.vmap(with_vjp, (0, None)),
    "ragged dot": lambda x, w: ragged(x, w[None], [len(x)]),
}


def network(layer):
    return lambda p, x: layer(jax.nn.relu(layer(x, p["first"])), p["second"])


@pytest.mark.usefixtures("upgraded_jax")
@pytest.mark.parametrize("name", LAYERS)
def test_padding_is_left_out(name):
    params, is_real = weights(first=(8, 8), second=(8, 4)), np.arange(6) % 2 == 0
    masked = jaxcl.collect_moments(
        network(LAYERS[name]), params, [ROWS], input_mask=lambda _: is_real
    )
    expected = jaxcl.collect_moments(network(jnp.matmul), params, [ROWS[is_real]])
    for path, moment in expected.layers.items():
        np.testing.assert_allclose(np.squeeze(masked.layers[path].gram), moment.gram, atol=1e-5)
        assert masked.layers[path].count == 3


@pytest.mark.usefixtures("upgraded_jax")
@pytest.mark.parametrize("name", LAYERS)
def test_the_curvature_is_that_of_plain_layers(name):
    old, batches = (
        weights(first=(8, 8), second=(8, 4)),
        list(normal(np.random.default_rng(1), 200, 20, 8)),
    )
    new = jax.tree.map(lambda w: w + w.T.reshape(w.shape) / 10, old)
    found, expected = (
        jaxcl.collect_curvature(
            KEY, network(layer), old, batches, likelihood="categorical", previous=None
        )
        for layer in (LAYERS[name], jnp.matmul)
    )
    assert found.layers.keys() == old.keys()
    predicted = float(jaxcl.predicted_kl(expected, new))
    assert jaxcl.predicted_kl(found, new) == pytest.approx(predicted, rel=0.15)


@pytest.mark.usefixtures("upgraded_jax")
@pytest.mark.parametrize("name", ["barrier", "remat", "experts"])
def test_a_fresh_adapter_learns_and_leaves_the_old_outputs(name):
    layer, stack = (ragged, (3,)) if name == "experts" else (LAYERS[name], ())

    def base(params, x):
        return layer(x, params["w"])

    def adapted(params, x):
        return base(params, x) + layer(layer(x, params["a"]), params["b"])

    old = weights(w=(*stack, 8, 4))
    new = {**old, **weights(a=(*stack, 8, 2)), "b": np.zeros((*stack, 2, 4), np.float32)}
    moments = jaxcl.collect_moments(base, old, [ROWS])
    spaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    spaces, new = jaxcl.extend_protection(spaces, adapted, new, ROWS)
    step = project(spaces, randomized(new))
    assert np.any(step["a"])
    assert np.any(step["b"])
    assert_outputs_unchanged(adapted, new, jax.tree.map(jnp.add, new, step), ROWS)


@pytest.mark.usefixtures("upgraded_jax")
def test_the_upgraded_remat_is_kept_where_the_model_is_differentiated():
    model = UPGRADED["remat"]()
    inputs = normal(RNG, 3, D)
    traced = trace_model(model.apply_fn, model.params, inputs)
    again = jax.make_jaxpr(lambda p: traced.run(p, inputs, lambda *_: None))(model.params)
    assert "RematTraced" in str(again)
    gradients = unrounded(jax.grad(lambda p: jnp.sum(model.apply_fn(p, inputs))))(model.params)
    found = unrounded(layer_gradients)(model.apply_fn, jnp.sum, model.params, inputs).weights
    chex.assert_trees_all_close(found, gradients, atol=1e-5)
