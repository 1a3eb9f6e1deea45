"""`collect_curvature`, against exact Fisher matrices and measured divergences."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxcl
from jaxcl import Policy
from jaxcl.testing import assert_kl_within, measure_kl
from tests.common import KEY, WIDTH, equations, mlp, normal
from tests.limit.common import (
    OLD,
    PARAMS,
    assert_matrices_close,
    dense_factor,
    dense_fisher,
    mlp_curvature,
    moved,
    undamped,
)
from tests.models import MODELS


def linear(params, inputs):
    return inputs @ params["w"]


def smoothed(probabilities):
    return 0.9 * np.asarray(probabilities, float) + 0.1 / probabilities.shape[-1]


def output_covariances(likelihood, logits):
    """The Fisher matrix of each smoothed prediction with respect to its logits."""
    if likelihood == "categorical":
        return [np.diag(p) - np.outer(p, p) for p in smoothed(jax.nn.softmax(logits))]
    chances = smoothed(np.stack([jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)], axis=-1))
    variances = chances.prod(axis=-1)
    return [np.diag(v if likelihood == "bernoulli" else np.ones_like(v)) for v in variances]


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_a_linear_model_gets_its_exact_fisher_matrix(likelihood):
    # The logits depend only on a constant feature, so the exact matrix is a Kronecker product.
    rng = np.random.default_rng(0)
    inputs = np.c_[np.ones(20_000), normal(rng, 20_000, 3) @ normal(rng, 3, 3)].astype(np.float32)
    params = {"w": np.r_[[[1.5, 0, -1]], np.zeros((3, 3))].astype(np.float32)}
    covariances = output_covariances(likelihood, linear(params, inputs))
    exact = np.einsum("ni,nj,nab->iajb", inputs, inputs, covariances).reshape(12, 12) / len(inputs)

    batches = np.split(inputs, 4)
    curvature = jaxcl.collect_curvature(
        KEY, linear, params, batches, likelihood=likelihood, previous=None
    )
    assert_matrices_close(dense_fisher(curvature.layers["w"]), exact, 0.03)
    new = moved(params, 0.02)
    change, predicted = (
        np.ravel(new["w"] - params["w"]),
        jaxcl.predicted_kl(undamped(curvature), new),
    )
    np.testing.assert_allclose(predicted, change @ exact @ change / 2, rtol=0.05)
    measured = measure_kl(linear, params, new, batches, likelihood=likelihood)
    # Smoothing adds a little to the curvature of these predictions, which are not confident.
    assert 0.95 < predicted / measured < (1.05 if likelihood == "gaussian" else 1.2)


def test_a_softmax_that_depends_on_its_inputs_gets_the_factors_of_kfac():
    inputs, params = np.tile(OLD, (40, 1)), {"w": PARAMS["head"]}
    b = np.mean(output_covariances("categorical", linear(params, OLD)), axis=0)
    curvature = jaxcl.collect_curvature(
        KEY, linear, params, [inputs], likelihood="categorical", previous=None
    )
    assert_matrices_close(dense_fisher(curvature.layers["w"]), np.kron(OLD.T @ OLD / 256, b), 0.03)


def test_a_full_rank_equals_no_rank():
    chex.assert_trees_all_close(mlp_curvature(WIDTH), mlp_curvature(None))


@pytest.mark.parametrize(("rank", "rtol"), [(4, 1e-4), (3, 0.15)], ids=["exact", "sketched"])
def test_a_low_rank_keeps_the_leading_eigenvalues_and_the_mean_of_the_rest(rank, rtol):
    values = np.linalg.eigvalsh(OLD.T @ OLD / np.sum(OLD**2))[::-1]
    low = mlp_curvature(rank).layers["hidden"]
    np.testing.assert_allclose(low.inputs.values, values[:rank], rtol=rtol)
    np.testing.assert_allclose(low.inputs.rest, values[rank:].mean(), rtol=rtol)
    np.testing.assert_allclose(low.trace, mlp_curvature().layers["hidden"].trace, rtol=1e-5)


def test_with_a_rank_no_array_is_square():
    params = {"hidden": np.zeros((301, 203), np.float32), "head": np.zeros((203, 407), np.float32)}

    def two_tasks(params, inputs):
        first = jaxcl.collect_curvature(
            KEY, mlp, params, [inputs], rank=4, likelihood="categorical", previous=None
        )
        second = jaxcl.collect_curvature(
            KEY, mlp, params, [inputs], rank=4, likelihood="categorical", previous=first
        )
        return jaxcl.project_params(second, params, max_estimated_kl=0.1)

    traced = jax.make_jaxpr(two_tasks)(params, np.zeros((8, 301), np.float32))
    shapes = {v.aval.shape for equation in equations(traced) for v in equation.outvars}
    assert (301, 16) in shapes
    assert not [shape for shape in shapes if any(shape.count(n) > 1 for n in (301, 203, 407))]


@pytest.mark.parametrize("rank", [None, 3])
def test_tasks_add_by_their_traces_in_constant_memory(rank):
    # Together they span three directions, so a sketch loses nothing.
    tasks, later = (
        [OLD * (np.arange(WIDTH) < 2), 3 * OLD * np.isin(np.arange(WIDTH), [1, 2])],
        moved(PARAMS, 0.1),
    )
    tasks = [inputs.astype(np.float32) for inputs in tasks]
    first = jaxcl.collect_curvature(
        KEY, mlp, PARAMS, tasks[:1], rank=rank, likelihood="categorical", previous=None
    )
    alone = jaxcl.collect_curvature(
        KEY, mlp, later, tasks[1:], rank=rank, likelihood="categorical", previous=None
    )
    both = jaxcl.collect_curvature(
        KEY, mlp, later, tasks[1:], rank=rank, likelihood="categorical", previous=first
    )
    *parts, total = (
        float(c.layers["hidden"].trace) * dense_factor(c.layers["hidden"].inputs)
        for c in (first, alone, both)
    )
    assert_matrices_close(total, sum(parts), 1e-3)
    chex.assert_trees_all_equal_shapes(first, both)
    assert both.task_count == 2
    assert jaxcl.predicted_kl(both, later) == 0 < jaxcl.predicted_kl(both, PARAMS)


def test_a_scanned_stack_equals_separate_layers():
    def scanned(params, x):
        return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params["w"], reverse=True)[
            0
        ]

    def unrolled(params, x):
        for w in reversed(params):
            x = x + jnp.tanh(x @ w)
        return x

    stack = normal(np.random.default_rng(0), 3, WIDTH, WIDTH) / 4
    one = jaxcl.collect_curvature(
        KEY, scanned, {"w": stack}, [OLD], likelihood="categorical", previous=None
    )
    apart = jaxcl.collect_curvature(
        KEY, unrolled, list(stack), [OLD], likelihood="categorical", previous=None
    )
    new = moved(stack, 0.01)
    assert one.depth == apart.depth == 3
    np.testing.assert_allclose(
        jaxcl.predicted_kl(one, {"w": new}), jaxcl.predicted_kl(apart, list(new)), rtol=1e-4
    )


@pytest.mark.parametrize(
    "name",
    [
        "linen dense general",
        "linen experts",
        "linen attention",
        "linen shared",
        "linen gru",
        "linen conv 2d",
        "linen grouped conv",
        "linen scan of remat",
        "equinox mlp",
        "plain merged lora",
        "plain split weight",
        "plain nested scans",
        "plain loop over a stack",
        "plain custom vjp",
    ],
)
def test_every_kind_of_layer_predicts_a_small_change(name):
    model, rng = MODELS[name](), np.random.default_rng(0)
    batches = [normal(rng, 128, *model.shape[1:]) for _ in range(8)]
    curvature = jaxcl.collect_curvature(
        KEY, model.apply_fn, model.params, batches, likelihood="gaussian", previous=None
    )
    new = jaxcl.project_params(curvature, moved(model.params, 1e-3), max_estimated_kl=1e3)
    measured = measure_kl(model.apply_fn, model.params, new, batches, likelihood="gaussian")
    # The effects of random changes are independent, so they do not need the factor L.
    assert 0.6 < jaxcl.predicted_kl(undamped(curvature), new) / curvature.depth / measured < 1.6


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: jnp.einsum("bi,hki->bhk", x, w.transpose(2, 1, 0)).mT,
        lambda x, w: jnp.einsum("bi,ihk->bhk", x / 3, 3 * w),
    ],
    ids=["rearranged", "scaled"],
)
def test_output_gradients_are_in_the_order_and_scale_of_the_weight(use):
    gains = np.arange(6, dtype=np.float32)

    def model(params, x):
        return use(x, params["w"]).reshape(len(x), 6) * gains

    # A scaled weight is measured from whole-batch gradients, which need many batches.
    params, batches = {"w": np.ones((WIDTH, 2, 3), np.float32)}, [OLD] * 1000
    curvature = jaxcl.collect_curvature(
        KEY, model, params, batches, likelihood="gaussian", previous=None
    )
    exact = np.kron(OLD.T @ OLD / len(OLD), np.diag(gains**2))
    assert_matrices_close(dense_fisher(curvature.layers["w"]), exact, 0.1)


def language_model(params, tokens):
    return jnp.tanh(params["table"][tokens] @ params["hidden"] + params["bias"]) @ params["head"]


WORDS = {**PARAMS, "table": OLD[:10], "bias": OLD[10], "new_head": OLD[11:13]}
TOKENS = np.random.default_rng(0).integers(1, 6, (64, 8))


def test_padding_counts_neither_as_input_nor_as_prediction():
    padded, mask = np.pad(TOKENS, ((0, 0), (0, 24))), lambda tokens: tokens != 0
    plain = jaxcl.collect_curvature(
        KEY, language_model, WORDS, [TOKENS], likelihood="categorical", previous=None
    )
    masked = jaxcl.collect_curvature(
        KEY,
        language_model,
        WORDS,
        [padded],
        input_mask=mask,
        likelihood="categorical",
        previous=None,
    )
    np.testing.assert_array_equal(np.flatnonzero(masked.lookups["table"]), [1, 2, 3, 4, 5])
    new = jaxcl.project_params(plain, moved(WORDS, 0.1), max_estimated_kl=0.01)
    np.testing.assert_allclose(jaxcl.predicted_kl(masked, new), 0.01, rtol=0.15)
    np.testing.assert_allclose(
        measure_kl(language_model, WORDS, new, [padded], input_mask=mask),
        measure_kl(language_model, WORDS, new, [TOKENS]),
        rtol=1e-4,
    )


def test_every_parameter_is_limited_frozen_or_free():
    curvature, new = (
        jaxcl.collect_curvature(
            KEY, language_model, WORDS, [TOKENS], likelihood="categorical", previous=None
        ),
        moved(WORDS, 0.1),
    )
    assert jaxcl.predicted_kl(curvature, new) == np.inf
    assert np.isfinite(jaxcl.predicted_kl(curvature, new, free=["table", "bias"]))
    kept = jaxcl.project_params(curvature, new, max_estimated_kl=0.01)
    np.testing.assert_array_equal(kept["bias"], WORDS["bias"])
    np.testing.assert_array_equal(kept["table"][1:6], WORDS["table"][1:6])
    np.testing.assert_array_equal(kept["table"][6:], new["table"][6:])
    np.testing.assert_array_equal(kept["new_head"], new["new_head"])
    assert_kl_within(language_model, WORDS, kept, [TOKENS], max_kl=0.01)
    with pytest.raises(AssertionError, match="Old predictions have moved"):
        assert_kl_within(language_model, WORDS, new, [TOKENS], max_kl=0.01)


def test_a_diagonal_fisher_matrix_is_that_of_single_predictions():
    def logits(bias):
        return language_model({**WORDS, "bias": bias}, TOKENS).reshape(-1, 4)

    jacobians = jax.jacfwd(logits)(WORDS["bias"])
    covariances = output_covariances("categorical", logits(WORDS["bias"]))
    exact = np.einsum("nai,nab,nbi->i", jacobians, covariances, jacobians) / TOKENS.size
    curvature = jaxcl.collect_curvature(
        KEY,
        language_model,
        WORDS,
        [TOKENS] * 400,
        diagonal=["bias", "table"],
        likelihood="categorical",
        previous=None,
    )
    assert_matrices_close(curvature.diagonals["bias"], exact, 0.15)
    new = moved(WORDS, 0.1)
    kept = jaxcl.project_params(curvature, new, max_estimated_kl=0.01)
    assert np.all(kept["table"][1:6] != WORDS["table"][1:6])
    # Damping gives the rows that were not read a cost too.
    assert np.all(np.abs(kept["table"] - WORDS["table"]) < np.abs(new["table"] - WORDS["table"]))
    assert_kl_within(language_model, WORDS, kept, [TOKENS], max_kl=0.01)


def test_a_tied_embedding_is_frozen():
    model = MODELS["linen tied embedding"]()
    curvature = jaxcl.collect_curvature(
        KEY, model.apply_fn, model.params, [TOKENS], likelihood="categorical", previous=None
    )
    assert curvature.layout.by_path["params/Embed_0/embedding"].policy == Policy.FROZEN
    assert list(curvature.layers) == ["params/Dense_0/kernel"]


def test_layers_that_are_left_out_are_frozen_without_a_copy():
    curvature = jaxcl.collect_curvature(
        KEY, mlp, PARAMS, [OLD], layers="head", likelihood="categorical", previous=None
    )
    assert list(curvature.reference) == list(curvature.layers) == ["head"]
    new = moved(PARAMS, 0.1)
    assert np.isfinite(jaxcl.predicted_kl(curvature, {**PARAMS, "head": new["head"]}))
    assert jaxcl.predicted_kl(curvature, new) == np.inf
    with pytest.raises(ValueError, match="layers= left them out"):
        jaxcl.project_params(curvature, new, max_estimated_kl=0.1)
    assert np.isnan(
        jax.jit(jaxcl.project_params)(curvature, new, max_estimated_kl=0.1)["head"]
    ).all()


@pytest.mark.parametrize("start", [0.0, 1e-6])
def test_the_other_factor_of_an_adapter_at_zero_is_frozen(start):
    def call(model, inputs):
        return model(inputs)

    model = nnx.LoRALinear(WIDTH, 4, lora_rank=2, rngs=nnx.Rngs(0))
    model.lora.lora_b[...] += start
    with pytest.warns(UserWarning, match=r"no curvature for \['lora/lora_a'\]"):
        curvature = jaxcl.collect_curvature(
            KEY, call, model, [OLD], likelihood="categorical", previous=None
        )
    tuned = nnx.merge(nnx.graphdef(model), moved(nnx.state(model), 3.0))
    kept = jaxcl.project_params(curvature, tuned, max_estimated_kl=0.01)
    np.testing.assert_array_equal(kept.lora.lora_a[...], model.lora.lora_a[...])
    assert np.abs(kept.lora.lora_b[...]).max() > 1e-3
    assert_kl_within(call, model, kept, [OLD], max_kl=0.015)

    # The next task sees the factor, but says nothing about the first task's inputs.
    later = jaxcl.collect_curvature(
        KEY, call, kept, [OLD], likelihood="categorical", previous=curvature
    )
    assert later.blind["lora/lora_a"]


def test_each_task_may_use_its_own_head():
    def through(name):
        return lambda params, x: mlp({**params, "head": params[name]}, x)

    params = {**PARAMS, "second": PARAMS["head"]}
    first = jaxcl.collect_curvature(
        KEY, through("head"), params, [OLD], likelihood="categorical", previous=None
    )
    assert jaxcl.predicted_kl(first, {**params, "second": -params["second"]}) == 0
    both = jaxcl.collect_curvature(
        KEY, through("second"), params, [OLD], likelihood="categorical", previous=first
    )
    assert (set(both.layers), both.depth) == ({"hidden", "head", "second"}, 2)
    del params["head"]
    with pytest.raises(ValueError, match=r"earlier tasks use \['head'\]"):
        jaxcl.collect_curvature(
            KEY, through("second"), params, [OLD], likelihood="categorical", previous=first
        )


def test_probabilities_in_place_of_logits_are_refused():
    with pytest.raises(ValueError, match="looks like probabilities"):
        jaxcl.collect_curvature(
            KEY,
            lambda p, x: jax.nn.softmax(mlp(p, x)),
            PARAMS,
            [OLD],
            likelihood="categorical",
            previous=None,
        )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rank": 0}, ValueError, "rank must be"),
        ({"damping": 0.1}, ValueError, "damping must be two numbers"),
        ({"damping": (0.1, -1)}, ValueError, "damping must be a number in"),
        ({"likelihood": "poisson"}, ValueError, "Unknown likelihood"),
        ({"previous": {}}, TypeError, "previous must be Curvature"),
        ({"batches": []}, ValueError, "no data"),
        ({"batches": [OLD * np.nan]}, ValueError, "NaN"),
        ({"apply_fn": lambda p, x: mlp(p, x)[:, :1]}, ValueError, "likelihood='bernoulli'"),
        ({"apply_fn": lambda p, x: mlp(p, x).argmax(1)}, TypeError, "only logits"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        jaxcl.collect_curvature(
            KEY,
            **{
                "apply_fn": mlp,
                "params": PARAMS,
                "batches": [OLD],
                "previous": None,
                "likelihood": "categorical",
                **changes,
            },
        )


def test_the_divergence_is_measured_between_models_of_different_structure():
    base = nnx.Linear(WIDTH, 4, rngs=nnx.Rngs(0))
    adapted = nnx.LoRA(WIDTH, 2, 4, base_module=base, rngs=nnx.Rngs(1))
    assert measure_kl(lambda model, x: model(x), base, adapted, [OLD]) == 0
    adapted.lora_b[...] = PARAMS["head"][:2]
    exact = optax.kl_divergence(jax.nn.log_softmax(adapted(OLD)), jax.nn.softmax(base(OLD))).mean()
    measured = measure_kl(lambda model, x: model(x), base, adapted, [OLD[:200], OLD[200:]])
    np.testing.assert_allclose(measured, exact, rtol=1e-4)


@pytest.mark.parametrize(
    ("scale", "inputs"), [(None, OLD[:32]), (2.0, OLD)], ids=["few examples", "one whole batch"]
)
def test_output_directions_that_few_gradients_miss_are_not_free(scale, inputs):
    def model(params, x):
        return x @ (params["w"] * scale if scale else params["w"])

    params = {"w": normal(np.random.default_rng(0), WIDTH, 100) / 8}
    curvature = jaxcl.collect_curvature(
        KEY, model, params, [inputs], likelihood="categorical", previous=None
    )
    kept = jaxcl.project_params(curvature, moved(params, 0.5), max_estimated_kl=0.01)
    assert_kl_within(model, params, kept, [inputs], max_kl=0.03)


def test_every_use_of_a_shared_layer_counts():
    def looped(params, x):
        return jax.lax.scan(lambda x, _: (x + x @ params["w"], None), x, length=12)[0]

    params, options = {"w": np.zeros((WIDTH, WIDTH), np.float32)}, {"likelihood": "gaussian"}
    curvature = jaxcl.collect_curvature(KEY, looped, params, [OLD] * 4, previous=None, **options)
    new = moved(params, 1e-4)
    measured = measure_kl(looped, params, new, [OLD], **options)
    np.testing.assert_allclose(jaxcl.predicted_kl(undamped(curvature), new), measured, rtol=0.2)


def test_a_parameter_that_earlier_tasks_never_saw_is_frozen():
    def adapted(params, x):
        return mlp(params, x) + x @ params["adapter"]

    params = {**PARAMS, "adapter": PARAMS["head"]}
    both = jaxcl.collect_curvature(
        KEY, adapted, params, [OLD], likelihood="categorical", previous=mlp_curvature()
    )
    new = jaxcl.project_params(both, moved(params, 0.01), max_estimated_kl=1.0)
    np.testing.assert_array_equal(new["adapter"], params["adapter"])
    assert not np.array_equal(new["head"], params["head"])
