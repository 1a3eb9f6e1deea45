"""The collectors' limits on examples and samples, against rows that are picked with NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from tests.common import KEY, normal

RNG = np.random.default_rng(0)
PARAMS = {"first": normal(RNG, 3, 3), "second": normal(RNG, 3, 2)}
# Two batches of five sequences of four tokens. A token of zeros is padding.
FULL = normal(RNG, 2, 5, 4, 3)
IS_REAL = np.arange(4) < np.array([[4, 2, 1, 3, 4], [1, 4, 0, 2, 3]])[..., None]
PADDED = FULL * IS_REAL[..., None]


def apply_fn(params, inputs):
    """The second layer's input is not zero at the padding, so only a mask keeps that out."""
    return jnp.cos(inputs @ params["first"]) @ params["second"]


def is_real(inputs):
    return (inputs != 0).any(axis=-1)


def expected_rows(batches, limits=(None, None), *, is_masked=False):
    layers = {"first": lambda x: x, "second": lambda x: np.cos(x @ PARAMS["first"])}
    rows = {}
    for (path, layer_input), limit in zip(layers.items(), limits, strict=True):
        examples = np.concatenate([batch[:limit] for batch in batches])
        rows[path] = layer_input(examples[is_real(examples) | (not is_masked)])
    return rows


def moments(batches, apply_fn=apply_fn, params=PARAMS, **options):
    return jax.device_get(jaxcl.collect_moments(apply_fn, params, list(batches), **options))


def samples(batches, apply_fn=apply_fn, params=PARAMS, **options):
    return jax.device_get(jaxcl.collect_samples(KEY, apply_fn, params, list(batches), **options))


def assert_moments_of(collected, rows):
    assert collected.layers.keys() == rows.keys()
    for path, moment in collected.layers.items():
        np.testing.assert_allclose(moment.gram, rows[path].mT @ rows[path], atol=1e-4)
        np.testing.assert_array_equal(moment.count, rows[path].shape[-2])


@pytest.mark.parametrize(
    ("max_examples", "limits"),
    [(2, (2, 2)), ((1, 99), (1, 5)), ({"second": 3, "first": 5}, (5, 3))],
    ids=["for all", "in order", "by path"],
)
def test_each_layer_reads_the_first_examples_of_every_batch(max_examples, limits):
    assert_moments_of(moments(FULL, max_examples=max_examples), expected_rows(FULL, limits))


def test_a_limit_keeps_the_mask_and_spares_a_short_last_batch():
    batches = [PADDED[0], PADDED[1, :2]]
    collected = moments(batches, max_examples=3, input_mask=is_real)
    assert_moments_of(collected, expected_rows(batches, (3, 3), is_masked=True))


def test_a_batch_mean_is_over_the_examples_that_are_read():
    collected = moments([FULL[0, :, 0]], max_examples=2, batch_mean=True)
    rows = expected_rows([FULL[0, :, :1]], (2, 2))
    assert_moments_of(collected, {path: x.mean(axis=0)[None] for path, x in rows.items()})


@pytest.mark.parametrize("pool", [nn.max_pool, nn.avg_pool])
def test_the_examples_are_followed_through_pooling(pool):
    pooled = np.asarray(pool(FULL[0], (2,), (2,)))
    collected = moments([FULL[0]], lambda p, x: pool(x, (2,), (2,)) @ p["first"], max_examples=2)
    assert_moments_of(collected, {"first": pooled[:2].reshape(-1, 3)})


def test_the_model_still_sees_the_whole_batch():
    batch = FULL[0, :, 0]
    collected = moments([batch], lambda p, x: (x - x.mean(axis=0)) @ p["first"], max_examples=2)
    assert_moments_of(collected, {"first": (batch - batch.mean(axis=0))[:2]})


def test_layers_with_one_input_and_different_limits_keep_their_own_moments():
    def side_by_side(params, inputs):
        return inputs @ params["first"], inputs @ params["second"]

    batch = FULL[0, :, 0]
    collected = moments([batch], side_by_side, max_examples=(1, 3))
    assert_moments_of(collected, {"first": batch[:1], "second": batch[:3]})


def test_a_convolution_reads_every_patch_of_its_examples():
    def convolve(params, images):
        return jax.lax.conv(images, params["w"], (1,), "VALID")

    patches = np.lib.stride_tricks.sliding_window_view(FULL[0, :2], 2, axis=2)
    collected = moments(FULL[:1], convolve, {"w": np.ones((2, 4, 2), "float32")}, max_examples=2)
    assert_moments_of(collected, {"w": patches.swapaxes(1, 2).reshape(-1, 8)})


def test_groups_loops_and_tables_read_all_examples():
    params = {
        "table": normal(RNG, 6, 4),
        "groups": normal(RNG, 2, 2, 2),
        "looped": normal(RNG, 4, 4),
    }

    def network(params, tokens):
        x = params["table"][tokens]
        grouped = jnp.einsum("bgi,gio->bgo", x.reshape(-1, 2, 2), params["groups"])
        return grouped, jax.lax.scan(lambda x, _: (x @ params["looped"], None), x, length=2)[0]

    collected, x = moments([np.arange(5)], network, params, max_examples=1), params["table"][:5]
    groups, looped = x.reshape(5, 2, 2).swapaxes(0, 1), np.vstack([x, x @ params["looped"]])
    assert_moments_of(collected, {"groups": groups, "looped": looped})
    np.testing.assert_array_equal(collected.lookups["table"], [1, 1, 1, 1, 1, 0])


@pytest.mark.parametrize("length", [3, 4], ids=["shorter than the batch", "as long"])
def test_a_limit_never_cuts_the_time_axis_of_a_model_that_puts_it_first(length):
    batch = FULL[0, :4, :length]
    collected = moments([batch], lambda p, x: x.swapaxes(0, 1) @ p["first"], max_examples=2)
    # Reading more examples than asked for is safe. Leaving out the end of every sequence is not.
    examples = int(collected.layers["first"].count) // length
    assert examples in (2, 4)
    assert_moments_of(collected, {"first": batch[:examples].reshape(-1, 3)})


@pytest.mark.parametrize("gain", [2.0, np.full(3, 2, "float32")], ids=["scalar", "vector"])
def test_a_limit_finds_the_batch_among_inputs_of_other_shapes(gain):
    inputs = {"gain": gain, "x": FULL[0, :, 0]}
    collected = moments([inputs], lambda p, b: b["gain"] * b["x"] @ p["first"], max_examples=2)
    assert_moments_of(collected, {"first": 2 * inputs["x"][:2]})


def test_a_limit_that_leaves_only_padding_raises():
    with pytest.raises(ValueError, match="leaves no token"):
        moments([PADDED[1, 2:]], max_examples=1, input_mask=is_real)


def test_without_max_samples_all_rows_are_kept_in_order():
    batches = [np.tile(FULL[0], (16, 1, 1)), FULL[1]]  # More rows than the default limit of 300.
    collected = samples(batches, max_samples=None)
    for path, rows in expected_rows(batches).items():
        np.testing.assert_allclose(collected.layers[path], rows, atol=1e-6)


@pytest.mark.parametrize("max_examples", [None, 3])
def test_without_max_samples_padding_becomes_rows_of_zeros_at_the_end(max_examples):
    collected = samples(PADDED, max_samples=None, max_examples=max_examples, input_mask=is_real)
    for path, rows in expected_rows(PADDED, [max_examples] * 2, is_masked=True).items():
        np.testing.assert_allclose(collected.layers[path][: len(rows)], rows, atol=1e-6)
        assert not collected.layers[path][len(rows) :].any()


def test_a_sample_is_drawn_only_from_the_examples_that_are_read():
    drawn = samples(FULL, lambda p, x: x @ p["first"], max_samples=12, max_examples=2)
    rows = set(map(tuple, drawn.layers["first"]))
    assert len(rows) == 12
    assert rows < set(map(tuple, FULL[:, :2].reshape(-1, 3)))


@pytest.mark.parametrize("collect", [moments, samples])
@pytest.mark.parametrize(
    "limit", [0, -1, 2.5, True, "all", (), (1, 0), (1, 2, 3), {"first": 1}, {"a": 1, "b": 1}]
)
def test_a_bad_max_examples_is_named(collect, limit):
    with pytest.raises(ValueError, match="max_examples"):
        collect(FULL, max_examples=limit)


@pytest.mark.parametrize("limit", [0, -1, 2.5, True, "all"])
def test_a_bad_max_samples_is_named(limit):
    with pytest.raises(ValueError, match="max_samples"):
        samples(FULL, max_samples=limit)


def test_the_step_of_collect_samples_refuses_to_keep_no_rows():
    with pytest.raises(ValueError, match="max_samples"):
        jaxcl.update_samples(KEY, None, apply_fn, PARAMS, FULL[0], max_samples=0)
