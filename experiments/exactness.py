"""Measures how far the outputs on old digits move while AdamW learns new digits.

python -m experiments.exactness
"""

from collections.abc import Mapping, Sequence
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

# So few images have no direction below the noise floor of float32 moments.
_FEW = 50
EXACT = f"`constrain`, `energy=1.0`, {_FEW} images"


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


def _change(start: optax.Params, end: optax.Params, images: Array, precision: str | None) -> float:
    """Returns the relative change of the logits, computed at a precision for matrix products."""
    with jax.default_matmul_precision(precision):
        before, after = (np.asarray(_apply(params, images)) for params in (start, end))
    return float(np.linalg.norm(after - before) / np.linalg.norm(before))


def measure_exactness() -> dict[str, dict[str, float]]:
    """Learns the digits 0 to 4 and then 5 to 9, under each way to protect the first five.

    The model is trained at the device's default precision. Each change is measured at full
    precision, which shows what the protection lets through. That of the collected images is also
    measured as the model really predicts. A GPU or a TPU then rounds the old and the new weights
    differently, which no projection can avoid.
    """
    pixels, digits = load_dataset("demo_digits", Path()).train
    images, labels = jnp.reshape(pixels / 255, (-1, 784)), jnp.asarray(digits, jnp.int32)
    old, unseen = np.flatnonzero(labels < 5)[: 2 * _IMAGES].reshape(2, -1)
    new = np.flatnonzero(labels >= 5)[:_IMAGES]
    start = _train(_ADAMW, _MODEL.init(jax.random.key(0), images[:1]), images[old], labels[old])

    def projection(energy: float, count: int = _IMAGES) -> optax.GradientTransformation:
        moments = jaxcl.collect_moments(_apply, start, [images[old[:count]]])
        return jaxcl.project_gradients(
            jaxcl.principal_subspaces(moments, energy=energy, previous=None)
        )

    def measure(optimizer: optax.GradientTransformation, count: int = _IMAGES) -> dict[str, float]:
        end = _train(optimizer, start, images[new], labels[new])
        return {
            "collected": _change(start, end, images[old[:count]], "highest"),
            "collected_at_default_precision": _change(start, end, images[old[:count]], None),
            "other": _change(start, end, images[unseen], "highest"),
            "loss_before": float(_loss(start, images[new], labels[new])),
            "loss_after": float(_loss(end, images[new], labels[new])),
        }

    return {
        EXACT: measure(jaxcl.constrain(projection(1.0, _FEW), _ADAMW), _FEW),
        "`constrain`, `energy=1.0`": measure(jaxcl.constrain(projection(1.0), _ADAMW)),
        "`constrain`, `energy=0.97`": measure(jaxcl.constrain(projection(0.97), _ADAMW)),
        "No projection": measure(_ADAMW),
    }


def exactness_table(measured: Mapping[str, Mapping[str, float]]) -> str:
    """Lays out the result of `measure_exactness` as a Markdown table."""
    changes = {
        "collected": "Collected images, full precision",
        "collected_at_default_precision": "The same, as the model predicts",
        "other": "Other images, full precision",
    }
    rows = [
        [
            name,
            *(f"{row[change]:.1e}" for change in changes),
            f"{row['loss_before']:.1f} to {row['loss_after']:.3f}",
        ]
        for name, row in measured.items()
    ]
    return markdown_table(["AdamW under", *changes.values(), "New loss"], rows)


def main(argv: Sequence[str]) -> None:
    """Prints a row for each way to protect."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    print(exactness_table(measure_exactness()))


if __name__ == "__main__":
    app.run(main)
