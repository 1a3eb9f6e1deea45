"""Learns a sequence of tasks with any method."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcl._utils.devices import device_count, replicated
from jaxcl._utils.memory import device_memory
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, MethodState, Task
from jaxcl.training.checkpoints.folder import Checkpoints
from jaxcl.training.evaluation import evaluate
from jaxcl.training.progress import Progress, TaskData
from jaxcl.training.schedule import Schedule
from jaxcl.training.stages import Trainer
from jaxcl.training.stopwatch import Stopwatch


class Outcome(NamedTuple):
    """The result of `learn_tasks`.

    Attributes:
        params: The shared parameters. `method.task_params(state, params, i)` gives task i's.
        state: The method's state.
        accuracy: Row i lists the accuracy, in percent, on tasks 0..i after task i. A joint
            method has one row, of all tasks.
        steps: The number of optimizer steps.
        seconds: The time for "train", "boundary", "evaluate", "compile" and so on, and the "total".
    """

    params: PyTree
    state: MethodState
    accuracy: list[list[float]]
    steps: int
    seconds: dict[str, float]


def place(data: TaskData, *, limit: int | None = None) -> TaskData:
    """Moves a task's data to every device if it fits, and else to the host."""
    nbytes = sum(part.nbytes for part in filter(None, data))
    if nbytes > (device_memory() // 4 if limit is None else limit):
        return jax.device_get(data)
    return jax.block_until_ready(jax.device_put(data) if device_count() == 1 else _copied(data))


_copied = jax.jit(replicated)


def _joined(parts: Sequence[TaskData]) -> TaskData:
    """Joins the training and validation examples of several tasks into one task."""
    if len(parts) == 1:
        return parts[0]
    examples = [(part.train, part.validation) for part in parts]
    forms = [jax.tree.map(lambda array: array.shape[1:], pair) for pair in examples]
    if any(form != forms[0] for form in forms):
        raise ValueError(
            "Tasks that are learnt together need inputs of one shape, and one apply_fn, which "
            "reads any task's index from its inputs."
        )
    train, validation = jax.tree.map(lambda *arrays: np.concatenate(arrays), *examples)
    return TaskData(train, parts[0].evaluation, validation)


def learn_tasks(
    key: Array,
    method: Method,
    params: PyTree,
    tasks: Sequence[Callable[[], TaskData]],
    *,
    schedule: Schedule,
    fast: bool = True,
    on_epoch: Callable[[int, float], None] = lambda task, loss: None,
    checkpoints: Checkpoints | None = None,
    max_device_bytes: int | None = None,
) -> Outcome:
    """Trains on classification tasks in turn, and after each evaluates all tasks so far.

    Under `jax.set_mesh` with an Auto axis named "data", its devices share each batch.

    Args:
        key: The source of all randomness.
        method: The continual-learning method.
        params: The initial parameters.
        tasks: One function per task that makes its data. Each is called once, when its turn
            comes, and the training examples are dropped when the task is done.
        schedule: How each task is trained.
        fast: Whether to take the fast path where there is one. Results agree to rounding.
        on_epoch: Called after every epoch with the task's index and the mean training loss.
        checkpoints: From `open_checkpoints`. The run resumes from the newest, and adds to them.
        max_device_bytes: The most data to hold on the device, by default a quarter of its memory.
            A larger task stays on the host and is streamed.

    Raises:
        FloatingPointError: If the loss or the weights stop being finite.
    """
    progress = (checkpoints and checkpoints.newest) or Progress(params)
    if progress.tasks + (progress.position is not None) > len(tasks):
        raise ValueError(f"The checkpoint is beyond the last of these {len(tasks)} tasks.")
    stopwatch = Stopwatch(progress.seconds)
    trainer = Trainer(method, schedule, fast, stopwatch, on_epoch, checkpoints)
    seen: list[Task] = []
    for together in [tasks] if method.is_joint else [[make] for make in tasks]:
        with stopwatch.phase("data"):
            parts = [TaskData(*make_data()) for make_data in together]
            # They are not copied to the device, so that tasks can share their examples.
            seen += [part.evaluation for part in parts]
            if len(seen) <= progress.tasks:
                continue
            data = place(_joined(parts), limit=max_device_bytes)
            del parts
        progress = trainer.learn(key, progress, data)._replace(tasks=len(seen))
        del data
        with stopwatch.phase("evaluate"):
            # A task's batches are the same each time, so that only forgetting moves its accuracy.
            row = [
                evaluate(
                    jax.random.fold_in(key, old),
                    method.task_params(progress.state, progress.params, old),
                    examples,
                    batch_size=schedule.evaluation_batch_size,
                )[1]
                for old, examples in enumerate(seen)
            ]
        progress = progress._replace(accuracy=(*progress.accuracy, row))
        trainer.offer_checkpoint(progress)
    accuracy = list(progress.accuracy)
    return Outcome(progress.params, progress.state, accuracy, progress.steps, stopwatch.read())
