"""Small models and data. Tests share these shapes, and so their compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from jaxcl._networks.layers import cross_entropy
from jaxcl.methods import Task
from jaxcl.subspaces import Subspace
from jaxcl.training import epochs

KEY = jax.random.key(0)
WIDTH, CLASSES = 16, 4
seeds = st.integers(0, 2**32 - 1)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def orthonormal(rng, width, rank):
    return np.linalg.qr(rng.standard_normal((width, width)))[0][:, :rank].astype(np.float32)


def padded_subspace(basis, capacity=None):
    width, rank = basis.shape
    padding = (width if capacity is None else capacity) - rank
    padded = np.pad(np.asarray(basis, np.float32), ((0, 0), (0, padding)))
    return Subspace(jnp.asarray(padded), jnp.int32(rank))


def projector(basis):
    basis = np.asarray(basis, np.float64)
    return basis @ basis.T


def relative_change(new, old):
    return float(np.linalg.norm(np.asarray(new) - np.asarray(old)) / np.linalg.norm(old))


def unrounded(function):
    """A test's own measurement or reference, whose products an accelerator must not round.

    Never wrap a call of jaxcl in this, which would hide a product that it fails to pin.
    """
    return jax.default_matmul_precision("highest")(function)


def low_rank_rows(rng, count, basis):
    return normal(rng, count, basis.shape[1]) @ basis.T


def mlp(params, inputs):
    return jnp.tanh(inputs @ params["hidden"]) @ params["head"]


def linear_net(params, inputs):
    """Keeps rank-deficient inputs rank-deficient in both layers."""
    return inputs @ params["hidden"] @ params["head"]


def init_params(seed=0):
    rng = np.random.default_rng(seed)
    return {
        "hidden": jnp.asarray(normal(rng, WIDTH, WIDTH) / 4),
        "head": jnp.asarray(normal(rng, WIDTH, CLASSES) / 4),
    }


def make_task(seed, basis, *, apply_fn=mlp, teacher_seed=None):
    """64 examples in the span of `basis`, labelled by a random linear teacher."""
    inputs = low_rank_rows(np.random.default_rng(seed), 64, basis)
    teacher_rng = np.random.default_rng(1000 + seed if teacher_seed is None else teacher_seed)
    labels = np.argmax(inputs @ normal(teacher_rng, WIDTH, CLASSES), axis=1)
    return Task(apply_fn, cross_entropy, jnp.asarray(inputs), jnp.asarray(labels, jnp.int32))


def run_epoch(problem, *, batch_size, rates, looped=True):
    """The problem after one epoch, and its mean loss."""
    total, chunking = 0.0, epochs.Chunking(is_looped=looped)
    for chunk in epochs.chunks(KEY, problem.task, batch_size=batch_size, chunking=chunking):
        problem, losses = epochs.run_chunk(problem, chunk, rates=rates, chunking=chunking)
        total += float(losses.sum()) * chunk.batches.shape[1]
    return problem, total / problem.task.size


def equations(jaxpr):
    """All equations of a jaxpr, those of nested calls and loops included."""
    for equation in jaxpr.eqns:
        yield equation
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from equations(inner)


def assert_full_precision(function, *arguments):
    """A CPU ignores the precision, so only the traced program shows a missing pin."""
    traced = equations(jax.make_jaxpr(function)(*arguments))
    products = [equation for equation in traced if "precision" in equation.params]
    assert products
    for equation in products:
        assert set(equation.params["precision"] or [None]) == {jax.lax.Precision.HIGHEST}, equation
