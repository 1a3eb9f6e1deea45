"""Learns one task, stage by stage, from its start or from any position within it."""

import collections
import dataclasses
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.methods.base import Method, Task, Variables
from jaxcl.training.epochs import Pace, choose_pace, run_span, spans
from jaxcl.training.evaluation import check_classification, evaluate
from jaxcl.training.fast_path.reduced_problem import read_problem, speed_up, with_fresh_features
from jaxcl.training.problem import Problem, Read, start_problem
from jaxcl.training.progress import Position, Progress, TaskData, is_finite
from jaxcl.training.schedule import Rates, Schedule
from jaxcl.training.stopwatch import Seconds, timed


@dataclasses.dataclass(frozen=True)
class Trainer:
    """What stays the same from task to task. `learn_tasks` describes the options.

    Attributes:
        seconds: Gains the time of each phase.
        on_progress: Called before each span of steps, with a `Progress` that can be resumed.
    """

    method: Method
    schedule: Schedule
    fast: bool = True
    seconds: Seconds = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    on_epoch: Callable[[int, float], None] = lambda task, loss: None
    on_progress: Callable[[Progress], None] = lambda progress: None

    def learn(self, key: Array, progress: Progress, data: TaskData) -> Progress:
        """Finishes the task after those in `progress`. `key` is the whole run's."""
        if self.schedule.patience and data.validation is None:
            raise ValueError("A schedule with patience needs validation examples.")
        self.schedule.check_suits(progress.params)
        for part in filter(None, data):
            check_classification(progress.params, part, name=f"Task {progress.tasks + 1}")
        task_key, after_key = jax.random.split(jax.random.fold_in(key, progress.tasks))
        hooks = (self.method.before_task, *self.method.later_stages)
        for stage in range(progress.position.stage if progress.position else 0, len(hooks)):
            prepare_key, train_key = jax.random.split(jax.random.fold_in(task_key, stage))
            if progress.position is None:
                with timed(self.seconds, "boundary"):
                    state, params = progress.state, progress.params
                    if progress.tasks == stage == 0:
                        state = self.method.init(params, data.train)
                    state = hooks[stage](prepare_key, state, params, data.train)
                    progress = progress._replace(state=jax.block_until_ready(state))
            progress = self._train(train_key, progress, progress.position or Position(stage), data)
        with timed(self.seconds, "boundary"):
            state = self.method.after_task(after_key, progress.state, progress.params, data.train)
            return progress._replace(state=jax.block_until_ready(state), tasks=progress.tasks + 1)

    def _train(self, key: Array, progress: Progress, at: Position, data: TaskData) -> Progress:
        """Finishes a stage."""
        schedule, task = self.schedule, data.train
        state, params = progress.state, progress.params
        problem, read = self._start(progress, task)
        problem, at = _resumed(problem, at)
        with timed(self.seconds, "train"):
            pace = choose_pace(problem, batch_size=schedule.batch_size)
        is_stale = False
        for epoch in range(at.epoch, schedule.epochs):
            plateau = at.plateau
            rates = schedule.rates(
                task=progress.tasks, stage=at.stage, epoch=epoch, plateaus=plateau.plateaus
            )
            if plateau.plateaus and rates.weights < schedule.min_learning_rate:
                break
            if is_stale:
                progress = progress._replace(state=state, params=params)
                problem, read = self._start(progress, task)
            epoch_key, hook_key = jax.random.split(jax.random.fold_in(key, epoch))
            progress = progress._replace(position=at)
            problem, progress, loss = self._epoch(epoch_key, problem, progress, rates, pace)
            with timed(self.seconds, "train"):
                plan, (params, extra) = read(problem)
                trained = state.replace(plan=plan, extra=extra)
                state = self.method.after_epoch(hook_key, trained, params, task)
                is_stale = state is not trained
            if schedule.patience and data.validation is not None:
                with timed(self.seconds, "evaluate"):
                    variables = Variables(params, state.extra)
                    current = self.method.step.effective_params(state.plan, variables)
                    # One key for all epochs, so that their losses differ only by the parameters.
                    held_out, _ = evaluate(
                        key, current, data.validation, batch_size=schedule.evaluation_batch_size
                    )
                    plateau = plateau.after(held_out, (state, params), patience=schedule.patience)
            self.on_epoch(progress.tasks, loss)
            at = Position(at.stage, epoch + 1, plateau=plateau)
        state, params = at.plateau.best or (state, params)
        return progress._replace(state=state, params=params, position=None)

    def _epoch(
        self, key: Array, problem: Problem, progress: Progress, rates: Rates, pace: Pace
    ) -> tuple[Problem, Progress, float]:
        """Finishes the epoch at `progress.position`. Its mean loss is read back only at its end."""
        assert progress.position is not None
        at = start = progress.position
        losses = []
        for span in spans(
            key, problem.task, batch_size=self.schedule.batch_size, pace=pace, skip=at.step
        ):
            at = at._replace(trained=leaves_by_path(_saved(problem)))
            self.on_progress(progress._replace(position=at))
            with timed(self.seconds, "train"):
                problem, new = run_span(problem, span, rates=rates, pace=pace)
                total = _add_loss(jnp.float32(at.loss), new, span.batches.shape[1])
            losses.append((new, span.steps))
            at = at._replace(step=at.step + span.steps, loss=total)
            progress = progress._replace(steps=progress.steps + span.steps)
        with timed(self.seconds, "train"):
            if not is_finite((at.loss, problem.variables)):
                each = np.concatenate([np.asarray(part)[:steps] for part, steps in losses])
                raise _not_finite(each, start, task=progress.tasks)
        return problem, progress, float(at.loss) / problem.task.size

    def _start(self, progress: Progress, task: Task) -> tuple[Problem, Read]:
        """A problem with a fresh optimizer, and the way back from it."""
        with timed(self.seconds, "train"):
            plan, variables = progress.state.plan, Variables(progress.params, progress.state.extra)
            problem = start_problem(self.method.step, task, plan, variables, self.schedule.descent)
            if not self.fast:
                return problem, read_problem
            return speed_up(problem, batch_size=self.schedule.batch_size)


def _saved(problem: Problem) -> dict[str, PyTree]:
    """The frames too, because another machine may find other bases for the same spaces."""
    return {"carry": problem.carry, "frames": problem.frames}


def _resumed(problem: Problem, at: Position) -> tuple[Problem, Position]:
    if at.trained is None:
        return problem, at
    fresh = _saved(problem)
    if jax.tree.map(np.shape, leaves_by_path(fresh)) == jax.tree.map(np.shape, at.trained):
        saved = replace_leaves(fresh, at.trained)
        problem = problem.with_carry(saved["carry"]).replace(frames=saved["frames"])
        return with_fresh_features(problem), at
    warnings.warn(
        "The checkpoint's steps were taken in other coordinates, as by another version of jaxcl. "
        "Its finished tasks are kept, and the stage that it was in starts again.",
        stacklevel=1,
    )
    return problem, Position(at.stage)


@jax.jit
def _add_loss(total: Array, losses: Array, batch_size: int) -> Array:
    return total + batch_size * losses.sum()


def _not_finite(losses: np.ndarray, start: Position, *, task: int) -> FloatingPointError:
    what, step = "The weights stopped being finite", len(losses)
    if (bad := np.flatnonzero(~np.isfinite(losses))).size:
        what, step = f"The loss became {losses[bad[0]]}", bad[0] + 1
    return FloatingPointError(
        f"{what} at step {start.step + step} in epoch {start.epoch + 1} of task {task + 1}. "
        "Try a lower learning rate."
    )
