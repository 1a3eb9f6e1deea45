"""What `collect_curvature`, `collect_probe` and `measure_kl` take for predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl.testing import measure_kl
from tests.common import KEY, mlp
from tests.limit.common import OLD, PARAMS, curvature_of, moved

NEW = moved(PARAMS, 0.1)
SEQUENCES = OLD.reshape(32, 8, -1)


def start_with_probe(apply_fn, inputs, likelihood, **options):
    probe = jaxcl.collect_probe(apply_fn, PARAMS, [inputs], **options)
    curvature = curvature_of(mlp, PARAMS, [OLD], likelihood)
    return jaxcl.limit_forgetting(curvature, max_kl=0.1, probe=probe).init(PARAMS)


readers = pytest.mark.parametrize(
    "read",
    [
        lambda f, x, likelihood, **options: curvature_of(f, PARAMS, [x], likelihood, **options),
        lambda f, x, likelihood, **options: measure_kl(
            f, PARAMS, NEW, [x], likelihood=likelihood, **options
        ),
        start_with_probe,
    ],
    ids=["curvature", "measure_kl", "probe"],
)


def test_the_likelihood_is_required():
    with pytest.raises(TypeError, match="likelihood"):
        jaxcl.collect_curvature(KEY, mlp, PARAMS, [OLD], previous=None)


@readers
@pytest.mark.parametrize(
    ("squash", "likelihood"),
    [
        (jax.nn.softmax, "categorical"),
        (jax.nn.sigmoid, "categorical"),
        (lambda z: 1 / (1 + jnp.exp(-z[:, 0])), "bernoulli"),
    ],
)
def test_probabilities_are_not_logits(read, squash, likelihood):
    if read is start_with_probe or likelihood == "categorical":
        read(lambda p, x: squash(mlp(p, x)), OLD, "gaussian")
    with pytest.raises(ValueError, match="looks like probabilities"):
        read(lambda p, x: squash(mlp(p, x)), OLD, likelihood)


def test_small_batches_add_up_to_a_refusal():
    with pytest.raises(ValueError, match="looks like probabilities"):
        curvature_of(
            lambda p, x: jax.nn.sigmoid(mlp(p, x)[:, 0]), PARAMS, np.split(OLD, 32), "bernoulli"
        )


def test_a_loops_hidden_states_are_not_predictions():
    def recurrent(params, x):
        def step(hidden, row):
            hidden = jnp.tanh(hidden + row @ params["hidden"])
            return hidden, (hidden @ params["head"], hidden)

        return jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1))[1]

    with pytest.raises(ValueError, match="are hidden states"):
        measure_kl(recurrent, PARAMS, NEW, [SEQUENCES])
    with pytest.raises(ValueError, match="first axis is that of the batch"):
        measure_kl(lambda p, x: recurrent(p, x)[0], PARAMS, NEW, [SEQUENCES], per_input=True)


def test_log_probabilities_are_logits():
    normalized = measure_kl(lambda p, x: jax.nn.log_softmax(mlp(p, x)), PARAMS, NEW, [OLD])
    assert normalized == pytest.approx(measure_kl(mlp, PARAMS, NEW, [OLD]), rel=1e-4)


@readers
@pytest.mark.parametrize("extra", [lambda h: h, lambda h: jax.nn.standardize(h[:, 0])])
def test_hidden_states_are_not_predictions(read, extra):
    def model(params, x):
        hidden = jnp.tanh(x @ params["hidden"])
        return {"logits": hidden[:, 0] @ params["head"], "hidden": extra(hidden)}

    with pytest.raises(ValueError, match="are hidden states"):
        read(model, SEQUENCES, "categorical")


def test_several_heads_count_alike_unless_one_would_dilute_another():
    def heads(params, x):
        hidden = jnp.tanh(x @ params["hidden"])
        return hidden @ params["head"], hidden @ params["head"][::-1]

    apart = [measure_kl(lambda p, x, i=i: heads(p, x)[i], PARAMS, NEW, [OLD]) for i in (0, 1)]
    assert measure_kl(heads, PARAMS, NEW, [OLD]) == pytest.approx(np.mean(apart), rel=1e-4)
    with pytest.raises(ValueError, match="different numbers of predictions"):
        measure_kl(lambda p, x: (heads(p, x)[0], heads(p, x[:, 0])[1]), PARAMS, NEW, [SEQUENCES])


IS_REAL = np.arange(8) < np.random.default_rng(0).integers(2, 8, (32, 1))
PADDED = SEQUENCES * IS_REAL[..., None]


def is_real(inputs):
    return jnp.any(inputs != 0, axis=-1)


def divergences(inputs):
    old, new = (jax.nn.log_softmax(mlp(params, inputs)) for params in (PARAMS, NEW))
    return np.asarray(optax.losses.kl_divergence_with_log_targets(new, old))


@pytest.mark.parametrize(
    ("model", "kept"),
    [
        (lambda p, x: mlp(p, x)[:, :-1], np.s_[:, :-1]),
        (lambda p, x: mlp(p, x[:, 1:]), np.s_[:, 1:]),
        (lambda p, x: mlp(p, x[:, 1:])[:, 1:-1], np.s_[:, 2:-1]),
        (lambda p, x: mlp(p, x[:9, ::2]).reshape(-1, 4), np.s_[:9, ::2]),
    ],
)
def test_a_slice_keeps_its_mask(model, kept):
    measured = measure_kl(model, PARAMS, NEW, [PADDED], input_mask=is_real)
    assert measured == pytest.approx(divergences(PADDED)[kept][IS_REAL[kept]].mean(), rel=1e-3)


def test_rows_that_mix_two_slices_all_count():
    def model(params, x):
        return (x[:, 1:] + x[:, :-1]) @ params["hidden"]

    moments = jaxcl.collect_moments(model, PARAMS, [PADDED], input_mask=is_real)
    assert moments.layers["hidden"].count == 32 * 7


@readers
def test_a_mask_that_does_not_reach_the_tokens_predictions_is_refused(read):
    def shifted(params, x):
        return mlp(params, jnp.concatenate([x[:, :1], x[:, :-1]], axis=1))

    with pytest.raises(ValueError, match="cannot be followed"):
        read(shifted, PADDED, "categorical", input_mask=is_real)
    with pytest.raises(ValueError, match="is that of the tokens"):
        read(lambda p, x: mlp(p, x)[..., 0], PADDED, "bernoulli", input_mask=is_real)
    read(lambda p, x: mlp(p, x.sum(1)), PADDED, "categorical", input_mask=is_real)


def test_each_input_has_its_own_divergence():
    each = measure_kl(
        mlp, PARAMS, NEW, [PADDED[:20], PADDED[20:]], input_mask=is_real, per_input=True
    )
    np.testing.assert_allclose(each, divergences(PADDED).mean(1, where=IS_REAL), rtol=1e-2)


def test_new_classes_count_by_the_probability_that_they_take():
    grown = {**PARAMS, "head": np.pad(PARAMS["head"], ((0, 0), (0, 2)))}
    kept = jax.nn.softmax(mlp(grown, OLD))[:, :4].sum(1)
    assert measure_kl(mlp, PARAMS, grown, [OLD]) == pytest.approx(-np.log(kept).mean(), rel=1e-4)
    assert measure_kl(mlp, PARAMS, grown, [OLD], likelihood="gaussian") == pytest.approx(
        0, abs=1e-9
    )
