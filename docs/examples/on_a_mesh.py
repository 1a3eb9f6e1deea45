"""LMSP's anchors, divided among all devices."""

import jax

from jaxcl import subspaces

matrix = jax.random.normal(jax.random.key(0), (20, 3)) @ jax.numpy.ones((3, 50))
mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
with jax.set_mesh(mesh):
    models = subspaces.fit_local_models(jax.random.key(1), matrix, fit=subspaces.LocalFit(rank=2))
assert subspaces.reconstruction_error(models, matrix) < 1e-3
