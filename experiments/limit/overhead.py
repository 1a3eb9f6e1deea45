"""Times what measuring adds to training distilgpt2 within a limit.

python -m experiments.limit.overhead --text_dir=DIR --checkpoint=DIR
"""

import functools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import app, flags

import jaxcl
from experiments.limit.transfers import Folders, Transfer, distilgpt2
from experiments.store import Results, write_json
from jaxcl._utils.pytrees import PyTree
from jaxcl.reporting.cells import Cell, Mean, Table
from jaxcl.runs.results import describe_environment

MAX_KL, STEPS = 0.01, 200


def _steps(transfer: Transfer, limit: Any, probe: Any) -> Iterator[tuple[float, Any]]:
    """Yields the seconds of each step, without compiling, and the limit's state after it."""
    optimizer = optax.chain(transfer.optimizer, limit)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: PyTree, state: Any, batch: Any, probe: Any) -> tuple[PyTree, Any]:
        gradients = jax.grad(transfer.loss)(params, batch)
        updates, state = optimizer.update(gradients, state, params, probe=probe)
        return optax.apply_updates(params, updates), state

    params, state = jax.tree.map(jnp.copy, transfer.params), optimizer.init(transfer.params)
    compiled = step.lower(params, state, transfer.batches[0], probe).compile()
    for batch in transfer.batches:
        start = time.perf_counter()
        params, state = jax.block_until_ready(compiled(params, state, batch, probe))
        yield time.perf_counter() - start, state[1]


def measure(transfer: Transfer) -> Results:
    """Trains under a measured limit. Every tenth step is followed by one under an estimated one."""
    model = transfer.apply_fn, transfer.params
    curvature = jaxcl.collect_curvature(
        jax.random.key(0), *model, transfer.old, likelihood="categorical", previous=None
    )
    probe = jaxcl.collect_probe(*model, transfer.probe)
    estimated = _steps(transfer, jaxcl.limit_forgetting(curvature, max_estimated_kl=MAX_KL), None)
    limit = jaxcl.limit_forgetting(curvature, max_kl=MAX_KL, probe=probe)
    results: Results = {"estimated": [], "measured": [], "measured_steps": []}
    for index, (seconds, state) in enumerate(_steps(transfer, limit, probe)):
        results["measured"].append(round(seconds, 3))
        if state.control.wait == state.control.interval:
            results["measured_steps"].append(index)
        if index % 10 == 0:
            results["estimated"].append(round(next(estimated)[0], 3))
    return {**results, "environment": describe_environment()}


def overhead_table(results: Results) -> Table:
    """Returns what measuring has added to the time of training, after some numbers of steps."""
    base, total = median(results["estimated"]), len(results["measured"])
    rows: list[list[Cell]] = [
        [
            str(steps),
            str(sum(index < steps for index in results["measured_steps"])),
            Mean(steps * base, digits=0),
            Mean(seconds := sum(results["measured"][:steps]), digits=0),
            f"{seconds / (steps * base) - 1:.0%}",
        ]
        for steps in (total // 5, total // 2, total)
    ]
    return Table(
        ["Steps", "Measured steps", "Seconds, estimated", "Seconds, measured", "Added"], rows
    )


def main(argv: Sequence[str]) -> None:
    """Measures, writes the file and prints its table."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    given = flags.FLAGS
    folders = Folders(Path(), Path(given.text_dir), Path(given.checkpoint))
    write_json(Path(given.output), results := measure(distilgpt2(folders, steps=STEPS)))
    print(overhead_table(results).markdown())


if __name__ == "__main__":
    flags.DEFINE_string("text_dir", "data", "The folder with WikiText-2.")
    flags.DEFINE_string("checkpoint", "checkpoints/distilgpt2", "The folder with distilgpt2.")
    flags.DEFINE_string("output", "runs/limit/overhead.json", "The file to write.")
    app.run(main)
