"""Compares the limit on sharded weights with that on one device, in a process that has four."""

import chex
import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcl
from tests.common import KEY
from tests.limit.common import OLD, PARAMS, moved

WEIGHTS = {**PARAMS, "bias": OLD[0]}
SPECS = {"hidden": P(None, "model"), "head": P("model", None), "bias": P("model")}


def limited_step(params, updates, inputs, out_sharding=None):
    def model(params, x):
        hidden = jax.nn.tanh(x @ params["hidden"] + params["bias"])
        return jax.numpy.dot(hidden, params["head"], out_sharding=out_sharding)

    curvature = jaxcl.collect_curvature(
        KEY,
        model,
        params,
        [inputs],
        rank=3,
        diagonal="bias",
        likelihood="categorical",
        previous=None,
    )
    limit = jaxcl.limit_forgetting(curvature, max_estimated_kl=0.01)
    limited, _ = jax.jit(limit.update)(updates, limit.init(params), params)
    new = optax.apply_updates(params, limited)
    np.testing.assert_allclose(jaxcl.predicted_kl(curvature, new), 0.01, rtol=1e-3)
    repaired = jaxcl.project_params(
        curvature, optax.apply_updates(params, updates), max_estimated_kl=0.01
    )
    probe = jaxcl.collect_probe(model, params, [inputs])
    limit = jaxcl.limit_forgetting(curvature, max_kl=0.001, probe=probe)
    measured, _ = jax.jit(limit.update)(updates, limit.init(params), params, project=True)
    searched = jaxcl.project_params(curvature, new, max_kl=0.001, probe=probe)
    return new, repaired, measured, searched, jaxcl.testing.measure_kl(model, params, new, [inputs])


if __name__ == "__main__":
    updates = optax.tree.sub(moved(WEIGHTS, 0.3), WEIGHTS)
    alone = jax.device_get(limited_step(WEIGHTS, updates, OLD))
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        shardings = {path: NamedSharding(mesh, spec) for path, spec in SPECS.items()}
        with jax.set_mesh(mesh):
            placed = (jax.device_put(tree, shardings) for tree in (WEIGHTS, updates))
            outputs = P("data") if kind == AxisType.Explicit else None
            results = limited_step(*placed, jax.device_put(OLD, P("data")), outputs)
        chex.assert_trees_all_close(jax.device_get(results), alone, atol=1e-4)
        for tree in results[:4]:
            assert all(x.sharding.is_equivalent_to(shardings[p], x.ndim) for p, x in tree.items())
