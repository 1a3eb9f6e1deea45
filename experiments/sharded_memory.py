"""Calculates from shapes alone what the statistics of an 8B Llama take on each of eight devices.

python -m experiments.sharded_memory
"""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from absl import app
from flax import nnx

import jaxcl
from jaxcl._protection.collect.sharding import layer_sharding
from jaxcl.pretrained import LanguageModel
from jaxcl.pretrained.checkpoint import Settings
from jaxcl.pretrained.designs import read_design
from jaxcl.reporting.cells import markdown_table

LLAMA_8B = {
    "model_type": "llama",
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


def llama_8b() -> LanguageModel:
    """Returns a model of Llama 3 8B's sizes, with shapes in place of its arrays."""
    design = read_design(Settings(LLAMA_8B, Path("config.json")))
    return nnx.eval_shape(lambda: LanguageModel(design, rngs=nnx.Rngs(0)))


def gigabytes() -> dict[str, tuple[float, float, float]]:
    """Returns for each split a device's GB of full moments, of sketches, and of their bases."""
    graph, params = nnx.split(llama_8b())
    update = functools.partial(
        jaxcl.update_moments,
        None,
        lambda params, tokens: nnx.merge(graph, params)(tokens),
        sketch_rank=SKETCH_RANK,
    )
    moments = jax.eval_shape(update, params, jax.ShapeDtypeStruct((1, 8), jnp.int32))
    leaves = moments.layout.layers

    def total(spec: jax.P, shapes: Mapping[str, tuple[int, ...]]) -> float:
        numbers = 0
        for path, shape in shapes.items():
            weight = jax.NamedSharding(_MESH, jax.P(*[None] * len(leaves[path].stack), *spec))
            numbers += math.prod(
                (layer_sharding(leaves[path], weight) or weight).shard_shape(shape)
            )
        return 4 * numbers / 1e9

    full = {path: leaves[path].stack + (leaves[path].width,) * 2 for path in moments.distinct}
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
