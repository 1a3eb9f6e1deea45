"""Loads a finished run as a model, to predict or to learn another task without the old data."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxcl._data.dataset import Examples
from jaxcl._data.forms import Form, convert_inputs
from jaxcl._data.image_files import read_images
from jaxcl._data.labels import Label, class_indices, find_classes, read_labels
from jaxcl._driver.preparation import CHECKPOINTS, SCENARIO_RECORDS, notes_of, settings_of
from jaxcl._driver.results import FILE_NAME
from jaxcl._protection.growth import grow_tables
from jaxcl._utils.checks import check_count
from jaxcl._utils.files import local_path
from jaxcl._utils.pytrees import PyTree, within
from jaxcl.benchmarks.scenario import Scenario
from jaxcl.benchmarks.seeding import run_keys, split_protocol
from jaxcl.benchmarks.split import validation_size
from jaxcl.methods import METHODS, Method, MethodState
from jaxcl.training.checkpoints.encoding import decode
from jaxcl.training.checkpoints.folder import (
    list_checkpoints,
    locked,
    read_newest,
    restore_progress,
    write_progress,
)
from jaxcl.training.evaluation import compute_outputs
from jaxcl.training.loop import place
from jaxcl.training.progress import Progress, TaskData
from jaxcl.training.stages import Trainer
from jaxcl.training.task_checks import check_task

__all__ = ["TrainedModel", "load"]


def _as_inputs(inputs: Any, form: Form) -> np.ndarray:
    is_files = isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], str | Path)
    if is_files:
        if len(form.shape) == 1:
            raise ValueError("This model was trained on feature vectors, and cannot read files.")
        inputs = read_images(list(map(Path, inputs)), form.shape[:2])
        form = form._replace(channels="last")
    return convert_inputs("inputs", inputs, form)


@dataclasses.dataclass(frozen=True, repr=False)
class TrainedModel:
    """A model that has learnt a sequence of tasks, as `load` returns it. Tasks count from zero.

    Attributes:
        params: The shared parameters.
        state: The method's state.
        method: The method.
        task_count: The number of tasks that have been learnt.
    """

    params: PyTree
    state: MethodState
    method: Method
    task_count: int
    _identity: Mapping[str, Any]
    _scenario: Scenario

    def __repr__(self) -> str:
        return f"<TrainedModel: {self._identity['method']}, {self.task_count} tasks>"

    @property
    def classes(self) -> tuple[tuple[Label, ...], ...]:
        """For each task, the class label of each of its logits."""
        return tuple(self._scenario.spec(task).classes for task in range(self.task_count))

    def logits(self, inputs: Any, *, task: int) -> np.ndarray:
        """Returns one task's logits for the inputs, with the shape (n, classes).

        Args:
            inputs: Examples in any form that `make_dataset` takes, or a list of image files. They
                are resized, normalised and permuted as the task's training examples were.
            task: The task's index.
        """
        check_count("task", task, minimum=0)
        if task >= self.task_count:
            raise ValueError(f"There is no task {task}, only 0 to {self.task_count - 1}.")
        spec = self._scenario.spec(task)
        inputs = _as_inputs(inputs, spec.form)
        schedule, _ = split_protocol(self._identity["config"]["protocol"])
        batch_size = schedule.evaluation_batch_size
        if self._identity["test_statistics"] == "batch" and len(inputs) < batch_size:
            warnings.warn(
                f"This network normalises by its batch, and is unreliable on fewer than "
                f"{batch_size} examples.",
                stacklevel=2,
            )
        examples = self._scenario.task(task, Examples(inputs, np.zeros(len(inputs), np.int32)))
        params = self.method.task_params(self.state, self.params, task)
        logits = compute_outputs(jax.random.key(0), params, examples, batch_size=batch_size)
        return logits[:, : len(spec.classes)]

    def predict(self, inputs: Any, *, task: int) -> np.ndarray:
        """Returns each example's predicted label, as written in the training data. See `logits`."""
        best = self.logits(inputs, task=task).argmax(axis=1)
        return np.array(self.classes[task])[best]

    def learn(self, inputs: Any, labels: Any, *, epochs: int | None = None) -> Self:
        """Learns one more task with the run's method and settings, and returns the new model.

        Args:
            inputs: The new task's examples, as in `logits`.
            labels: Their labels, as in `make_dataset`. With a head for each task, any two or more
                classes; with a shared head, classes of the earlier tasks.
            epochs: The largest number of epochs. The default is the run's.
        """
        if self.method.is_joint:
            raise ValueError(
                f"{self._identity['method']} cannot learn without the old tasks' data."
            )
        index, seed = self.task_count, self._identity["seed"]
        schedule, settings = split_protocol(self._identity["config"]["protocol"])
        schedule = schedule if epochs is None else dataclasses.replace(schedule, epochs=epochs)
        inputs = _as_inputs(inputs, self._scenario.spec(0).form)
        labels = read_labels("labels", labels, count=len(inputs))
        scenario = self._scenario.with_task(index, find_classes(labels))
        labels = class_indices("The new task", labels, scenario.spec(index).classes)

        order = np.random.default_rng([seed, index]).permutation(len(labels))
        size = validation_size(settings["validation_share"], len(order)) if schedule.patience else 0
        validation, train = (
            scenario.task(index, Examples(inputs, labels).take(rows)) if len(rows) else None
            for rows in np.split(order, [size])
        )
        if train is None:
            raise ValueError("The new task has too few examples to hold one out for validation.")

        keys, train_key = run_keys(seed)
        params = jax.tree.map(within, scenario.init(keys.init), self.params)
        progress = Progress(params, grow_tables(self.state, params), tasks=index)
        data = TaskData(train, train.take(np.arange(1)), validation)
        check_task(params, data, index=index)
        progress = Trainer(self.method, schedule).learn(train_key, progress, place(data))
        return dataclasses.replace(
            self,
            params=progress.params,
            state=progress.state,
            task_count=progress.tasks,
            _scenario=scenario,
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Saves the model for `load`, in a folder that holds no other run or model."""
        folder = local_path("folder", folder).expanduser()
        with locked(folder / CHECKPOINTS):
            if (folder / FILE_NAME).exists() or list_checkpoints(folder / CHECKPOINTS):
                raise FileExistsError(f"{folder} holds a run already. Choose another folder.")
            about = {
                # The extra setting keeps `jaxcl run` from mistaking this for a run to resume.
                "settings": {**settings_of(self._identity), "kind": "a saved model"},
                "notes": {**notes_of(self._identity, self._scenario), "tasks": self.task_count},
            }
            progress = Progress(self.params, self.state, self.task_count)
            write_progress(folder / CHECKPOINTS, progress, self.method, about)


def load(workdir: str | os.PathLike[str]) -> TrainedModel:
    """Loads the folder of a `jaxcl run`, or of `TrainedModel.save`.

    An unfinished run gives the model after its last finished task, with a warning.

    Raises:
        FileNotFoundError: If no task has been finished there.
        ValueError: If the checkpoints are damaged, or have a newer format.
    """
    folder = local_path("workdir", workdir).expanduser() / CHECKPOINTS
    if not (paths := list_checkpoints(folder, task_ends_only=True)):
        raise FileNotFoundError(f"{folder} has no checkpoint of a finished task.")
    _, stored = read_newest(paths)
    notes = stored.about["notes"]
    if not (isinstance(notes, Mapping) and {"identity", "scenario"} <= notes.keys()):
        raise ValueError(f"{folder} was not written by `jaxcl run`, and does not hold its network.")
    identity, scenario = notes["identity"], decode(notes["scenario"], {}, SCENARIO_RECORDS)
    try:
        method = METHODS[identity["method"]](**identity["config"]["method"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"{folder} was saved by another version of jaxcl: {error}") from error
    like = jax.eval_shape(scenario.init, jax.random.key(0))
    progress = restore_progress(stored, method, like)
    if progress.tasks < (planned := notes.get("tasks", identity["config"]["protocol"]["tasks"])):
        warnings.warn(
            f"{folder} gives only the model after task {progress.tasks} of {planned}. To finish "
            f"it, delete any {FILE_NAME} beside it, and run its command again.",
            stacklevel=2,
        )
    return TrainedModel(progress.params, progress.state, method, progress.tasks, identity, scenario)
