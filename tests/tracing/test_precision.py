"""A model that asks for rounded products is collected and checked at full precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcl
from jaxcl._tracing.rewrites import at_full_precision
from jaxcl.testing import assert_outputs_unchanged, measure_kl
from tests.common import KEY, WIDTH, init_params, mlp, normal
from tests.compilations import compilations

PARAMS, INPUTS = init_params(), normal(np.random.default_rng(0), 4, WIDTH)
# Unlike the others, this precision rounds on a CPU too.
HALF = jax.lax.DotAlgorithmPreset.F16_F16_F16


def dot(x, w, precision="default"):
    return jnp.dot(x, w, precision=precision)


def with_vjp(x, w):
    layer = jax.custom_vjp(lambda x, w: dot(x, w))
    layer.defvjp(lambda x, w: (dot(x, w), (x, w)), lambda r, g: (dot(g, r[1].T), dot(r[0].T, g)))
    return layer(x, w)


def with_jvp(x, w):
    layer = jax.custom_jvp(lambda x, w: dot(x, w))
    layer.defjvp(lambda primals, tangents: jax.jvp(dot, primals, tangents))
    return layer(x, w)


def on_shards(x, w):
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(dot, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x, w)


LAYERS = {
    "default": dot,
    "high": lambda x, w: dot(x, w, "high"),
    "one side": lambda x, w: dot(x, w, ("highest", "default")),
    "algorithm": lambda x, w: dot(x, w, HALF),
    "own setting": lambda x, w: jax.default_matmul_precision("bfloat16")(jnp.dot)(x, w),
    "convolution": lambda x, w: jax.lax.conv(x[..., None], w.T[..., None], (1,), "SAME", "default")[
        ..., 0
    ],
    "ragged dot": lambda x, w: jax.lax.ragged_dot(x, w[None], jnp.array([len(x)]), "default"),
    "jit": jax.jit(dot),
    "remat": lambda x, w: jax.checkpoint(dot)(x, w),
    "scan": lambda x, w: jax.lax.scan(lambda x, _: (dot(x, w), None), x, length=2)[0],
    "cond in jit": jax.jit(lambda x, w: jax.lax.cond(x.sum() > 0, dot, jnp.dot, x, w)),
    "custom vjp": with_vjp,
    "custom jvp": with_jvp,
    "remat of custom vjp": lambda x, w: jax.checkpoint(with_vjp)(x, w),
    "shard map": on_shards,
}


def network(layer):
    def apply_fn(params, x):
        return dot(layer(dot(x, params["first"]), params["hidden"]), params["head"])

    return apply_fn, {**PARAMS, "first": PARAMS["hidden"].T}


def assert_nothing_is_rounded(function, *arguments):
    flat = jax.jit(lambda *arguments: jax.tree.leaves(function(*arguments)))
    program = jax.export.export(flat, platforms=["tpu"])(*arguments).mlir_module()
    names = ("stablehlo.dot_general", "stablehlo.convolution", "chlo.ragged_dot")
    operations = [line for line in program.splitlines() if line.lstrip().startswith("%")]
    products = [line for line in operations if any(name in line for name in names)]
    assert products
    assert not [line for line in products if line.count("HIGHEST") != 2]


@pytest.mark.parametrize("is_upgraded", [False, True], ids=["", "upgraded"])
@pytest.mark.parametrize("name", LAYERS)
def test_no_product_of_a_collector_is_rounded(name, is_upgraded, request):
    if is_upgraded:
        request.getfixturevalue("upgraded_jax")
    apply_fn, params = network(LAYERS[name])

    def collect(params, x):
        return (
            jaxcl.collect_moments(apply_fn, params, [x]),
            jaxcl.collect_samples(KEY, apply_fn, params, [x]),
            jaxcl.collect_curvature(
                KEY, apply_fn, params, [x], likelihood="categorical", previous=None
            ),
        )

    assert_nothing_is_rounded(collect, params, INPUTS)


def test_nor_is_one_in_a_loop_of_unknown_length():
    apply_fn, params = network(
        lambda x, w: jax.lax.while_loop(lambda h: dot(h, w).sum() > 9, lambda h: dot(h, w), x)
    )
    assert_nothing_is_rounded(lambda p: jaxcl.update_moments(None, apply_fn, p, INPUTS), params)


def test_the_checks_do_not_mistake_rounding_for_a_change():
    def apply_fn(params, x):
        return jax.jit(dot, static_argnums=2)(x, params["head"], HALF)

    moments = jaxcl.collect_moments(apply_fn, PARAMS, [INPUTS])
    projection = jaxcl.project_gradients(
        jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    )
    step, _ = projection.update(init_params(1), projection.init(PARAMS))
    moved = jax.tree.map(jnp.add, PARAMS, step)
    assert np.abs(apply_fn(moved, INPUTS) - apply_fn(PARAMS, INPUTS)).max() > 1e-4
    assert_outputs_unchanged(apply_fn, PARAMS, moved, INPUTS, rtol=1e-5)
    assert measure_kl(apply_fn, PARAMS, moved, [INPUTS], likelihood="gaussian") < 1e-10
    assert jaxcl.drift(moments, PARAMS, moved).layers["head"] < 1e-3


def test_an_nnx_model_with_a_transformation_is_checked_at_full_precision():
    def apply_fn(model, x):
        return nnx.vmap(lambda model, row: model(row), in_axes=(None, 0))(model, x)

    rounded, exact = (
        nnx.Linear(WIDTH, 4, precision=precision, rngs=nnx.Rngs(0))
        for precision in (HALF, "highest")
    )
    assert_outputs_unchanged(apply_fn, rounded, exact, INPUTS, rtol=1e-6)


def test_a_model_that_jax_cannot_trace_is_still_checked():
    def apply_fn(params, x):
        return np.asarray(mlp(params, x))

    assert_outputs_unchanged(apply_fn, PARAMS, PARAMS, INPUTS)
    with pytest.raises(AssertionError, match="moved"):
        assert_outputs_unchanged(apply_fn, PARAMS, init_params(1), INPUTS)
    with pytest.raises(KeyError, match="hidden"):
        assert_outputs_unchanged(apply_fn, PARAMS, {}, INPUTS)


def test_a_compiled_model_that_needs_no_change_is_not_compiled_again():
    compiled = jax.jit(lambda params: mlp(params, INPUTS))
    at_full_precision(lambda: compiled(PARAMS))
    with compilations() as names:
        at_full_precision(lambda: compiled(PARAMS))
    assert not names
