"""Compiles the step of `jaxcl tune` for an 8B Llama on eight virtual devices, from shapes alone.

python -m experiments.language.large_step
"""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import app, flags
from flax import nnx

import jaxcl
from experiments.language.show import memory_table
from experiments.sharded_memory import llama_8b
from experiments.store import Results, StoredRun
from jaxcl._protection.limit.adapters import Adapter
from jaxcl._utils.pytrees import leaves_by_path
from jaxcl.pretrained import LanguageModel
from jaxcl.tuning import placement, protection, rows, training

_DEVICES, _LENGTH, _RANK = 8, 1024, 16


def _with_lora(model: LanguageModel) -> LanguageModel:
    return model.with_lora(jax.random.key(0), rank=_RANK)


def _extended(curvature: jaxcl.Curvature, adapted: LanguageModel) -> jaxcl.Curvature:
    """Returns the shapes of what `extend_protection` gives.

    That function finds adapters by their values, so it runs on a narrow twin of the model.
    """
    sizes = {"vocabulary": 8, "width": 24, "hidden": 20, "heads": 2, "groups": 1, "head_width": 2}
    design = dataclasses.replace(adapted.design, **sizes, frequencies=(1.0,))  # type: ignore[arg-type]
    twin = LanguageModel(design, rngs=nnx.Rngs(0))
    twin = optax.tree.scale(0.3, optax.tree.random_like(jax.random.key(0), twin))
    batches = rows.batches(twin, [rows.Example.of([*range(8)] * 4)])
    narrow = protection.add_curvature(twin, batches, None)
    narrow = protection.protect(_with_lora(twin), narrow, [batches], [0.01]).curvature
    weights = leaves_by_path(nnx.state(adapted))

    def widened(leaf: jaxcl.Leaf) -> jaxcl.Leaf:
        return dataclasses.replace(leaf, shape=weights[leaf.path].shape)

    return narrow.replace(
        layers={p: curvature.layers[p.replace("/base_module", "")] for p in narrow.layers},
        reference={path: weights[path] for path in narrow.reference},
        layout=jaxcl.Layout(tuple(map(widened, narrow.layout.leaves))),
        adapters=tuple(
            Adapter(widened(host), widened(down), widened(up), scale)
            for host, down, up, scale in narrow.adapters
        ),
    )


def compiled_bytes(model: LanguageModel, *, has_lora: bool) -> Results:
    """Returns the bytes on each device that the compiler reports."""
    batches = rows.batches(model, [rows.Example.of([0] * rows.SHORT)] * 16)
    curvature = jax.eval_shape(lambda model: protection.add_curvature(model, batches, None), model)
    if has_lora:
        curvature = _extended(curvature, model := jax.eval_shape(_with_lora, model))
    probe = jax.eval_shape(lambda model: jaxcl.collect_probe(rows.logits, model, batches), model)
    model = nnx.clone(model)
    model.dtype, model.remat = jnp.bfloat16, True
    schedule, (graph, params, frozen) = (
        training.Schedule(9, 1e-4, 8, 8, True, 0),
        training.split(model),
    )
    batch = schedule.batch(rows.pack([rows.Example.of([0] * _LENGTH)], _LENGTH), 0)

    def optimizer(curvature: jaxcl.Curvature, probe: jaxcl.Probe) -> Any:
        return training.limited(schedule, protection.Protection(curvature, [probe], [0.01]))

    def step(state: Any, frozen: Any, curvature: jaxcl.Curvature, probe: jaxcl.Probe) -> Any:
        return training.make_step(graph, optimizer(curvature, probe))(state, frozen, batch)

    opt_state = jax.eval_shape(lambda c, p, x: optimizer(c, p).init(x), curvature, probe, params)
    arguments = (params, opt_state), frozen, curvature, probe
    with jax.set_mesh(mesh := placement.make_mesh()):
        shardings = placement.shardings(arguments, mesh)
        jitted = jax.jit(
            step, in_shardings=shardings, out_shardings=(shardings[0], None), donate_argnums=0
        )
        sizes: Any = jitted.lower(*arguments).compile().memory_analysis()
    return {"arguments": sizes.argument_size_in_bytes, "temporary": sizes.temp_size_in_bytes}


def main(argv: Sequence[str]) -> None:
    """Compiles both steps, stores their sizes, and prints the table."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _DEVICES)
    warnings.simplefilter("ignore", jaxcl.errors.NoRoomWarning)
    sizes = {kind: compiled_bytes(llama_8b(), has_lora=kind == "LoRA") for kind in ("Full", "LoRA")}
    print(memory_table(StoredRun(Path(flags.FLAGS.output), {}).write({"bytes": sizes})).markdown())


if __name__ == "__main__":
    flags.DEFINE_string("output", "runs/language/large_step.json", "The file to write.")
    app.run(main)
