"""Low-rank sketches of only some layers, as a large model needs them."""

import jax
import jax.numpy as jnp

import jaxcl


def apply_fn(params: dict, x: jax.Array) -> jax.Array:
    """Three layers, of which the last two are collected."""
    return jax.nn.gelu(x @ params["attention"] @ params["mlp_in"]) @ params["mlp_out"]


shapes = {"attention": (64, 64), "mlp_in": (64, 256), "mlp_out": (256, 64)}
params = {name: jax.random.normal(jax.random.key(0), shape) for name, shape in shapes.items()}
batches = jnp.split(jax.random.normal(jax.random.key(1), (8, 64)), 2)

moments = jaxcl.collect_moments(
    apply_fn, params, batches, layers="mlp*", sketch_rank=16, normalize=True
)
assert moments.layers["mlp_out"].product.shape == (256, 16)
assert jaxcl.principal_subspaces(moments, energy=1.0, previous=None).ranks == {
    "mlp_in": 8,
    "mlp_out": 8,
}
