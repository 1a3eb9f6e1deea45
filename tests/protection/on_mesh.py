"""Protects a model with sharded weights on four devices, and compares that with one device.

`python -m tests.protection.on_mesh AXES...` raises if they differ. AXES are such as "Auto,Auto".
"""

import sys
import tempfile

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxcl
from jaxcl import transforms
from tests.common import KEY, normal

RNG = np.random.default_rng(0)
SHAPES = {
    "table": (12, 16),
    "in": (16, 2, 8),
    "out": (2, 8, 16),
    "stack": (2, 16, 16),
    "bias": (16,),
}
PARAMS = {name: normal(RNG, *shape) / 4 for name, shape in SHAPES.items()}
ADAPTER = {"a": normal(RNG, 16, 2), "b": np.zeros((2, 16), np.float32)}
SPECS = {
    "table": P("model"),
    "in": P("data", "model"),
    "out": P("model", None, "data"),
    "stack": P(None, "data"),
    "bias": P("model"),
    "a": P("data"),
    "b": P(None, "model"),
}
# How each layer's sketch and basis should be sharded.
EXPECTED = {"in": P("data"), "out": P("model"), "stack": P(None, "data")}
OLD, NEW = np.array([[1, 2, 0], [3, 0, 0]]), np.array([[4, 5, 1], [4, 4, 0]])


def apply_fn(params, tokens):
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    by_example = {"out_sharding": P("data" if "data" in explicit else None)} if explicit else {}
    x = jnp.asarray(params["table"]).at[tokens].get(**by_example)
    hidden = jnp.tanh(jnp.einsum("btd,dhk->bthk", x, params["in"], **by_example))
    y = jnp.einsum("bthk,hkd->btd", hidden, params["out"], **by_example)
    if "a" in params:
        y += jnp.einsum("btd,dr,re->bte", x, params["a"], params["b"], **by_example)

    def layer(y, weight):
        return jnp.tanh(jnp.einsum("btd,de->bte", y, weight, **by_example)), None

    return jax.lax.scan(layer, y, params["stack"])[0] + params["bias"]


def work(put):
    """Returns every result that must not depend on the devices, and the values that are sharded."""
    params, old, new = put(PARAMS, SPECS), put(OLD, P("data")), put(NEW, P("data"))
    mask = {"input_mask": lambda tokens: tokens != 0}
    moments = jaxcl.collect_moments(apply_fn, params, [old, old], **mask)
    sketches = jaxcl.collect_moments(apply_fn, params, [new], sketch_rank=8, normalize=True, **mask)
    first = jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    both = jaxcl.principal_subspaces(sketches, energy=1.0, previous=first)
    null = jaxcl.null_spaces(
        moments, energy=1.0, previous=jaxcl.null_spaces(moments, previous=None)
    )
    samples = jaxcl.collect_samples(KEY, apply_fn, params, [old], layers="in", **mask)
    with tempfile.TemporaryDirectory() as folder:
        jaxcl.save(f"{folder}/spaces.npz", jaxcl.merge(first, both))
        loaded = jaxcl.load(f"{folder}/spaces.npz")

    optimizer = jaxcl.constrain(jaxcl.project_gradients(loaded), optax.sgd(0.1, 0.9))
    state = jaxcl.replace_subspaces(optimizer.init(params), loaded)
    updates, state = jax.jit(optimizer.update)(params, state, params)
    importances = {
        p: np.ones(s.basis.shape[:-2] + s.basis.shape[-1:]) for p, s in first.layers.items()
    }
    others = [
        jaxcl.project_to_null_space(null, normalize=True),
        jaxcl.project_gradients(
            jaxcl.task_subspaces(sketches, energy=1.0, previous=None)[0], stateless=True
        ),
        jaxcl.project_gradients(
            jaxcl.local_subspaces(KEY, samples, anchors=3, rank=3, previous=None)
        ),
        transforms.damp_gradients(first, importances),
        transforms.scale_by_inverse_moments(apply_fn, first.layout),
        transforms.project_to_half_space(),
        transforms.turn_to_reference(),
        transforms.project_to_cone(),
    ]
    reference = jax.tree.map(lambda x: 0.1 - x, params)
    extra = {"inputs": old, "reference": reference, "reference_value": 1.0, "value": 2.0}
    extra["references"] = jax.tree.map(lambda x: x[None], reference)
    results = [jax.jit(tx.update)(params, tx.init(params), params, **extra)[0] for tx in others]

    adapted = put(PARAMS | ADAPTER, SPECS)
    extended, start = jaxcl.extend_protection(both, apply_fn, adapted, new, trainable=["a", "b"])
    assert start["a"].sharding == adapted["a"].sharding
    moved = optax.apply_updates(params, updates)
    assert max(jaxcl.drift(moments, params, moved).layers.values()) < 1e-3
    jaxcl.testing.assert_orthogonal(updates, both)
    found = jaxcl.diagnose(both, collected=sketches)
    assert found["in"].energy_kept > 0.999
    results += [updates, start, moments, sketches, both.ranks, extended.ranks]
    held = state.projection_state.subspaces
    return jax.device_get(results), updates, (moments, sketches, both, null.protected, held)


def check(axes, alone):
    types = tuple(jax.sharding.AxisType[name] for name in axes.split(","))
    mesh = jax.make_mesh((2, 2), ("data", "model"), types)

    def put(tree, specs):
        return jax.device_put(
            tree, {p: specs[p] for p in tree} if isinstance(tree, dict) else specs
        )

    def assert_sharded(array, spec):
        assert array.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), array.ndim), spec

    with jax.set_mesh(mesh):
        results, updates, held = work(put)
    chex.assert_trees_all_close(results, alone, atol=2e-4)
    for path, update in updates.items():
        assert_sharded(update, SPECS[path])
    for value in held:
        for path, spec in EXPECTED.items():
            assert_sharded(jax.tree.leaves(value.layers[path])[0], spec)


if __name__ == "__main__":
    on_one_device, _, _ = work(lambda tree, _: jax.device_put(tree))
    for axes in sys.argv[1:]:
        check(axes, on_one_device)
