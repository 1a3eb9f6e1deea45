"""What is compiled once is not compiled again, and code that is reused is never out of date."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from jaxcl import methods, training
from jaxcl._utils.shuffling import permutation
from jaxcl.training import epochs
from tests.common import KEY, WIDTH, init_params, make_task, mlp, normal
from tests.compilations import compilations

INPUTS = normal(np.random.default_rng(0), 6, WIDTH)
TASK = make_task(0, np.eye(WIDTH, 4, dtype=np.float32))


@pytest.mark.parametrize("size", [0, 1, 2, 100, 1625, 1626, 5000])  # A second round from 1,626.
def test_a_shuffle_takes_each_example_once_and_is_the_same_under_jit(size):
    order = permutation(KEY, size)
    np.testing.assert_array_equal(np.sort(order), np.arange(size))
    np.testing.assert_array_equal(jax.jit(permutation, static_argnums=1)(KEY, size), order)
    if size > 2:
        for other in (np.arange(size), permutation(jax.random.key(1), size)):
            assert abs(np.corrcoef(order, other)[0, 1]) < 4 / np.sqrt(size)


def test_every_order_is_about_as_likely():
    orders = Counter(tuple(permutation(jax.random.key(seed), 3)) for seed in range(600))
    assert list(orders.values()) == pytest.approx([100] * 6, abs=35)


def test_an_epochs_steps_have_their_own_keys_and_examples_however_it_is_cut():
    def steps(most, **options):
        chunking = epochs.Chunking(steps=most)
        found = list(epochs.chunks(KEY, TASK, batch_size=12, chunking=chunking, **options))
        keys = np.concatenate([jax.random.key_data(c.keys)[: c.steps] for c in found]).tolist()
        rows = np.concatenate([c.batches[: c.steps].ravel() for c in found]).tolist()
        return [chunk.steps for chunk in found], keys, rows

    lengths, keys, rows = steps(3)
    assert lengths == [3, 2, 1]
    assert len(set(map(tuple, keys))) == 6
    assert sorted(rows) == list(range(TASK.size)) != rows
    assert steps(100) == ([5, 1], keys, rows)
    assert steps(3, skip=2) == ([3, 1], keys[2:], rows[24:])


def test_tasks_of_unequal_size_share_their_programs(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")  # Only a CPU pads its loops.
    held_out, counts = TASK.take(np.arange(8)), []
    method = methods.gpm(energy=0.9, samples=16, max_rank=WIDTH)
    schedule = training.Schedule(epochs=1, batch_size=4, learning_rate=0.01)
    with compilations() as names:

        def make(size):
            counts.append(len(names))
            return training.TaskData(TASK.take(np.arange(size)), held_out)

        tasks = [lambda size=size: make(size) for size in (21, 29, 33, 45, 61)]
        outcome = training.learn_tasks(KEY, method, init_params(), tasks, schedule=schedule)
    assert names[counts[2] :] == []
    assert outcome.steps == 6 + 8 + 9 + 12 + 16


def test_a_second_collection_compiles_nothing():
    def collect(seed):
        batches, params = [INPUTS + seed, INPUTS], init_params(seed)
        moments = jaxcl.collect_moments(lambda p, x: mlp(p, x), params, batches)
        return moments, jaxcl.collect_samples(jax.random.key(seed), mlp, params, batches)

    collect(0)
    with compilations() as names:
        moments, _ = collect(1)
    assert names == []
    expected = (INPUTS + 1).T @ (INPUTS + 1) + INPUTS.T @ INPUTS
    np.testing.assert_allclose(moments.layers["hidden"].gram, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["number", "array", "callback", "reference"])
def test_a_model_that_reads_a_changed_variable_is_collected_anew(kind):
    def apply_fn(params, inputs):
        if kind == "callback":
            inputs = jax.pure_callback(lambda x, s=scale: s * x, inputs, inputs)
        elif kind == "reference":
            inputs = inputs * reference[...]
        else:
            inputs = inputs * (scale if kind == "number" else np.full(inputs.shape, scale, "f"))
        return mlp(params, inputs)

    for scale in (1.0, 3.0):
        reference = jax.new_ref(jnp.float32(scale))
        gram = jaxcl.collect_moments(apply_fn, init_params(), [INPUTS]).layers["hidden"].gram
        np.testing.assert_allclose(gram, scale**2 * INPUTS.T @ INPUTS, atol=1e-4)


@pytest.mark.parametrize("reader", ["model", "mask"])
def test_reading_another_field_of_the_same_shape_is_collected_anew(reader):
    masks = {"first": np.arange(6) < 3, "last": np.arange(6) >= 3}
    rows = {name: INPUTS * mask[:, None] for name, mask in masks.items()}
    for name, expected in rows.items():
        if reader == "model":
            arguments, options = (lambda p, x, n=name: mlp(p, x[n]), init_params(), [rows]), {}
        else:
            arguments = (lambda p, x: mlp(p, x["all"]), init_params(), [{"all": INPUTS, **masks}])
            options = {"input_mask": lambda x, n=name: x[n]}
        gram = jaxcl.collect_moments(*arguments, **options).layers["hidden"].gram
        samples = jaxcl.collect_samples(KEY, *arguments, **options).layers["hidden"]
        for found in (gram, np.matmul(samples.T, samples)):
            np.testing.assert_allclose(found, expected.T @ expected, atol=1e-4)


def test_a_model_that_closes_over_a_traced_value_can_be_collected():
    params = init_params()

    def trace(scale):
        moments = jaxcl.collect_moments(lambda p, x: mlp(p, scale * x), params, [INPUTS])
        return jnp.trace(moments.layers["hidden"].gram)

    expected = np.array([1, 4]) * np.sum(INPUTS**2)
    np.testing.assert_allclose(jax.jit(jax.vmap(trace))(jnp.array([1.0, 2.0])), expected, rtol=1e-5)
