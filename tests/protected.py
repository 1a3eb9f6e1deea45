"""One small model with every kind of protection: a tied table, shared inputs, groups and a bias."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcl
from tests.models import randomized

SHAPES = {
    "embed": (10, 8),
    "left": (8, 8),
    "right": (8, 8),
    "experts": (2, 4, 4),
    "bias": (8,),
    "new_head": (8, 2),
}
PARAMS = randomized({name: np.empty(shape) for name, shape in SHAPES.items()})
OLD, NEW = np.array([1, 2, 2]), np.array([2, 7])


def apply_fn(params, tokens):
    x = params["embed"][tokens]
    x = jnp.tanh(x @ params["left"]) + x @ params["right"] + params["bias"]
    x = jnp.einsum("bei,eio->beo", x.reshape(-1, 2, 4), params["experts"]).reshape(-1, 8)
    return x @ params["embed"].T


@functools.cache
def _moments(*batches):
    return jaxcl.collect_moments(apply_fn, PARAMS, map(np.array, batches))


def moments(*batches):
    """Every call of a collector compiles anew, so tests share the results."""
    return _moments(*map(tuple, batches))


def subspaces(*batches, **options):
    return jaxcl.principal_subspaces(moments(*batches), energy=1.0, **{"previous": None, **options})


@jax.jit
def project(spaces, updates=PARAMS):
    projection = jaxcl.project_gradients(spaces)
    return projection.update(updates, projection.init(updates))[0]
