"""LMSP's local low-rank models and their bases, on a plain array."""

import jax

from jaxcl import subspaces

left_key, right_key, fit_key = jax.random.split(jax.random.key(0), 3)
matrix = jax.random.normal(left_key, (40, 3)) @ jax.random.normal(right_key, (3, 100))

fit = subspaces.LocalFit(anchors=6, rank=5)
models = subspaces.fit_local_models(fit_key, matrix, fit=fit)  # AltMin, vmapped over the anchors.
assert subspaces.reconstruction_error(models, matrix) < 1e-3  # Eq. 3.

bases = subspaces.local_bases(models)  # (anchors, width, rank)
assert subspaces.union(subspaces.Subspace.empty(40), bases, cut=0.25).rank == 3
