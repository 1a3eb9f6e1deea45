"""Times the steps of a default tune, in turn with plain steps of transformers in PyTorch.

    python -m experiments.language.timing --checkpoint=NAME_OR_DIR

PyTorch and transformers must be installed.
"""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from absl import app, flags

from experiments.language.pretrained import load_model
from experiments.language.show import timing_table
from experiments.language.texts import python_source
from experiments.store import Results, StoredRun
from jaxcl._utils.files import write_text
from jaxcl.tuning import Options, job, placement, protection, rows, training

# Takes a step on tokens (rows, length).
Step = Callable[[np.ndarray], None]

_CHARACTERS, _PYTORCH_EVERY = 200_000, 5


def pytorch_step(checkpoint: str, *, trains_all: bool) -> Step:
    """Returns AdamW's step without dropout, on all weights or on those that a tune trains."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).float().eval()
    for name, weight in model.named_parameters():
        is_in_block = ".h." in name or ".layers." in name
        weight.requires_grad_(trains_all or (is_in_block and weight.ndim == 2))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, weight_decay=0.0, fused=True)

    def step(tokens: np.ndarray) -> None:
        batch = torch.tensor(tokens).long()
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return time.perf_counter() - start, result


def measure(checkpoint: str, data: Path, options: Options, others: Mapping[str, Step]) -> Results:
    """Returns the seconds before a tune's first step, of each of its steps, and of the others'."""
    start, model = time.perf_counter(), placement.placed(load_model(checkpoint))
    planned = job.prepare(model, [data], options)
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        samples, curvature = protection.collect_kept(model, planned.sources, Path(empty))
    probed = [rows.batches(model, kept.probe) for _, kept in samples]
    protected = protection.protect(model, curvature, probed, planned.limits)
    (graph, params, frozen), schedule = training.split(model), planned.schedule
    optimizer = training.limited(schedule, protected)
    state = jax.tree.map(jax.numpy.copy, params), optimizer.init(params)
    step, probes = training.make_step(graph, optimizer), placement.placed(protected.probes)
    before, ours = time.perf_counter() - start, []
    theirs: dict[str, list[float]] = {name: [] for name in others}
    for index in range(schedule.steps):
        batch = schedule.batch(planned.packed, index)
        seconds, (state, _) = _timed(step, placement.placed(state), frozen, batch, probe=probes)
        ours.append(seconds)
        for name in others if index % _PYTORCH_EVERY == 0 else ():
            theirs[name].append(_timed(others[name], np.vstack(batch.tokens))[0])
    warm = {name: seconds[1:] for name, seconds in theirs.items()}
    return {"start": before, "first": ours[0], "jaxcl": ours[1:], "pytorch": warm}


def main(argv: Sequence[str]) -> None:
    """Measures on Python's standard library, stores the times, and prints their table."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    checkpoint, options = flags.FLAGS.checkpoint, Options(steps=flags.FLAGS.steps)
    kinds = {"the same weights": False, "all weights": True}
    others = {name: pytorch_step(checkpoint, trains_all=kind) for name, kind in kinds.items()}
    with tempfile.TemporaryDirectory() as folder, jax.set_mesh(placement.make_mesh()):
        text = python_source(Path(folder), "train")[:_CHARACTERS]
        write_text(data := Path(folder, "python.txt"), text)
        times = measure(checkpoint, data, options, others)
    stored = StoredRun(Path(flags.FLAGS.output), {"checkpoint": checkpoint})
    print(timing_table(stored.write(times)).markdown())


if __name__ == "__main__":
    flags.DEFINE_string("checkpoint", "distilbert/distilgpt2", "A name on the Hub, or a folder.")
    flags.DEFINE_integer("steps", 50, "The steps of the tune.", lower_bound=_PYTORCH_EVERY + 1)
    flags.DEFINE_string("output", "runs/language/timing.json", "The file to write.")
    app.run(main)
