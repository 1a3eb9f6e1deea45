"""Times the decomposition and the training steps, with and without protection.

python -m experiments.language.timing --checkpoints=DIR --data_dir=DIR
"""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

from experiments.language import methods
from experiments.language.comparisons import LIMIT, LORA_RANK, SKETCH
from experiments.language.runs import Trainer
from experiments.language.settings import Protocol, Run
from experiments.language.show import timing_table
from experiments.language.training import Training, make_step
from experiments.store import Results, write_json
from jaxcl.cli.jax_setup import caching_in
from jaxcl.runs.results import describe_environment

_CHECKPOINTS = flags.DEFINE_string(
    "checkpoints", "checkpoints", "The folder that holds distilgpt2/ and smollm2/."
)
_DATA_DIR = flags.DEFINE_string("data_dir", "data", "The folder with WikiText-2 and CLINC150.")
_OUTPUT = flags.DEFINE_string("output", "runs/language/timing.json", "The file to write.")
_STEPS = flags.DEFINE_integer("steps", 3, "The timed steps of each kind.", lower_bound=1)


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def _time_steps(trainings: Mapping[str, Training], batches: np.ndarray) -> dict[str, list[float]]:
    """Returns the seconds of each step but the first, which compiles. The trainings take turns."""
    steps = {name: make_step(training) for name, training in trainings.items()}
    rounds = [{name: _timed(steps[name], batch)[0] for name in steps} for batch in batches]
    return {name: [seconds[name] for seconds in rounds[1:]] for name in steps}


def _time_projection(trainer: Trainer) -> Results:
    """Times two decompositions, of which the first compiles, and steps in full and with LoRA."""
    moments = methods.block_moments(trainer.model, trainer.old, SKETCH)
    jax.block_until_ready(moments)
    with caching_in(None):
        first, _ = _timed(methods.block_subspaces, moments, SKETCH)
    second, spaces = _timed(methods.block_subspaces, moments, SKETCH)
    results: Results = {"decomposition": [first, second]}
    for name, rank in (("full", None), ("lora", LORA_RANK)):
        run = Run(rate=1e-4, lora_rank=rank)
        plain = methods.plain_training(trainer.model, run, trainer.protocol)
        protected = methods.projected(plain, spaces, trainer.new[0], SKETCH)
        results[name] = _time_steps({"plain": plain, "protected": protected}, trainer.new)
    return results


def _time_limit(trainer: Trainer) -> dict[str, list[float]]:
    plain = methods.plain_training(trainer.model, Run(rate=3e-4), trainer.protocol)
    curvature = trainer.curvature(LIMIT.rank)
    protected = methods.limited(plain, curvature, max_kl=LIMIT.max_kl)
    return _time_steps({"plain": plain, "protected": protected}, trainer.new)


def measure(checkpoints: Path, data_dir: Path, *, steps: int, length: int = 128) -> Results:
    """Returns all times in seconds, for batches of four sequences."""

    def trainer(model: str, text: str) -> Trainer:
        # The times depend on the ranks but not on the amount of old text, so little is collected.
        protocol = Protocol(new_text=text, steps=steps + 1, length=length, old_batches=2)
        return Trainer(checkpoints / model, data_dir, protocol)

    return {
        "tokens": 4 * length,
        "smollm2": _time_projection(trainer("smollm2", "clinc")),
        "distilgpt2": _time_limit(trainer("distilgpt2", "python")),
        "environment": describe_environment(),
    }


def main(argv: Sequence[str]) -> None:
    """Measures, writes the file and prints its table."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    checkpoints, data_dir, output = (
        Path(flag.value).expanduser() for flag in (_CHECKPOINTS, _DATA_DIR, _OUTPUT)
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        times = measure(checkpoints, data_dir, steps=_STEPS.value)
    except (ValueError, OSError) as error:
        raise app.UsageError(str(error)) from error
    write_json(output, times)
    print(timing_table(times).markdown())


if __name__ == "__main__":
    app.run(main)
