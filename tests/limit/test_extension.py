"""`extend_protection` on a curvature: adapters, grown heads and grown vocabularies."""

import itertools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxcl
from jaxcl._networks.layers import cross_entropy
from jaxcl._utils.pytrees import tree_nbytes
from jaxcl.testing import measure_kl
from tests.common import WIDTH, mlp, normal
from tests.limit.common import LABELS, NEW, OLD, PARAMS, curvature_of, moved, trained

RNG = np.random.default_rng(3)
ADAPTED = {**PARAMS, "a": normal(RNG, WIDTH, 4) / 4, "b": np.zeros((4, WIDTH), np.float32)}
FORMS = {
    "beside": lambda p, x: x @ p["hidden"] + 3 * (x @ p["a"]) @ p["b"],
    "merged": lambda p, x: x @ (p["hidden"] + 3 * p["a"] @ p["b"]),
}


def adapted(params, x, form="beside"):
    return mlp({**params, "hidden": jnp.eye(WIDTH)}, FORMS[form](params, x))


def extended(apply_fn=adapted, params=ADAPTED, likelihood="categorical", **options):
    curvature = curvature_of(mlp, PARAMS, [OLD], likelihood)
    return jaxcl.extend_protection(curvature, apply_fn, params, NEW, **options)[0]


def merged(params):
    return {"hidden": params["hidden"] + 3 * params["a"] @ params["b"], "head": params["head"]}


def limited(curvature, params, loss, **limit):
    last = jaxcl.limit_forgetting(curvature, **(limit or {"max_estimated_kl": 0.02}))
    return trained(optax.chain(optax.adam(0.02), last), params, loss)[0]


@pytest.mark.parametrize("form", FORMS)
def test_an_adapter_is_limited_as_the_change_of_its_layer_would_be(form):
    def model(params, x):
        return adapted(params, x, form)

    def loss(params):
        return cross_entropy(model(params, NEW), LABELS)

    curvature = extended(model)
    tuned = limited(curvature, ADAPTED, loss)
    plain = float(jaxcl.predicted_kl(curvature_of(mlp, PARAMS, [OLD]), merged(tuned)))
    assert jaxcl.predicted_kl(curvature, tuned) == pytest.approx(plain, rel=1e-3)
    assert plain == pytest.approx(0.02, rel=0.05)
    assert measure_kl(model, ADAPTED, tuned, [OLD]) < 0.06
    np.testing.assert_array_equal(tuned["hidden"], PARAMS["hidden"])
    only_b = limited(curvature, ADAPTED, loss, max_estimated_kl=0.02, frozen="a")
    assert loss(tuned) < loss(only_b) < loss(ADAPTED)


def test_adapters_find_their_own_layers_among_those_with_one_input():
    def model(params, x):
        parts = [x @ params[name] for name in "qkv"]
        if "a" in params:
            for index, scale in ((2, 0.5), (0, 2.0)):
                parts[index] += scale * (x @ params["a"][index].T) @ params["b"][index].T
        return jnp.tanh(parts[0]) * parts[1] + parts[2]

    old = {name: normal(RNG, WIDTH, 8) / 4 for name in "qkv"}
    factors = {
        "a": {i: normal(RNG, 2, WIDTH) for i in (0, 2)},
        "b": {i: jnp.zeros((8, 2)) for i in (0, 2)},
    }
    curvature, _ = jaxcl.extend_protection(
        curvature_of(model, old, [OLD]), model, old | factors, NEW
    )
    found = {(x.host.path, x.down.path, x.up.path, round(x.scale, 2)) for x in curvature.adapters}
    assert found == {("q", "a/0", "b/0", 2.0), ("v", "a/2", "b/2", 0.5)}


def test_the_adapters_of_a_scanned_stack():
    def model(params, x):
        def layer(x, p):
            return jnp.tanh(x @ p["w"] + (x @ p["a"] @ p["b"] if "a" in p else 0)), None

        return jax.lax.scan(layer, x, params)[0]

    old = {"w": normal(RNG, 3, WIDTH, WIDTH) / 4}
    new = {**old, "a": normal(RNG, 3, WIDTH, 2), "b": np.zeros((3, 2, WIDTH), np.float32)}
    plain = curvature_of(model, old, [OLD])
    curvature, _ = jaxcl.extend_protection(plain, model, new, NEW)
    kept = jaxcl.project_params(curvature, moved(new, 0.3), max_estimated_kl=0.01)
    estimate = jaxcl.predicted_kl(plain, {"w": old["w"] + kept["a"] @ kept["b"]})
    assert estimate == pytest.approx(0.01, rel=0.05)


def test_lora_alone_keeps_a_measured_limit_with_a_state_of_its_own_size():
    rngs, call = nnx.Rngs(0), nnx.Sequential.__call__
    sizes = [WIDTH, 256, 256, 256, 4]
    layers = [nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(sizes)]
    base = nnx.Sequential(*(part for layer in layers for part in (jnp.tanh, layer)))
    curvature, model = curvature_of(call, base, [OLD], rank=8), nnx.clone(base)
    model.layers[3] = nnx.LoRA(256, 4, 256, base_module=model.layers[3], rngs=rngs)
    curvature, model = jaxcl.extend_protection(curvature, call, model, NEW, trainable=nnx.LoRAParam)
    probe = jaxcl.collect_probe(call, model, [OLD])
    last = jaxcl.limit_forgetting(curvature, max_kl=0.01, probe=probe)
    graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)
    assert tree_nbytes(last.init(adapters)) < 4 * tree_nbytes(adapters) < tree_nbytes(rest) / 10

    def loss(adapters):
        return cross_entropy(nnx.merge(graph, adapters, rest)(NEW), LABELS)

    tuned, _ = trained(optax.chain(optax.adam(0.01), last), adapters, loss)
    assert 0.007 < measure_kl(call, base, nnx.merge(graph, tuned, rest), [OLD]) < 0.0125
    assert loss(tuned) < 0.9 * loss(adapters)
    with pytest.raises(ValueError, match="different models"):
        jaxcl.limit_forgetting(curvature, max_kl=0.01, probe=jaxcl.collect_probe(call, base, [OLD]))


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_later_task_adds_to_a_curvature_with_adapters(is_merged):
    tuned = limited(extended(), ADAPTED, lambda p: cross_entropy(adapted(p, NEW), LABELS))
    model, params = (mlp, merged(tuned)) if is_merged else (adapted, tuned)
    # This task reads few directions, so only the first one's curvature protects the others.
    later = NEW * (np.arange(WIDTH) >= 12)
    both = curvature_of(model, params, [later], previous=extended(), damping=(0.01, 0.1))
    final = limited(both, params, lambda p: cross_entropy(model(p, OLD), 0 * LABELS.repeat(8)))
    assert 0.002 < measure_kl(model, params, final, [OLD]) < 0.06
    assert not any(np.array_equal(final[path], params[path]) for path in params)
    if not is_merged:
        with pytest.raises(ValueError, match="different models"):
            jaxcl.limit_forgetting(both, max_kl=0.1, probe=jaxcl.collect_probe(mlp, PARAMS, [OLD]))


def test_an_extended_curvature_is_saved_whole(tmp_path):
    jaxcl.save(tmp_path / "curvature.npz", curvature := extended())
    chex.assert_trees_all_equal(jaxcl.load(tmp_path / "curvature.npz"), curvature, strict=True)
    assert "has an adapter" in jaxcl.summary(curvature)


def test_a_file_of_format_5_with_adapters_still_opens():
    """This file is never written again."""
    curvature = jaxcl.load(Path(__file__).parents[1] / "stored" / "curvature_adapters_v5.npz")
    new = {**moved(ADAPTED, 0.1), "hidden": ADAPTED["hidden"]}
    assert jaxcl.predicted_kl(curvature, new) == pytest.approx(0.23426, rel=1e-3)


GROWN = {**PARAMS, "head": np.pad(PARAMS["head"], ((0, 0), (0, 2)))}


@pytest.mark.parametrize("rank", [None, 2])
def test_new_classes_cannot_overtake_the_old_ones(rank):
    def loss(params):
        return cross_entropy(mlp(params, OLD), 4 + (OLD[:, 0] > 0))

    curvature = curvature_of(mlp, PARAMS, [OLD], rank=rank)
    curvature, start = jaxcl.extend_protection(curvature, mlp, GROWN, NEW)
    tuned = limited(curvature, start, loss)
    assert 0.002 < measure_kl(mlp, start, tuned, [OLD]) < 0.06
    assert np.all(tuned["head"][:, 4:] != 0)
    assert curvature_of(mlp, tuned, [NEW], previous=curvature, rank=rank).task_count == 2


def test_a_regressions_new_outputs_are_free_unless_a_probe_sees_them():
    def loss(params):
        return jnp.mean((mlp(params, NEW) - 1) ** 2)

    curvature = extended(mlp, GROWN, "gaussian")
    tuned = limited(curvature, GROWN, loss)
    assert measure_kl(mlp, PARAMS, tuned, [OLD], likelihood="gaussian") < 0.06
    assert measure_kl(mlp, GROWN, tuned, [OLD], likelihood="gaussian") > 0.2
    tuned = limited(
        curvature, GROWN, loss, max_kl=0.02, probe=jaxcl.collect_probe(mlp, GROWN, [OLD])
    )
    assert 0.014 < measure_kl(mlp, GROWN, tuned, [OLD], likelihood="gaussian") < 0.025


@pytest.mark.parametrize("kind", ["apart", "tied", "diagonal"])
def test_a_vocabulary_grows(kind):
    def model(params, tokens):
        hidden = jnp.tanh(params["table"][tokens] @ params["hidden"])
        return hidden @ (params["head"] if kind == "apart" else params["table"].T)

    def loss(params):
        return cross_entropy(model(params, np.array([8, 9, 0])), np.array([9, 8, 8]))

    old = {"table": OLD[:8], "hidden": PARAMS["hidden"], "head": OLD[8:16].T}
    grown = {
        **old,
        "table": np.r_[OLD[:8], OLD[16:18] / 10],
        "head": np.c_[OLD[8:16].T, OLD[18:20].T / 10],
    }
    tokens, diagonal = [np.arange(64) % 8] * 16, "table" if kind == "diagonal" else None
    curvature = curvature_of(model, old, tokens, diagonal=diagonal)
    curvature, start = jaxcl.extend_protection(curvature, model, grown, np.arange(10))
    tuned = limited(curvature, start, loss)
    assert measure_kl(model, start, tuned, tokens[:1]) < 0.06
    assert np.all(tuned["table"][8:] != grown["table"][8:])
    assert kind == "diagonal" or np.array_equal(tuned["table"][:8], old["table"])
    assert loss(tuned) < loss(start)


def test_a_change_that_the_curvature_cannot_follow_is_refused():
    def joined(params, x):
        return mlp({**params, "head": jnp.eye(WIDTH)}, x)

    def two_heads(params, x):
        hidden = joined(params, x)
        return jnp.hstack([hidden @ params["head"], hidden @ params["new"]])

    def elsewhere(params, x):
        return (joined(params, x) + x @ params["a"] @ params["b"]) @ params["head"]

    with pytest.raises(ValueError, match="shares an output"):
        extended(two_heads, {**PARAMS, "new": PARAMS["head"]})
    with pytest.raises(ValueError, match="shares an output"):
        extended(lambda p, x: (two_heads(p, x), mlp(p, x)), {**PARAMS, "new": PARAMS["head"]})
    extended(two_heads, {**PARAMS, "new": PARAMS["head"]}, "bernoulli")
    with pytest.raises(ValueError, match="must also add to that layer's whole result"):
        extended(elsewhere)
    with pytest.raises(ValueError, match="differ from those"):
        extended(params={**ADAPTED, "head": 2 * PARAMS["head"]})
