"""Times LMSP's local bases against the two ways to one global basis."""

import functools
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import scipy.sparse.linalg
from jax import Array

from experiments.speed.steps import seconds
from jaxcl._data.published.loading import load_dataset
from jaxcl.subspaces import LocalFit, Subspace, fit_local_models, local_bases, union
from jaxcl.subspaces.linalg import eigh, left_svd, matmul

# What takes longer than this is timed once.
_LONG_SECONDS = 5.0


def activations(width: int) -> Array:
    """R (width, width): a fresh ReLU layer's outputs on real digits, shifted where they repeat."""
    digits = load_dataset("demo_digits", Path()).train.images
    copies = [np.roll(digits, shift, axis=2) for shift in range(-(-width // len(digits)))]
    pixels = np.concatenate(copies)[:width].reshape(width, -1) / np.float32(255)
    weights = np.random.default_rng(0).standard_normal((width, pixels.shape[1]), np.float32)
    return jax.nn.relu(matmul(jnp.asarray(weights), jnp.asarray(pixels.T)))


def _altmin(matrix: Array, anchors: int) -> Array:
    """With the union of the local bases, which is what is protected."""
    empty, fit = Subspace.empty(len(matrix)), LocalFit(anchors=anchors)
    bases = local_bases(fit_local_models(jax.random.key(0), matrix, fit=fit))
    return union(empty, bases, cut=0.25).basis


def _measure(function: Callable[[Array], Any], matrix: Array) -> dict[str, float]:
    """Seconds, and peak megabytes beside R: XLA's buffers, or the process's growth if larger."""
    compiled, process = jax.jit(function).lower(matrix).compile(), psutil.Process()
    sizes, done = [process.memory_info().rss], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    times = [seconds(lambda: compiled(matrix))]
    done.set()
    if times[0] < _LONG_SECONDS:
        times = [seconds(lambda: compiled(matrix)) for _ in range(3)]
    memory: Any = compiled.memory_analysis()
    peak = max(memory.temp_size_in_bytes + memory.output_size_in_bytes, max(sizes) - sizes[0])
    return {"seconds": statistics.median(times), "megabytes": peak / 1e6}


def excess_objective(matrix: Array) -> float:
    """The most by which an anchor's objective exceeds its optimum, as a share of that."""
    fit, excesses = LocalFit(), []
    models = jax.device_get(fit_local_models(jax.random.key(0), matrix, fit=fit))
    for left, right, rows, columns in zip(*jax.tree.leaves(models), strict=True):
        weights = np.sqrt(rows)[:, None] * np.sqrt(columns)
        weighted = weights * np.asarray(matrix)
        values = scipy.sparse.linalg.svds(weighted, fit.rank, return_singular_vectors=False)
        optimum = np.sum(weighted**2, dtype=float) - np.sum(values**2, dtype=float)
        reached = np.sum((weighted - weights * (left @ right.T)) ** 2, dtype=float)
        excesses.append(float(reached / optimum - 1))
    return max(excesses)


def time_widths(widths: Sequence[int]) -> list[Mapping[str, Any]]:
    """Times AltMin, the SVD and the Gram matrix's `eigh` at each width."""
    ways: dict[str, Callable[[Array], Any]] = {
        "altmin": functools.partial(_altmin, anchors=LocalFit.anchors),
        "svd": left_svd,
        "eigh": lambda matrix: eigh(matmul(matrix, matrix.T)),
    }
    return [
        {"width": len(matrix), **{name: _measure(way, matrix) for name, way in ways.items()}}
        for matrix in map(activations, widths)
    ]


def time_bases(widths: Sequence[int], anchors: Sequence[int]) -> Mapping[str, Any]:
    """All three ways at each width, and AltMin with each number of anchors at the last but one."""
    by_width, matrix = time_widths(widths), activations(widths[-2])
    by_anchors = [
        {"anchors": count, **_measure(functools.partial(_altmin, anchors=count), matrix)}
        for count in anchors
    ]
    return {
        "by_width": by_width,
        "by_anchors": by_anchors,
        "excess_objective": excess_objective(matrix),
    }


def time_numpy(width: int) -> Mapping[str, float]:
    """AltMin beside NumPy's thin SVD, which works in float64 whatever it is given."""
    matrix = activations(width)
    return {
        "width": width,
        "altmin": _measure(functools.partial(_altmin, anchors=LocalFit.anchors), matrix)["seconds"],
        "svd": seconds(lambda: np.linalg.svd(np.asarray(matrix), full_matrices=False)),
    }
