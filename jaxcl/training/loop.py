"""Learns a sequence of tasks with any method."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._checks import check_count, check_interval
from jaxcl.layers.layout import PyTree
from jaxcl.methods.base import Method, MethodState, Task, Variables
from jaxcl.training.epochs import run_epoch, start_problem
from jaxcl.training.fast_path import read_problem, speed_up
from jaxcl.training.stopwatch import timed

_EVALUATION_BATCH = 2000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """How each task is trained with plain SGD. A method with several stages repeats it for each."""

    epochs: int
    batch_size: int
    learning_rate: float

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        check_interval("learning_rate", self.learning_rate, "(0, inf)")


class TaskData(NamedTuple):
    """One task's examples for training, and those on which its accuracy is measured."""

    train: Task
    evaluation: Task


class Outcome(NamedTuple):
    """A finished run.

    Attributes:
        params: The shared parameters. `method.task_params(state, params, i)` serves task i.
        state: The method's state.
        accuracy: Row i lists the accuracy, in percent, on tasks 0..i after task i.
        steps: The number of optimizer steps.
        seconds: The time for "train", "boundary", "evaluate" and "compile", and the "total".
    """

    params: PyTree
    state: MethodState
    accuracy: list[list[float]]
    steps: int
    seconds: dict[str, float]


@jax.jit
def _count_correct(params: PyTree, task: Task, start: int) -> Array:
    indices = start + jnp.arange(min(_EVALUATION_BATCH, task.size))
    batch = task.take(indices % task.size)
    predictions = jnp.argmax(task.apply_fn(params, batch.inputs), axis=-1)
    return jnp.sum((predictions == batch.labels) & (indices < task.size))


def _check_classification(params: PyTree, task: Task) -> None:
    batch = jax.eval_shape(task.take, jnp.arange(task.size))
    logits = jax.eval_shape(task.apply_fn, params, batch.inputs)
    if not task.size or (logits.ndim, task.labels.shape) != (2, logits.shape[:1]):
        raise ValueError(
            "A task needs logits (n, classes) and integer labels (n,) with n > 0, got "
            f"{logits.shape} and {task.labels.shape}."
        )


def _accuracy(params: PyTree, task: Task) -> float:
    starts = range(0, task.size, _EVALUATION_BATCH)
    return 100 * sum(int(_count_correct(params, task, start)) for start in starts) / task.size


def learn_tasks(
    key: Array,
    method: Method,
    params: PyTree,
    tasks: Sequence[Callable[[], TaskData]],
    *,
    schedule: Schedule,
    fast: bool = True,
    on_epoch: Callable[[int, float], None] = lambda task, loss: None,
) -> Outcome:
    """Trains on classification tasks in turn, and after each measures all so far.

    Args:
        key: The source of all randomness.
        method: The continual-learning method.
        params: The initial parameters.
        tasks: One function per task that makes its data. Each is called once, when its turn
            comes, and the training examples are dropped when the task is done.
        schedule: How each task is trained.
        fast: Whether to take the fast path where there is one. Results agree to rounding.
        on_epoch: Called after every epoch with the task's index and the mean training loss.

    Raises:
        FloatingPointError: If the loss stops being finite.
    """
    started = time.perf_counter()
    seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
    state, steps = MethodState(), 0
    seen: list[Task] = []
    accuracy: list[list[float]] = []

    def train_stage(
        key: Array, state: MethodState, params: PyTree, task: Task, index: int
    ) -> tuple[MethodState, PyTree]:
        problem = None
        for epoch in range(schedule.epochs):
            epoch_key, hook_key = jax.random.split(jax.random.fold_in(key, epoch))
            with timed(seconds, "train"):
                if problem is None:
                    problem = start_problem(
                        method.step, task, state.plan, Variables(params, state.extra)
                    )
                    problem, read = (
                        speed_up(problem, batch_size=schedule.batch_size)
                        if fast
                        else (problem, read_problem)
                    )
                problem, loss = run_epoch(
                    epoch_key,
                    problem,
                    batch_size=schedule.batch_size,
                    learning_rate=schedule.learning_rate,
                )
                if not math.isfinite(loss):
                    raise FloatingPointError(
                        f"The loss became {loss} in epoch {epoch + 1} of task {index + 1}. "
                        "Try a lower learning rate."
                    )
                plan, (params, extra) = read(problem)
                trained = state.replace(plan=plan, extra=extra)
                state = method.after_epoch(hook_key, trained, params, task)
                if state is not trained:
                    problem = None
            on_epoch(index, loss)
        return state, params

    for index, make_data in enumerate(tasks):
        task_key, after_key = jax.random.split(jax.random.fold_in(key, index))
        with timed(seconds, "data"):
            task, evaluation = jax.block_until_ready(jax.device_put(make_data()))
            _check_classification(params, task)
            _check_classification(params, evaluation)
            seen.append(evaluation)
        for stage, prepare in enumerate((method.before_task, *method.later_stages)):
            prepare_key, train_key = jax.random.split(jax.random.fold_in(task_key, stage))
            with timed(seconds, "boundary"):
                if index == stage == 0:
                    state = method.init(params, task)
                state = jax.block_until_ready(prepare(prepare_key, state, params, task))
            state, params = train_stage(train_key, state, params, task, index)
            steps += schedule.epochs * math.ceil(task.size / schedule.batch_size)
        with timed(seconds, "boundary"):
            state = jax.block_until_ready(method.after_task(after_key, state, params, task))
        del task
        with timed(seconds, "evaluate"):
            accuracy.append(
                [_accuracy(method.task_params(state, params, i), old) for i, old in enumerate(seen)]
            )
    seconds["total"] = time.perf_counter() - started
    return Outcome(params, state, accuracy, steps, dict(seconds))
