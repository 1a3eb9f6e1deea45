"""Calculates from shapes alone what the statistics of an 8B Llama take on each of eight devices.

python -m experiments.sharded_memory
"""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from absl import app
from flax import nnx

import jaxcl
from experiments.language.llama import Llama
from jaxcl._protection.collect.sharding import layer_sharding
from jaxcl.reporting.cells import markdown_table

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
}
SKETCH_RANK = 256
_MESH = jax.sharding.AbstractMesh((8,), ("devices",))
# How each weight (inputs, outputs) is split.
_SPLITS = {
    "Along their inputs": jax.P("devices"),
    "Only along their outputs": jax.P(None, "devices"),
}


def gigabytes() -> dict[str, tuple[float, float, float]]:
    """Returns for each split a device's GB of full moments, of sketches, and of their bases."""
    model = nnx.eval_shape(lambda: Llama(LLAMA_8B, rngs=nnx.Rngs(0)))
    graph, params = nnx.split(model)
    update = functools.partial(
        jaxcl.update_moments,
        None,
        lambda params, tokens: nnx.merge(graph, params)(tokens),
        sketch_rank=SKETCH_RANK,
    )
    moments = jax.eval_shape(update, params, jax.ShapeDtypeStruct((1, 8), jnp.int32))
    leaves = moments.layout.layers

    def total(spec: jax.P, shapes: Mapping[str, tuple[int, ...]]) -> float:
        weight = jax.NamedSharding(_MESH, spec)
        parts = (
            (layer_sharding(leaves[path], weight) or weight).shard_shape(shape)
            for path, shape in shapes.items()
        )
        return 4 * sum(map(math.prod, parts)) / 1e9

    full = {path: (leaves[path].width,) * 2 for path in moments.distinct}
    sketches = {path: sketch.product.shape for path, sketch in moments.distinct.items()}
    bases = {path: sketch.product.shape for path, sketch in moments.layers.items()}
    return {
        name: (total(spec, full), total(spec, sketches), total(spec, bases))
        for name, spec in _SPLITS.items()
    }


def table() -> str:
    """Returns the manual's table."""
    header = ["Weights are split", "Full moments", "Sketches", "Bases in the optimizer's state"]
    rows = [[name, *(f"{size:.2f}" for size in sizes)] for name, sizes in gigabytes().items()]
    return markdown_table(header, rows)


def main(argv: Sequence[str]) -> None:
    """Prints the table."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    print(table())


if __name__ == "__main__":
    app.run(main)
