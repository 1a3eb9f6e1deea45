import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from tests.common import KEY, normal
from tests.models import randomized

# As many examples as tokens and as features, so that shapes alone cannot tell the axes apart.
TOKENS = np.array([[1, 2, 3, 4], [5, 6, 0, 0], [7, 0, 0, 0], [2, 8, 1, 0]])
UNPADDED = [row[row != 0][None] for row in TOKENS]


def attention(x, is_real):
    return nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_attention_mask(is_real, is_real))


def flattened(x, is_real):
    return nn.Dense(4)(jnp.swapaxes(x, 0, 1).reshape(-1, 4))


BODIES = {
    "attention": attention,
    "time first and flattened": flattened,
    "recurrent": lambda x, is_real: nn.RNN(nn.GRUCell(4))(x),
    "convolution": lambda x, is_real: nn.Conv(4, (3,))(x * is_real[..., None]),
    "reversed": lambda x, is_real: nn.Dense(4)(x[:, ::-1]),
}


def sequence_model(body):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            return nn.Dense(2)(nn.gelu(body(nn.LayerNorm()(nn.Embed(10, 4)(tokens)), tokens != 0)))

    return Model().apply, randomized(jax.eval_shape(Model().init, KEY, TOKENS))


@pytest.mark.parametrize("name", BODIES)
def test_masked_batches_give_the_moments_of_unpadded_ones(name):
    apply_fn, params = sequence_model(BODIES[name])
    masked = jaxcl.collect_moments(
        apply_fn, params, [TOKENS], input_mask=lambda tokens: tokens != 0
    )
    expected = jaxcl.collect_moments(apply_fn, params, UNPADDED)
    for path, moment in masked.layers.items():
        np.testing.assert_allclose(moment.gram, expected.layers[path].gram, atol=1e-5)
        assert moment.count == 10
    (counts,) = masked.lookups.values()
    np.testing.assert_array_equal(counts, [0, 2, 2, 1, 1, 1, 1, 1, 1, 0])


X, IS_REAL = normal(np.random.default_rng(0), 4, 4, 4), TOKENS != 0
PARAMS = {name: np.ones((4, 2), np.float32) for name in "ab"}


def counts(apply_fn, inputs, mask):
    moments = jaxcl.collect_moments(apply_fn, PARAMS, [inputs], input_mask=mask)
    return [int(moment.count) for moment in moments.layers.values()]


@pytest.mark.parametrize(
    "mix",
    [
        jnp.matrix_transpose,
        lambda x: jnp.roll(x, 1, axis=1),
        lambda x: jnp.sort(x, axis=1),
        lambda x: jax.lax.scan(lambda x, _: (x[:, ::-1], None), x, length=3)[0],
        lambda x: jax.lax.scan(lambda x, _: (jnp.roll(x, 1, axis=1), None), x, length=3)[0],
    ],
)
def test_rows_that_are_no_longer_tokens_all_count(mix):
    assert counts(lambda p, x: (x @ p["a"], mix(x) @ p["b"]), X, lambda _: IS_REAL) == [10, 16]


def test_each_sequence_may_have_its_own_mask():
    def apply_fn(params, inputs):
        return inputs["source"] @ params["a"], inputs["target"] @ params["b"]

    inputs = {"source": X, "target": X}
    assert counts(apply_fn, inputs, lambda _: {"source": IS_REAL, "target": ~IS_REAL}) == [10, 6]
    assert counts(apply_fn, inputs, lambda _: {"source": IS_REAL, "target": None}) == [10, 16]
    assert counts(apply_fn, inputs, lambda _: np.arange(4) < 3) == [12, 12]
    with pytest.raises(ValueError, match="matches 2 of the inputs, perhaps by chance"):
        counts(apply_fn, inputs, lambda _: IS_REAL)


def test_padding_is_never_sampled_and_may_be_nan():
    padded = np.where(IS_REAL[..., None], X, np.nan)
    samples = jaxcl.collect_samples(
        KEY, lambda p, x: x @ p["a"], PARAMS, [padded], max_samples=10, input_mask=lambda _: IS_REAL
    )
    np.testing.assert_array_equal(np.sort(samples.layers["a"], 0), np.sort(X[IS_REAL], 0))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (IS_REAL, "must be a function"),
        (lambda _: TOKENS, "must give booleans"),
        (lambda _: IS_REAL[:3], r"shape \(3, 4\)"),
        (lambda _: {"tokens": IS_REAL}, "tree like the inputs"),
        (lambda _: IS_REAL & False, "leaves no token"),
    ],
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises((TypeError, ValueError), match=f"mask.*{message}"):
        counts(lambda p, x: x @ p["a"], X, mask)
