"""Null spaces and local spaces, the rules beside `principal_subspaces`."""

import jax
import jax.numpy as jnp
import optax

import jaxcl


def apply_fn(params: dict, inputs: jax.Array) -> jax.Array:
    """The old task's outputs."""
    return jax.nn.relu(inputs @ params["hidden"] + params["bias"]) @ params["old_head"]


key = jax.random.key(0)
shapes = {"hidden": (32, 64), "bias": (64,), "old_head": (64, 3), "new_head": (64, 5)}
params = {name: jax.random.normal(key, shape) for name, shape in shapes.items()}
batches = jnp.split(jax.random.normal(key, (12, 32)), 3)

moments = jaxcl.collect_moments(apply_fn, params, batches)
spaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=None)

later_batches = [jax.random.normal(jax.random.key(1), (4, 32))]
samples = jaxcl.collect_samples(key, apply_fn, params, later_batches, max_samples=300)
both = jaxcl.local_subspaces(key, samples, anchors=5, rank=4, previous=spaces)
assert both.ranks == {"hidden": 16, "old_head": 16}

null = jaxcl.null_spaces(moments, energy=1.0, previous=None)  # For later tasks, add previous=null.
null_optimizer = optax.chain(jaxcl.project_to_null_space(null), optax.sgd(0.01))
assert null.sizes == {"hidden": 32 - 12, "old_head": 64 - 12}
