"""Times a user's jitted step with and without the guard on the weights."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxcl
from jaxcl.reporting.cells import markdown_table
from jaxcl.transforms.gradient_projection import make_projection

# The widths of an MLP, and its batch size.
SIZES = (((784, 100, 100, 10), 10), ((784, 1024, 1024, 10), 128))
OPTIMIZERS: Mapping[str, Callable[[Any], optax.GradientTransformation]] = {
    "chained SGD": lambda projection: optax.chain(projection, optax.sgd(0.01)),
    "constrained Adam": lambda projection: jaxcl.constrain(projection, optax.adam(1e-4)),
}
_ROUNDS, _SECONDS_A_ROUND = 9, 0.2


def _step_seconds(widths: tuple[int, ...], batch_size: int, name: str) -> dict[str, float]:
    """Returns the least time of a step, over rounds in which the two forms take turns."""
    layers = [part for width in widths[1:] for part in (nn.Dense(width), nn.relu)]
    model, key = nn.Sequential(layers[:-1]), jax.random.key(0)
    inputs, labels = jax.random.normal(key, (batch_size, widths[0])), jnp.arange(batch_size) % 10
    params = model.init(key, inputs)
    old = jax.random.normal(jax.random.key(1), (widths[1] // 2, widths[0]))
    moments = jaxcl.collect_moments(model.apply, params, [old])
    spaces = jaxcl.principal_subspaces(moments, previous=None, energy=1.0)

    def loss(params: Any, inputs: jax.Array) -> jax.Array:
        logits = model.apply(params, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(optimizer: Any, params: Any, state: Any, inputs: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, inputs), state, params)
        return optax.apply_updates(params, updates), state

    steps, carries = {}, {}
    for form in ("unguarded", "guarded"):
        projection = make_projection(
            spaces,
            jaxcl.ProjectGradientsState,
            free=None,
            frozen=None,
            is_watched=form == "guarded",
        )
        optimizer = OPTIMIZERS[name](projection)
        steps[form] = jax.jit(functools.partial(step, optimizer), donate_argnums=(0, 1))
        carries[form] = jax.tree.map(jnp.copy, params), optimizer.init(params)

    def run(form: str, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            carries[form] = steps[form](*carries[form], inputs)
        jax.block_until_ready(carries[form])
        return (time.perf_counter() - start) / count

    count = 1 + int(_SECONDS_A_ROUND / min(run(form, 2) for form in [*steps, *steps]))
    rounds = [{form: run(form, count) for form in steps} for _ in range(_ROUNDS)]
    return {form: min(times[form] for times in rounds) for form in steps}


def time_guard() -> dict[str, dict[str, float]]:
    """Times every size of model with every optimizer."""
    return {
        f"{'-'.join(map(str, widths))}, batch {size}, {name}": _step_seconds(widths, size, name)
        for widths, size in SIZES
        for name in OPTIMIZERS
    }


def guard_table(measured: Mapping[str, Mapping[str, float]]) -> str:
    """Lays out the result of `time_guard` as a Markdown table."""
    rows = [
        [name, f"{1e3 * row['unguarded']:.3g}", f"{row['guarded'] / row['unguarded']:.2f}"]
        for name, row in measured.items()
    ]
    return markdown_table(["MLP", "Milliseconds without the guard", "Ratio with it"], rows)
