"""Measures how far the outputs on old digits move while AdamW learns new digits.

python -m experiments.exactness
"""

from collections.abc import Sequence
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app
from jax import Array

import jaxcl
from jaxcl._data.published.loading import load_dataset
from jaxcl._networks.layers import cross_entropy
from jaxcl.reporting.cells import markdown_table

_MODEL = nn.Sequential([nn.Dense(1024), nn.relu, nn.Dense(1024), nn.relu, nn.Dense(10)])
_ADAMW = optax.adamw(1e-3, weight_decay=0.1)
_IMAGES, _STEPS, _BATCH = 500, 200, 50


def _apply(params: optax.Params, images: Array) -> Array:
    return jnp.asarray(_MODEL.apply(params, images))


def _loss(params: optax.Params, images: Array, labels: Array) -> Array:
    return cross_entropy(_apply(params, images), labels)


def _train(
    optimizer: optax.GradientTransformation, params: optax.Params, images: Array, labels: Array
) -> optax.Params:
    @jax.jit
    def step(params: optax.Params, state: optax.OptState, *batch: Array) -> tuple:
        updates, state = optimizer.update(jax.grad(_loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in np.arange(_STEPS * _BATCH).reshape(_STEPS, _BATCH) % len(labels):
        params, state = step(params, state, images[batch], labels[batch])
    return params


def main(argv: Sequence[str]) -> None:
    """Learns the digits 0 to 4 and then 5 to 9, and prints a row for each way to protect."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    pixels, digits = load_dataset("demo_digits", Path()).train
    images, labels = jnp.reshape(pixels / 255, (-1, 784)), jnp.asarray(digits, jnp.int32)
    old, unseen = np.flatnonzero(labels < 5)[: 2 * _IMAGES].reshape(2, -1)
    new = np.flatnonzero(labels >= 5)[:_IMAGES]
    start = _train(_ADAMW, _MODEL.init(jax.random.key(0), images[:1]), images[old], labels[old])
    moments = jaxcl.collect_moments(_apply, start, [images[old]])

    def row(name: str, optimizer: optax.GradientTransformation) -> list[str]:
        end = _train(optimizer, start, images[new], labels[new])
        logits = [[_apply(p, images[part]) for p in (start, end)] for part in (old, unseen)]
        changes = [
            np.linalg.norm(after - before) / np.linalg.norm(before) for before, after in logits
        ]
        losses = [float(_loss(params, images[new], labels[new])) for params in (start, end)]
        return [name, *(f"{change:.1e}" for change in changes), "{:.1f} to {:.3f}".format(*losses)]

    exact, loose = (
        jaxcl.project_gradients(jaxcl.principal_subspaces(moments, energy=energy))
        for energy in (1.0, 0.97)
    )
    rows = [
        row("`constrain`, `energy=1.0`", jaxcl.constrain(exact, _ADAMW)),
        row("`constrain`, `energy=0.97`", jaxcl.constrain(loose, _ADAMW)),
        row("`optax.chain`, `energy=1.0`", optax.chain(exact, _ADAMW)),
        row("No projection", _ADAMW),
    ]
    print(markdown_table(["AdamW under", "Collected images", "Other images", "New loss"], rows))


if __name__ == "__main__":
    app.run(main)
