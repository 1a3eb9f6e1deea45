"""Loads a finished run as a model that predicts, and that learns further tasks."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxcl._data.dataset import Examples
from jaxcl._data.forms import Form, convert_inputs
from jaxcl._data.image_files import read_images
from jaxcl._data.labels import Label, class_indices, find_classes, read_labels
from jaxcl._protection.extension.carrying import grow_tables
from jaxcl._scenarios.holdout import split_rows, validation_size
from jaxcl._scenarios.permuted import Permuted
from jaxcl._scenarios.scenario import Scenario, run_keys
from jaxcl._scenarios.shared_head import SharedHead
from jaxcl._scenarios.split import Split
from jaxcl._scenarios.task_free import classes_differ, competing_logits, task_logits
from jaxcl._utils.checks import check_count
from jaxcl._utils.files import local_path
from jaxcl._utils.pytrees import PyTree, within
from jaxcl.errors import InputError, JaxclWarning
from jaxcl.methods import Method, MethodState
from jaxcl.runs.execution import CHECKPOINTS, warn_if_near_chance
from jaxcl.runs.factories import Factory
from jaxcl.runs.identity import MIN_STEPS, completed, schedule_of, settings_of
from jaxcl.runs.jax_settings import (
    DEFAULT_JAX_SETTINGS,
    current_jax_settings,
    under_jax_settings,
)
from jaxcl.runs.preparation import bind_network, build_method
from jaxcl.runs.results import FILE_NAME
from jaxcl.runs.settings import from_json
from jaxcl.runs.stored_scenario import notes_of, restore_scenario
from jaxcl.training.checkpoints.folder import (
    list_checkpoints,
    locked,
    read_newest,
    restore_progress,
    write_progress,
)
from jaxcl.training.progress import Progress
from jaxcl.training.stages import Trainer
from jaxcl.training.task_data import TaskData, check_task, move_to_device


def _as_trained(identity: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Restores the JAX settings of a run, on which its tasks' permutations depend."""
    return under_jax_settings(identity.get("jax_settings", DEFAULT_JAX_SETTINGS))


def _as_inputs(inputs: Any, form: Form) -> np.ndarray:
    if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], str | Path):
        if len(form.shape) == 1:
            raise InputError("This model was trained on feature vectors, and cannot read files.")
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
    def _protocol(self) -> dict[str, Any]:
        return from_json(self._identity["config"]["protocol"])

    @property
    def classes(self) -> tuple[tuple[Label, ...], ...]:
        """For each task, the class label of each of its logits."""
        last, is_shared = self.task_count - 1, isinstance(self._scenario, SharedHead)
        return tuple(self._scenario.spec(last if is_shared else t).classes for t in range(last + 1))

    @property
    def all_classes(self) -> tuple[Label, ...]:
        """The class label of each logit when no task is given. Labels of equal text are one."""
        return tuple({str(label): label for own in self.classes for label in own}.values())

    @property
    def uses_task(self) -> bool:
        """Whether `task` makes a difference to `logits` and `predict`."""
        return self.method.needs_task_id or not isinstance(self._scenario, SharedHead)

    @property
    def needs_task(self) -> bool:
        """Whether `logits` and `predict` cannot do with `task=None`."""
        if not self.uses_task:
            return False
        forms = {self._scenario.spec(task).form for task in range(self.task_count)}
        return len(forms) > 1 or not classes_differ(self._scenario, self.task_count)

    def logits(self, inputs: Any, *, task: int | None) -> np.ndarray:
        """Returns the logits for the inputs, with the shape (n, classes).

        Args:
            inputs: Examples in any form that `make_dataset` takes, or a list of image files. They
                are resized, normalised and permuted as the task's training examples were.
            task: The task's index, or None to let `all_classes` compete.
        """
        if task is None and self.needs_task:
            raise InputError(f"This model must be told the task, from 0 to {self.task_count - 1}.")
        if task is not None:
            check_count("task", task, minimum=0)
            if task >= self.task_count:
                raise InputError(f"There is no task {task}, only 0 to {self.task_count - 1}.")
        elif not (isinstance(self._scenario, Split) or self.method.needs_task_id):
            task = 0  # All tasks have the same model.
        inputs = _as_inputs(inputs, self._scenario.spec(task or 0).form)
        size = schedule_of(self._protocol).evaluation_batch_size
        if self._identity["test_statistics"] == "batch" and len(inputs) < min(size, 64):
            raise InputError(
                f"This network normalises by its batch, so give it at least {min(size, 64)} "
                f"examples at once, not {len(inputs)}. Add any others of all its classes."
            )
        scenario, count = self._scenario, self.task_count
        params_of = functools.partial(self.method.task_params, self.state, self.params)
        with _as_trained(self._identity):
            if task is not None:
                own = task_logits(scenario, params_of(task), inputs, task=task, batch_size=size)
                return own[:, : len(self.classes[task])]
            logits = competing_logits(scenario, params_of, inputs, tasks=count, batch_size=size)
        # A class that several heads have learnt gets the sum of their probabilities.
        owns = (scenario.spec(index).classes[scenario.own_logits(index)] for index in range(count))
        names = np.array(sum(owns, ()), str)
        columns = (logits[:, names == str(label)] for label in self.all_classes)
        return np.stack([np.logaddexp.reduce(each, axis=1) for each in columns], axis=1)

    def predict(self, inputs: Any, *, task: int | None) -> np.ndarray:
        """Returns each example's predicted label, as written in the training data. See `logits`."""
        best = self.logits(inputs, task=task).argmax(axis=1)
        return np.array(self.all_classes if task is None else self.classes[task])[best]

    def learn(self, inputs: Any, labels: Any, *, epochs: int | None = None) -> Self:
        """Returns a model that has learnt one more task, and warns if that ends near chance.

        Args:
            inputs: The new task's examples, as in `logits`.
            labels: Their labels, as in `make_dataset`. With a head for each task, any two or more
                classes; with a shared head, earlier classes and as many new ones as it has spare
                outputs.
            epochs: The most epochs. By default the run's, or a multiple that makes 300 steps.
        """
        if self.method.is_joint:
            raise InputError(
                f"{self._identity['method']} cannot learn without the old tasks' data."
            )
        index, seed = self.task_count, self._identity["seed"]
        protocol = self._protocol | ({} if epochs is None else {"epochs": epochs})
        schedule, share = schedule_of(protocol), protocol.get("validation_share", 0.0)
        schedule = dataclasses.replace(schedule, min_steps=MIN_STEPS if epochs is None else 0)
        inputs = _as_inputs(inputs, self._scenario.spec(0).form)
        labels = read_labels("labels", labels, count=len(inputs), known=sum(self.classes, ()))
        scenario = self._scenario.with_task(index, find_classes(labels))
        labels = class_indices("The new task", labels, scenario.spec(index).classes)

        order = np.random.default_rng([seed, index]).permutation(len(labels))
        if schedule.multiple(len(order)) > 1:  # So few held-out examples would stop it by chance.
            schedule = dataclasses.replace(schedule, patience=0)
        size = validation_size(share, len(order)) if schedule.patience else 0
        held, rows = split_rows(order, labels, held_out=size, name="The new task")
        examples, trainer = Examples(inputs, labels), Trainer(self.method, schedule)
        with _as_trained(self._identity):
            train = scenario.task(index, examples.take(rows))
            validation = scenario.task(index, examples.take(held)) if size else None
            keys, train_key = run_keys(seed)
            params = jax.tree.map(within, scenario.init(keys.init), self.params)
            progress = Progress(params, grow_tables(self.state, params), tasks=index)
            data = TaskData(train, scenario.evaluation_task(index, examples), validation)
            check_task(params, data, index=index)
            progress = trainer.learn(train_key, progress, move_to_device(data))
            accuracy = trainer.score(train_key, progress, data.evaluation, index=index, is_new=True)
        warn_if_near_chance(accuracy, data.evaluation, scenario.spec(index), index=index)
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
                "notes": notes_of(self._identity, self._scenario, tasks=self.task_count),
            }
            progress = Progress(self.params, self.state, self.task_count)
            write_progress(folder / CHECKPOINTS, progress, self.method, about)


def _own_part(identity: Mapping[str, Any], part: str, function: Any) -> Factory | None:
    """Pairs the name of a run's own method or network with the function that the caller gave."""
    if (checksum := identity.get("code_checksum", {}).get(part)) is None:
        if function is not None:
            raise InputError(f"This run has one of jaxcl's own {part}s, so leave out {part}.")
        return None
    if function is None:
        raise InputError(
            f"This run has the {part} {identity[part]}, which loading does not import. If you "
            f"trust that code, give it as --{part} (in Python, {part}=)."
        )
    if (factory := Factory(identity[part], function)).checksum != checksum:
        JaxclWarning.emit(f"The code of {factory.name} has changed since this run.")
    return factory


def load(
    workdir: str | os.PathLike[str],
    *,
    method: Callable[..., Method] | None = None,
    network: Callable[..., Any] | None = None,
) -> TrainedModel:
    """Loads the folder of a `jaxcl run`, or of `TrainedModel.save`. It imports nothing.

    An unfinished run gives the model after its last finished task, with a warning.

    Args:
        workdir: The folder.
        method: The factory of your own method, if the run had one. It gets the run's options.
        network: Likewise, the factory of your own network.

    Raises:
        FileNotFoundError: If no task has been finished there.
        InputError: If the checkpoints are damaged or have a newer format, or a factory is missing.
    """
    folder = local_path("workdir", workdir).expanduser() / CHECKPOINTS
    if not (paths := list_checkpoints(folder, task_ends_only=True)):
        inner = next(folder.parent.glob(f"*/{CHECKPOINTS}"), None)
        advice = f" Name one run's folder, such as {inner.parent}." if inner else ""
        raise FileNotFoundError(f"{folder} has no checkpoint of a finished task.{advice}")
    _, stored = read_newest(paths)
    notes = stored.about["notes"]
    if not (isinstance(notes, Mapping) and {"identity", "scenario"} <= notes.keys()):
        raise InputError(f"{folder} was not written by `jaxcl run`, and does not hold its network.")
    config = from_json((identity := completed(notes["identity"]))["config"])
    own_method = _own_part(identity, "method", method)
    factory = bind_network(_own_part(identity, "network", network), config)
    try:
        built = build_method(own_method or identity["method"], config["method"])
    except (KeyError, TypeError) as error:
        version = own_method.name if own_method else "jaxcl"
        raise InputError(f"{folder} was saved by another version of {version}: {error}") from error
    scenario, is_recorded = restore_scenario(notes, factory), "jax_settings" in identity
    is_usual = DEFAULT_JAX_SETTINGS.items() <= current_jax_settings().items()
    if isinstance(scenario, Permuted) and not (is_recorded or is_usual):
        JaxclWarning.emit(
            f"{folder} does not record JAX's random settings, on which its permutations depend. "
            "JAX's defaults are assumed, and not the present settings."
        )
    with _as_trained(identity):
        progress = restore_progress(stored, built, jax.eval_shape(scenario.init, jax.random.key(0)))
    if progress.tasks < (planned := notes.get("tasks") or config["protocol"]["tasks"]):
        JaxclWarning.emit(
            f"{folder} gives only the model after task {progress.tasks} of {planned}. To finish "
            f"it, delete any {FILE_NAME} beside it, and run its command again."
        )
    return TrainedModel(progress.params, progress.state, built, progress.tasks, identity, scenario)
