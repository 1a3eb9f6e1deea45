"""The fast path in a loop of your own."""

import jax
import numpy as np
import optax

import jaxcl
from jaxcl import methods, training

old, new = np.random.default_rng(0).normal(size=(2, 8, 32)).astype("float32")
params, apply_fn = {"kernel": jax.numpy.zeros((32, 8))}, lambda p, x: x @ p["kernel"]
spaces = jaxcl.principal_subspaces(
    jaxcl.collect_moments(apply_fn, params, [old]), energy=1.0, previous=None
)

task = methods.Task(apply_fn, lambda y, labels: optax.l2_loss(y, labels).mean(), new, np.eye(8))
fast = training.fast_sgd(params, task, spaces, batch_size=4)
batches = np.arange(1200).reshape(-1, 4) % 8  # A row of indices for each step.
fast, losses = fast.take_steps(jax.random.key(0), batches, learning_rate=0.5)
assert losses[-1] < 1e-4
assert abs(apply_fn(fast.params, old)).max() < 1e-4
