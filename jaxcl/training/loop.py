"""Learns a sequence of tasks with any method."""

import collections
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array

from jaxcl.layers.layout import PyTree
from jaxcl.methods.base import Method, MethodState, Task, Variables
from jaxcl.training.epochs import run_epoch, start_problem, suits_scan
from jaxcl.training.evaluation import check_classification, evaluate
from jaxcl.training.fast_path import read_problem, speed_up
from jaxcl.training.schedule import Plateau, Schedule
from jaxcl.training.stopwatch import timed


class TaskData(NamedTuple):
    """One task's examples: to train on, to measure accuracy, and for a schedule's `patience`."""

    train: Task
    evaluation: Task
    validation: Task | None = None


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
    measure = functools.partial(evaluate, batch_size=schedule.evaluation_batch_size)

    def train_stage(
        key: Array, state: MethodState, params: PyTree, data: TaskData, index: int, stage: int
    ) -> tuple[MethodState, PyTree]:
        nonlocal steps
        problem, plateau, task = None, Plateau(), data.train
        scan = suits_scan(params, task)
        for epoch in range(schedule.epochs):
            rates = schedule.rates(task=index, stage=stage, epoch=epoch, plateaus=plateau.plateaus)
            if plateau.plateaus and rates.weights < schedule.min_learning_rate:
                break
            epoch_key, hook_key = jax.random.split(jax.random.fold_in(key, epoch))
            with timed(seconds, "train"):
                if problem is None:
                    variables = Variables(params, state.extra)
                    problem = start_problem(
                        method.step, task, state.plan, variables, schedule.descent
                    )
                    problem, read = (
                        speed_up(problem, batch_size=schedule.batch_size)
                        if fast
                        else (problem, read_problem)
                    )
                problem, loss = run_epoch(
                    epoch_key, problem, batch_size=schedule.batch_size, rates=rates, scan=scan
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
            if schedule.patience and data.validation is not None:
                with timed(seconds, "evaluate"):
                    current = method.step.effective_params(
                        state.plan, Variables(params, state.extra)
                    )
                    # One key for all epochs, so that their losses differ only by the parameters.
                    held_out, _ = measure(key, current, data.validation)
                    plateau = plateau.after(held_out, (state, params), patience=schedule.patience)
            on_epoch(index, loss)
            steps += math.ceil(task.size / schedule.batch_size)
        return plateau.best or (state, params)

    for index, make_data in enumerate(tasks):
        task_key, after_key = jax.random.split(jax.random.fold_in(key, index))
        with timed(seconds, "data"):
            data = TaskData(*jax.block_until_ready(jax.device_put(make_data())))
            if schedule.patience and data.validation is None:
                raise ValueError("A schedule with patience needs validation examples.")
            for part in filter(None, data):
                check_classification(params, part)
            seen.append(data.evaluation)
        for stage, prepare in enumerate((method.before_task, *method.later_stages)):
            prepare_key, train_key = jax.random.split(jax.random.fold_in(task_key, stage))
            with timed(seconds, "boundary"):
                if index == stage == 0:
                    state = method.init(params, data.train)
                state = jax.block_until_ready(prepare(prepare_key, state, params, data.train))
            state, params = train_stage(train_key, state, params, data, index, stage)
        with timed(seconds, "boundary"):
            state = jax.block_until_ready(method.after_task(after_key, state, params, data.train))
        del data
        with timed(seconds, "evaluate"):
            # A task's batches are the same each time, so that only forgetting moves its accuracy.
            accuracy.append(
                [
                    measure(jax.random.fold_in(key, i), method.task_params(state, params, i), old)[
                        1
                    ]
                    for i, old in enumerate(seen)
                ]
            )
    seconds["total"] = time.perf_counter() - started
    return Outcome(params, state, accuracy, steps, dict(seconds))
