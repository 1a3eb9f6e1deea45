"""Learns one task, stage by stage, from its start or from any position within it."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax import Array

from jaxcl._utils.eager import is_finite
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError, JaxclWarning, NotFiniteError
from jaxcl.methods.base import Method, Task, Variables
from jaxcl.training.checkpoints.folder import Checkpoints
from jaxcl.training.epochs import Chunking, choose_chunking, chunks, pad_examples, run_chunk
from jaxcl.training.evaluation import Metric, apply_metric, evaluate
from jaxcl.training.fast_path.reduced_problem import speed_up
from jaxcl.training.optimizers import Rates
from jaxcl.training.problem import Problem
from jaxcl.training.progress import EpochEnd, Event, Position, Progress
from jaxcl.training.schedule import Schedule
from jaxcl.training.stopwatch import Stopwatch
from jaxcl.training.task_data import MASKED, TaskData, check_labels_unmasked, find_not_finite

# A stage with fewer parameters × examples × epochs than this ends sooner than its step compiles.
_SHORT_STAGE = 10**10


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains and scores one task at a time. `learn_tasks` describes the fields."""

    method: Method
    schedule: Schedule
    fast: bool = True
    stopwatch: Stopwatch = dataclasses.field(default_factory=Stopwatch)
    on_progress: Callable[[Event], None] = lambda event: None
    checkpoints: Checkpoints | None = None
    metric: Metric | None = None

    def offer_checkpoint(self, progress: Progress) -> None:
        """Passes a point from which the run can resume to the checkpoints, which may save it."""
        if self.checkpoints is not None:
            with self.stopwatch.phase("checkpoint"):
                self.checkpoints.note(progress._replace(seconds=self.stopwatch.read()))

    def learn(self, key: Array, progress: Progress, data: TaskData) -> Progress:
        """Learns the next task, or the rest of it. `key` is the key of the whole run."""
        if self.schedule.patience and data.validation is None:
            raise InputError("A schedule with patience needs validation examples.")
        self.schedule.check_suits(progress.params)
        task_key, after_key = jax.random.split(jax.random.fold_in(key, progress.tasks))
        hooks = (self.method.before_task, *self.method.later_stages)
        for stage in range(progress.position.stage if progress.position else 0, len(hooks)):
            prepare_key, train_key = jax.random.split(jax.random.fold_in(task_key, stage))
            if progress.position is None:
                with self.stopwatch.phase("boundary"):
                    state, params = progress.state, progress.params
                    if progress.tasks == stage == 0:
                        state = self.method.init(params, data.train)
                    state = hooks[stage](prepare_key, state, params, data.train)
                    params = self.method.start_params(jax.block_until_ready(state), params)
                    progress = progress._replace(state=state, params=params)
            progress = self._train(train_key, progress, progress.position or Position(stage), data)
        with self.stopwatch.phase("boundary"):
            state, params = self.method.after_stages(
                jax.random.fold_in(task_key, len(hooks)),
                progress.state,
                progress.params,
                data.train,
            )
            state = jax.block_until_ready(
                self.method.after_task(after_key, state, params, data.train)
            )
            return progress._replace(state=state, params=params, tasks=progress.tasks + 1)

    def score(
        self, key: Array, progress: Progress, task: Task, *, index: int, is_new: bool
    ) -> float:
        """Returns the accuracy in percent, or the metric, on held-out examples of task `index`."""
        # A task's batches are the same each time, so that only forgetting moves its accuracy.
        key = jax.random.fold_in(key, index)
        params = self.method.task_params(progress.state, progress.params, index)
        if self.metric is None:
            return self._measure(key, params, task, index=index)[1]
        if is_new:
            check_labels_unmasked(params, task, name=f"Task {index + 1}")
        size = self.schedule.evaluation_batch_size
        value = apply_metric(key, params, task, metric=self.metric, batch_size=size)
        if not np.isfinite(value):
            raise NotFiniteError(f"The metric is {value} on task {index + 1}.")
        return value

    def _measure(
        self, key: Array, params: PyTree, task: Task, *, index: int
    ) -> tuple[float, float]:
        """Returns the loss and the accuracy on held-out examples of task `index`."""
        size, name = self.schedule.evaluation_batch_size, f"Task {index + 1}"
        loss, accuracy = evaluate(
            key, params, task, batch_size=size, counts_correct=self.metric is None
        )
        if not loss < MASKED:
            check_labels_unmasked(params, task, name=name)
        if np.isnan(loss):
            raise NotFiniteError(f"{name} has a loss of NaN on its held-out examples.")
        return loss, accuracy

    def _train(self, key: Array, progress: Progress, at: Position, data: TaskData) -> Progress:
        """Trains one stage, from the position `at` to its end."""
        schedule, task = self.schedule, data.train
        state, params = progress.state, progress.params
        problem, at = self._resume(progress, at, task)
        with self.stopwatch.phase("train"):
            chunking = choose_chunking(problem, batch_size=schedule.batch_size)
        needs_restart, times = False, schedule.multiple(task.size)
        for epoch in range(at.epoch, times * schedule.epochs):
            plateau = at.plateau
            rates = schedule.rates(
                task=progress.tasks, stage=at.stage, epoch=epoch // times, plateaus=plateau.plateaus
            )
            if plateau.plateaus and rates.weights < schedule.min_learning_rate:
                break
            if needs_restart:
                progress = progress._replace(state=state, params=params)
                problem = self._start(progress, at.stage, task)
            epoch_key, hook_key = jax.random.split(jax.random.fold_in(key, epoch))
            progress = progress._replace(position=at)
            problem, progress, loss = self._epoch(
                epoch_key, problem, task, progress, rates, chunking
            )
            with self.stopwatch.phase("train"):
                plan, (params, extra) = problem.read()
                trained = state.replace(plan=plan, extra=extra)
                state = self.method.after_epoch(hook_key, trained, params, task)
                needs_restart = state is not trained
            held_out = None
            if schedule.patience and times == 1 and data.validation is not None:
                with self.stopwatch.phase("evaluate"):
                    variables = Variables(params, state.extra)
                    current = self.method.step.effective_params(state.plan, variables)
                    # One key for all epochs, so that their losses differ only by the parameters.
                    held_out, _ = self._measure(key, current, data.validation, index=progress.tasks)
                    plateau = plateau.after(held_out, (state, params), patience=schedule.patience)
            where = progress.tasks, at.stage, epoch, progress.steps
            seconds = self.stopwatch.read()["total"]
            self.on_progress(EpochEnd(*where, rates.weights, loss, held_out, seconds))
            at = Position(at.stage, epoch + 1, plateau=plateau)
        state, params = at.plateau.best or (state, params)
        return progress._replace(state=state, params=params, position=None)

    def _epoch(
        self,
        key: Array,
        problem: Problem,
        task: Task,
        progress: Progress,
        rates: Rates,
        chunking: Chunking,
    ) -> tuple[Problem, Progress, float]:
        """Finishes the epoch at `progress.position`. Its mean loss is read back only at its end."""
        assert progress.position is not None
        at = start = progress.position
        losses = []
        for chunk in chunks(
            key, task, batch_size=self.schedule.batch_size, chunking=chunking, skip=at.step
        ):
            at = at._replace(trained=problem.saved_arrays())
            self.offer_checkpoint(progress._replace(position=at))
            with self.stopwatch.phase("train"):
                problem, new = run_chunk(problem, chunk, rates=rates, chunking=chunking)
                total = _add_loss(at.loss, new, chunk.batches.shape[1])
            losses.append((new, chunk.steps))
            at = at._replace(step=at.step + chunk.steps, loss=total)
            progress = progress._replace(steps=progress.steps + chunk.steps)
        with self.stopwatch.phase("train"):
            if not float(jax.block_until_ready(at.loss)) < MASKED:
                check_labels_unmasked(progress.params, task, name=f"Task {progress.tasks + 1}")
            if not is_finite((at.loss, problem.variables)):
                each = np.concatenate([np.asarray(part)[:steps] for part, steps in losses])
                row = find_not_finite(progress.params, task)
                raise _not_finite(each, start, task=progress.tasks, row=row)
        return problem, progress, float(at.loss) / task.size

    def _start(self, progress: Progress, stage: int, task: Task, *, pad: bool = True) -> Problem:
        """Returns the stage's problem, with a fresh optimizer state."""
        schedule, state = self.schedule, progress.state
        with self.stopwatch.phase("train"):
            problem = Problem.start(
                self.method.step,
                pad_examples(task, batch_size=schedule.batch_size),
                state.plan,
                Variables(progress.params, state.extra),
                schedule.optimizer_settings,
                schedule.rates(task=progress.tasks, stage=stage, epoch=0),
            )
            if not self.fast:
                return problem
            is_short = optax.tree.size(progress.params) * task.size * schedule.epochs < _SHORT_STAGE
            problem = speed_up(
                problem, batch_size=schedule.batch_size, keep_shapes=pad and is_short
            )
            return jax.block_until_ready(problem)  # Its features take time, which is this phase's.

    def _resume(self, progress: Progress, at: Position, task: Task) -> tuple[Problem, Position]:
        """Returns the stage's problem with any arrays that `at` has saved, and where it goes on."""
        if at.trained is None:
            return self._start(progress, at.stage, task), at
        for pad in (True, False):  # Some checkpoints of format 1 have coordinates without padding.
            problem = self._start(progress, at.stage, task, pad=pad)
            if jax.tree.map(np.shape, problem.saved_arrays()) == jax.tree.map(np.shape, at.trained):
                return problem.restore(at.trained), at
        JaxclWarning.emit(
            "This checkpoint's optimizer state is from another jaxcl version or other options. Its "
            "finished tasks are kept, and the stage that it was in starts again."
        )
        return self._start(progress, at.stage, task), Position(at.stage)


@jax.jit
def _add_loss(total: Array, losses: Array, batch_size: int) -> Array:
    return total + batch_size * losses.sum()


def _not_finite(
    losses: np.ndarray, start: Position, *, task: int, row: int | None
) -> NotFiniteError:
    what, step = "The weights stopped being finite", len(losses)
    if (bad := np.flatnonzero(~np.isfinite(losses))).size:
        what, step = f"The loss became {losses[bad[0]]}", bad[0] + 1
    cause = "Try a lower learning rate."
    if row is not None:
        cause = f"Its training example {row} holds NaN or an infinity."
    return NotFiniteError(
        f"{what} at step {start.step + step} in epoch {start.epoch + 1} of task {task + 1}. {cause}"
    )
