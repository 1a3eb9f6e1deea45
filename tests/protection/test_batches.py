"""Batches as data loaders give them, and models that were left in training mode."""

import collections
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcl
from tests.common import KEY, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = normal(np.random.default_rng(0), 6, 4)
PARAMS = {"w": np.ones((4, 2), np.float32), "table": X}


class Tensor:
    """An array of another library, which has a dtype of its own."""

    dtype = "torch.float32"

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


LOADERS = {
    "a tokenizer's mapping": lambda x: collections.UserDict(x=x),
    "a read-only mapping": lambda x: types.MappingProxyType({"x": Tensor(x)}),
    "lists of floats": lambda x: {"x": x.tolist()},
    "byte strings": lambda x: {"x": x, "id": np.array([str(v).encode() for v in x], object)},
    "text in a tensor": lambda x: {"x": x, "id": Tensor(np.array([str(v) for v in x]))},
    "a list of texts": lambda x: {"x": x, "text": [str(v) for v in x]},
    "ragged lists": lambda x: {"x": x, "spans": [[1] * (1 + int(9 * abs(x[0, 0]))), [2] * 20]},
    "NumPy's scalars": lambda x: {"x": x, "id": np.str_(x[0, 0]), "day": np.datetime64("2020")},
    "dates and sets": lambda x: {"x": x, "day": np.zeros(3, "M8[D]"), "tags": {float(x[0, 0])}},
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_loader_s_batches_give_the_moments_of_their_arrays(loader):
    traces = []

    def apply_fn(params, batch):
        traces.append(None)
        return jnp.asarray(batch["x"]) @ params["w"]

    batches = [LOADERS[loader](part) for part in np.split(X, 2)]
    moments = jaxcl.collect_moments(apply_fn, PARAMS, batches)
    np.testing.assert_allclose(moments.layers["w"].gram, X.T @ X, atol=1e-5)
    for_two = len(traces)
    jaxcl.collect_moments(apply_fn, PARAMS, [*batches, LOADERS[loader](2 * X[:3])])
    assert len(traces) == 2 * for_two
    assert jaxcl.update_moments(None, apply_fn, PARAMS, batches[0]).layers["w"].count == 3
    assert jaxcl.empty_subspaces(apply_fn, PARAMS, batches[0]).layout == moments.layout


@pytest.mark.parametrize("ids", [[[1, 2], [2, 0]], ((1, 2), (2, 0))])
def test_token_ids_in_python_sequences_are_data(ids):
    def apply_fn(params, batch):
        hidden = params["table"][jnp.asarray(batch["ids"])]
        return hidden / jnp.linalg.norm(hidden) @ params["w"] * jnp.asarray(batch["mask"]).sum()

    batch = {"ids": ids, "mask": [[1, 1], [1, 0]], "labels": ids}
    moments = jaxcl.collect_moments(
        apply_fn, PARAMS, [batch], input_mask=lambda batch: {"ids": batch["mask"] == 1}
    )
    assert moments.layers["w"].count == 3
    assert moments.lookups["table"].tolist() == [0, 1, 2, 0, 0, 0]


def test_a_tokenizer_s_fields_are_attributes_and_an_index_stays_static():
    def apply_fn(params, batch):
        return batch.x @ params["stack"][batch.task[0]]

    batch = collections.UserDict(x=X, task=(1,))
    moments = jaxcl.collect_moments(
        apply_fn, {"stack": np.ones((2, 4, 2))}, [batch], input_mask=lambda b: {"x": b.x[:, 0] < 9}
    )
    assert moments.layers["stack"].count.tolist() == [0, 6]
    with pytest.raises(TypeError, match=r"SimpleNamespace.*register the class"):
        jaxcl.collect_moments(apply_fn, PARAMS, [types.SimpleNamespace(x=X)])


def test_an_unread_field_does_not_compete_for_the_mask():
    batch = {"ids": np.array([[1, 0]]), "labels": np.array([[3, 3]])}
    moments = jaxcl.collect_moments(
        lambda p, b: p["table"][b["ids"]], PARAMS, [batch], input_mask=lambda b: b["ids"] > 0
    )
    assert moments.lookups["table"].sum() == 1


def test_lists_that_the_model_needs_as_python_values_stay_so():
    def apply_fn(params, batch):
        return jnp.asarray(batch["x"]).reshape(batch["shape"]) @ params[batch["names"][0]]

    batch = {"x": X.ravel().tolist(), "shape": [6, 4], "names": ["w"], "id": np.array(["a"])}
    moments = jaxcl.collect_moments(apply_fn, PARAMS, [batch])
    np.testing.assert_allclose(moments.layers["w"].gram, X.T @ X, atol=1e-5)


def test_a_field_that_is_first_read_in_a_later_batch_is_refused():
    def apply_fn(params, batch):
        return batch["x"] @ params["w"] * (2 if batch["loud"] and batch["names"] == ["a"] else 1)

    batches = [{"x": X, "loud": loud, "names": ["a"]} for loud in (False, True)]
    with pytest.raises(TypeError, match="did not read in the first batch"):
        jaxcl.collect_moments(apply_fn, PARAMS, batches)


def test_a_pair_in_place_of_the_inputs_is_named():
    model, labels = nn.Dense(2), np.arange(6)
    params = model.init(KEY, X)
    for pair in ((X, labels), [Tensor(X), Tensor(labels)]):
        with pytest.raises(TypeError, match=r"\(x, y\) pair.*inputs alone"):
            jaxcl.collect_moments(model.apply, params, [pair])
    with pytest.raises(TypeError, match=r"\(x, y\) pair.*inputs alone"):
        jaxcl.empty_subspaces(model.apply, params, (X, labels))
    with pytest.raises(Exception, match=r"one \(x, y\) pair"):
        jaxcl.collect_moments(model.apply, params, (X, labels))


def linen_batch_norm(is_training):
    model = nn.Sequential([nn.Dense(3), nn.BatchNorm(not is_training), nn.LayerNorm(), nn.Dense(2)])
    return lambda p, x: model.apply(p, x, mutable=["batch_stats"])[0], model.init(KEY, X), X


def nnx_batch_norm(is_training, x=X):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
    model.train() if is_training else model.eval()
    return lambda model, x: model(x), model, x


def equinox_batch_norm(is_training):
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")

    def apply_fn(params, x):
        normalize = jax.vmap(
            lambda x: norm(x, params["state"], inference=not is_training)[0], axis_name="batch"
        )
        return normalize(x) @ params["w"]

    return apply_fn, {**PARAMS, "state": state}, X


def plain_batch_norm(is_training):
    def apply_fn(params, x):
        return x / x.std(axis=0 if is_training else 1, keepdims=True) @ params["w"]

    return apply_fn, PARAMS, X


def batch_norm_beside_a_larger_field(is_training):
    apply_fn, params, x = plain_batch_norm(is_training)
    return lambda p, batch: apply_fn(p, batch["x"]), params, {"x": x, "boxes": np.ones((50, 4))}


def nnx_batch_of_one(is_training):
    return nnx_batch_norm(is_training, X[None])


@pytest.mark.parametrize(
    "make",
    [
        linen_batch_norm,
        nnx_batch_norm,
        nnx_batch_of_one,
        equinox_batch_norm,
        plain_batch_norm,
        batch_norm_beside_a_larger_field,
    ],
)
def test_batch_norm_in_training_mode_is_refused(make):
    apply_fn, params, x = make(True)
    with pytest.raises(ValueError, match="training mode"):
        jaxcl.collect_moments(apply_fn, params, [x], batch_norm="frozen")
    assert jaxcl.collect_moments(apply_fn, params, [x], batch_norm="batch").layers
    jaxcl.empty_subspaces(apply_fn, params, x)  # It reads only shapes, so any mode will do.
    apply_fn, params, x = make(False)
    assert jaxcl.collect_moments(apply_fn, params, [x], batch_norm="frozen").layers
