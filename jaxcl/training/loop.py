"""Learns a sequence of tasks with any method."""

from collections.abc import Callable, Sequence

from jax import Array

from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods.base import Method, Task
from jaxcl.training.checkpoints.folder import Checkpoints
from jaxcl.training.evaluation import Metric
from jaxcl.training.progress import Event, Outcome, Progress, TaskEnd
from jaxcl.training.schedule import Schedule
from jaxcl.training.stages import Trainer
from jaxcl.training.stopwatch import Stopwatch
from jaxcl.training.task_data import TaskData, check_task, join_tasks, move_to_device
from jaxcl.training.task_id import as_scored, check_task_id


def learn_tasks(
    key: Array,
    method: Method,
    params: PyTree,
    tasks: Sequence[Callable[[], TaskData]],
    *,
    schedule: Schedule,
    metric: Metric | None = None,
    allow_task_id: bool | None = None,
    fast: bool = True,
    on_progress: Callable[[Event], None] = lambda event: None,
    checkpoints: Checkpoints | None = None,
    max_device_bytes: int | None = None,
) -> Outcome:
    """Trains on tasks in turn, and after each evaluates all tasks so far.

    Under `jax.set_mesh` with an Auto axis named "data", the mesh's devices share each batch.

    Args:
        key: The source of all randomness.
        method: The continual-learning method.
        params: The initial parameters.
        tasks: One function per task that makes its data. Each is called once, when its turn
            comes, and the training examples are dropped when the task is done.
        schedule: How each task is trained.
        metric: `metric(outputs, labels)` scores a task in place of the accuracy. It is given all
            evaluation examples at once as NumPy arrays, and returns a number or one per example.
        allow_task_id: Whether scoring may know each example's task. By default it may, unless the
            tasks' `needs_task_id` is False. Where it may not, a model that uses its batch's
            statistics is refused too, since a test batch holds one task.
        fast: Whether to take the fast path where there is one. Results agree to rounding.
        on_progress: Called with an `EpochEnd` after every epoch, and a `TaskEnd` after every task.
        checkpoints: From `open_checkpoints`. The run resumes from the newest, and adds to them.
        max_device_bytes: The most data to hold on the device, by default a quarter of its memory.
            A larger task stays on the host and is streamed.

    Raises:
        InputError: If a task's labels or values are unusable, or a task id is needed but not
            allowed.
        NotFiniteError: If the loss or the weights stop being finite.
    """
    if not tasks:
        raise InputError("There are no tasks to learn.")
    progress = (checkpoints and checkpoints.newest) or Progress(params)
    if progress.tasks + (progress.position is not None) > len(tasks):
        raise InputError(f"The checkpoint is beyond the last of these {len(tasks)} tasks.")

    stopwatch = Stopwatch(progress.seconds)
    trainer = Trainer(method, schedule, fast, stopwatch, on_progress, checkpoints, metric)
    seen: list[Task] = []

    def knows_task(*, tests_batches: bool) -> bool:
        tested = progress.params if tests_batches and len(tasks) > 1 else None
        return check_task_id(method, seen, params=tested, allow=allow_task_id)

    for together in [tasks] if method.is_joint else [[make] for make in tasks]:
        with stopwatch.phase("data"):
            parts, first = [TaskData(*make_data()) for make_data in together], len(seen)
            # They are not copied to the device, so that tasks can share their examples.
            seen += [part.evaluation for part in parts]
            if len(seen) <= progress.tasks:
                continue
            for index, part in enumerate(parts, start=first):
                check_task(progress.params, part, index=index, has_metric=metric is not None)
            knows_task(tests_batches=not first)  # Refuse before training.
            data = move_to_device(join_tasks(parts), limit=max_device_bytes)
            del parts, part
        progress = trainer.learn(key, progress, data)._replace(tasks=len(seen))
        del data
        with stopwatch.phase("evaluate"):
            row = [
                trainer.score(key, progress, task, index=index, is_new=index >= first)
                for index, task in enumerate(as_scored(seen))
            ]
        progress = progress._replace(accuracy=(*progress.accuracy, row))
        on_progress(TaskEnd(first, progress.steps, list(row), stopwatch.read()["total"]))
        trainer.offer_checkpoint(progress)
    return Outcome(
        progress.params,
        progress.state,
        list(progress.accuracy),
        progress.steps,
        stopwatch.read(),
        # Initial weights of zero can hide what the trained ones show.
        needs_task_id=knows_task(tests_batches=True),
        metric=_name_of(metric),
    )


def _name_of(metric: Metric | None) -> str:
    if metric is None:
        return "accuracy"
    # "accuracy" stands for jaxcl's own, which a report shows as a percentage.
    name = getattr(getattr(metric, "func", metric), "__name__", "<lambda>")
    return {"<lambda>": "metric", "accuracy": "own accuracy"}.get(name, name)
