"""Two sites collect moments, and a third protects both without seeing their data."""

import jax
import numpy as np

import jaxcl

params = {"kernel": np.ones((16, 2), "float32")}
for site in (0, 1):
    data = jax.random.normal(jax.random.key(site), (3, 16))
    moments = jaxcl.collect_moments(lambda p, x: x @ p["kernel"], params, [data])
    jaxcl.save(f"site{site}.npz", moments)

moments = jaxcl.merge(jaxcl.load("site0.npz"), jaxcl.load("site1.npz"))
jaxcl.save("protection.npz", jaxcl.principal_subspaces(moments, energy=1.0, previous=None))
assert jaxcl.load("protection.npz").ranks == {"kernel": 6}
