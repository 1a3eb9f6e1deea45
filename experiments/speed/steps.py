"""Times jaxcl's steps beside the PyTorch baseline's, in interleaved rounds."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from experiments.speed.cases import Case, Setting, settings
from jaxcl.methods import Variables
from jaxcl.training.epochs import choose_chunking, chunks, run_chunk
from jaxcl.training.fast_path.reduced_problem import speed_up
from jaxcl.training.problem import Problem

# Takes one round, and returns the seconds per step.
Round = Callable[[], float]


def seconds(function: Callable[[], Any]) -> float:
    """The time until the result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def _ours(setting: Setting, steps: int) -> Round:
    """A round is one chunk. What is done once in a task or an epoch is added in proportion."""
    method, state, params, task, schedule = setting
    key, batch_size = jax.random.key(0), schedule.batch_size

    def prepare() -> Any:
        variables = Variables(params, state.extra)
        problem = Problem.start(
            method.step, task, state.plan, variables, schedule.optimizer_settings
        )
        return speed_up(problem, batch_size=batch_size)

    problem = prepare()
    chunking = choose_chunking(problem, batch_size=batch_size)

    def shuffle() -> Any:
        return list(chunks(key, problem.task, batch_size=batch_size, chunking=chunking))

    chunk, rates = shuffle()[0]._replace(steps=steps), schedule.rates(task=1, stage=0, epoch=0)
    chunk = chunk._replace(keys=chunk.keys[:steps], batches=chunk.batches[:steps])
    jax.block_until_ready(problem.read())
    each_task = seconds(prepare)
    each_epoch = seconds(lambda: (shuffle(), problem.read()))
    spread = (each_task + schedule.epochs * each_epoch) / setting.steps
    return lambda: (
        spread + seconds(lambda: run_chunk(problem, chunk, rates=rates, chunking=chunking)) / steps
    )


def _baseline(name: str) -> Round:
    import torch  # The rest of the benchmark runs without it.

    from experiments.speed import torch_steps

    build, steps = torch_steps.CASES[name]
    step = build()

    def take_steps() -> None:
        for _ in range(steps):
            step()
        if torch_steps.DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return lambda: seconds(take_steps) / steps


def time_case(case: Case, *, rounds: int) -> Mapping[str, float]:
    """Median milliseconds per step of the baseline, the method and plain fine-tuning."""
    ours, plain = (_ours(setting, case.round_steps) for setting in settings(case))
    takers = {"baseline": _baseline(case.baseline), "ours": ours, "unprojected": plain}
    # The first round warms up.
    times = [{name: take() for name, take in takers.items()} for _ in range(1 + rounds)][1:]
    return {name: 1e3 * statistics.median(one[name] for one in times) for name in takers}
