"""The interface of a method: a named tuple of pure functions, like an optax transformation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxcl._tracing.model import ApplyFn
from jaxcl._utils.eager import is_traced
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves, tree_nbytes
from jaxcl._utils.shuffling import permutation
from jaxcl.errors import InputError

LossFn = Callable[[PyTree, Array], Array]
TrainFn = Callable[[PyTree, PyTree, Array, bool], tuple[PyTree, Mapping[str, Array]]]


@jax.jit
def _take(arrays: PyTree, indices: Array) -> PyTree:
    return jax.tree.map(lambda array: array[indices], arrays)


def _is_in_host_memory(arrays: PyTree) -> bool:
    """Returns whether NumPy can read the arrays without a copy."""
    is_local = jax.default_backend() == "cpu" and jax.device_count() == 1 and not is_traced(arrays)
    return all(
        isinstance(array, np.ndarray) or (is_local and isinstance(array.dtype, np.dtype))
        for array in jax.tree.leaves(arrays)
    )


class Task(struct.PyTreeNode):
    """The model, loss and examples of one task. A method sees no other task's data.

    Attributes:
        apply_fn: `apply_fn(params, inputs)` gives this task's outputs. It must be pure: compiled
            code is reused for as long as the same function is passed.
        loss_fn: `loss_fn(outputs, labels)` gives the mean loss of a batch.
        inputs: Training inputs, with examples on the first axis.
        labels: Their labels.
        train_fn: The model in training mode, if that differs. `train_fn(params, inputs, key,
            frozen)` gives the outputs and {path: new value} for the running statistics among the
            parameters. If `frozen`, it must normalise by those statistics and return none.
        augment: `augment(key, inputs)` changes a training batch at random.
    """

    apply_fn: ApplyFn = struct.field(pytree_node=False)
    loss_fn: LossFn = struct.field(pytree_node=False)
    inputs: PyTree
    labels: Array
    train_fn: TrainFn | None = struct.field(pytree_node=False, default=None)
    augment: Callable[[Array, PyTree], PyTree] | None = struct.field(
        pytree_node=False, default=None
    )

    @property
    def needs_task_id(self) -> bool | None:
        """The attribute of this name that `apply_fn` may have.

        True says that the model reads the task from its inputs. False says that there is no task
        id, as in class-incremental learning, so the newest task's `apply_fn` scores all tasks.
        """
        return getattr(self.apply_fn, "needs_task_id", None)

    @property
    def is_per_example(self) -> bool:
        """Whether `apply_fn` declares that its outputs do not depend on the rest of a batch."""
        return getattr(self.apply_fn, "is_per_example", False)

    @property
    def size(self) -> int:
        """The number of examples."""
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        """The size of the inputs and labels in bytes."""
        return tree_nbytes(self)

    @property
    def is_on_host(self) -> bool:
        """Whether the examples are NumPy arrays, which may be too large for the device."""
        return all(isinstance(array, np.ndarray) for array in jax.tree.leaves(self))

    def take(self, indices: Array | np.ndarray) -> "Task":
        """Returns the task with only the examples at `indices`. No others leave the host."""
        if (lengths := {len(array) for array in jax.tree.leaves(self)}) != {self.size}:
            raise InputError(f"A task's inputs and labels differ in length: {sorted(lengths)}.")
        if _is_in_host_memory(self) and not is_traced(indices):
            rows = np.asarray(indices)  # NumPy compiles nothing for a task of a new size.
            return jax.tree.map(lambda array: jax.device_put(np.asarray(array)[rows]), self)
        inputs, labels = _take((self.inputs, self.labels), indices)
        return self.replace(inputs=inputs, labels=labels)

    def batches(self, key: Array, size: int) -> Iterator[tuple[Array, "Task"]]:
        """Yields a random key and a batch, as a small task, for one shuffled pass over the data."""
        order = permutation(key, self.size)
        for start in range(0, self.size, size):
            yield jax.random.fold_in(key, start), self.take(order[start : start + size])

    def augmented(self, key: Array) -> "Task":
        """Returns the task with its inputs augmented."""
        return self.replace(inputs=self.augment(key, self.inputs)) if self.augment else self

    def training_loss(
        self, params: PyTree, key: Array, *, frozen: bool = False
    ) -> tuple[Array, Mapping[str, Array]]:
        """Returns the mean loss in training mode, and the new running statistics."""
        augment_key, model_key = jax.random.split(key)
        batch = self.augmented(augment_key)
        if self.train_fn is None:
            return batch.loss(params), {}
        outputs, statistics = self.train_fn(params, batch.inputs, model_key, frozen)
        return self.loss_fn(outputs, self.labels), statistics

    def statistics_paths(self, params: PyTree) -> list[str]:
        """Returns the paths of the running statistics among the parameters."""
        if self.train_fn is None:
            return []
        return list(jax.eval_shape(Task.training_loss, self, params, jax.random.key(0))[1])

    def loss(self, params: PyTree) -> Array:
        """Returns the mean loss on all the examples, in evaluation mode."""
        return self.loss_fn(self.apply_fn(params, self.inputs), self.labels)


class Variables(NamedTuple):
    """The trainable arrays of a step: the model's parameters, and those that the method adds."""

    params: PyTree
    extra: PyTree


class Step(NamedTuple):
    """One training step's random key, and its batch as a small task."""

    key: Array
    batch: Task


class MethodState(struct.PyTreeNode):
    """The state that a method carries from step to step and from task to task.

    Attributes:
        memory: What the method keeps between tasks. Steps do not see it, so it may grow freely.
        plan: The constants that the current task's steps read, such as the protected subspaces.
            A step is compiled again when their shapes change.
        extra: The current task's extra trainable leaves, such as scaling matrices.
    """

    memory: PyTree = None
    plan: PyTree = None
    extra: PyTree = None


class StepRule(NamedTuple):
    """The functions through which a method changes a training step. By default none does.

    Attributes:
        before_step: `(plan, variables, step) -> (plan, step)`, for state that changes with every
            step, and for replay, which adds to the batch.
        effective_params: `(plan, variables) -> params`, the parameters at which the loss is taken.
        penalty: `(plan, variables, step) -> scalar`, added to the loss.
        optimizer: Wraps the user's optimizer into a transformation of `Variables`. Its `update`
            is given `plan=` and `step=`, so that it never holds a plan that is out of date, and
            the batch's loss as `value=`.
        freezes_statistics: `plan -> bool`, whether running statistics must stay as they are.
    """

    before_step: Callable[[PyTree, Variables, Step], tuple[PyTree, Step]] = (
        lambda plan, variables, step: (plan, step)
    )
    effective_params: Callable[[PyTree, Variables], PyTree] = lambda plan, variables: (
        variables.params
    )
    penalty: Callable[[PyTree, Variables, Step], Array | float] = lambda plan, variables, step: 0.0
    optimizer: Callable[[optax.GradientTransformation], optax.GradientTransformationExtraArgs] = (
        optax.with_extra_args_support
    )
    freezes_statistics: Callable[[PyTree], bool] = lambda plan: False

    def take_step(
        self,
        optimizer: optax.GradientTransformation,
        plan: PyTree,
        variables: Variables,
        opt_state: optax.OptState,
        step: Step,
    ) -> tuple[PyTree, Variables, optax.OptState, Array]:
        """Takes one training step, with an `opt_state` from `self.optimizer(optimizer).init`.

        Returns:
            The new plan, variables and optimizer state, and the batch's loss without the penalty.
        """
        plan, step = self.before_step(plan, variables, step)
        frozen = self.freezes_statistics(plan)

        def objective(variables: Variables) -> tuple[Array, Any]:
            loss, statistics = step.batch.training_loss(
                self.effective_params(plan, variables), step.key, frozen=frozen
            )
            return loss + self.penalty(plan, variables, step), (loss, statistics)

        gradients, (loss, statistics) = jax.grad(objective, has_aux=True)(variables)
        updates, opt_state = self.optimizer(optimizer).update(
            gradients, opt_state, variables, plan=plan, step=step, value=loss
        )
        if frozen:  # The model reads them then, so an optimizer would train them like weights.
            leaves = leaves_by_path(variables.params)
            statistics = {p: leaves[p] for p in step.batch.statistics_paths(variables.params)}
        variables = optax.apply_updates(variables, updates)
        if statistics:
            variables = variables._replace(params=replace_leaves(variables.params, statistics))
        return plan, variables, opt_state, loss


class FastPathRule(StepRule):
    """Declares that a rule is the projected step of `projection/step.py`, which has a fast path.

    A changed copy is a plain `StepRule` again, so the fast path cannot skip what a user adds.
    """

    def _replace(self, **changes: Any) -> StepRule:  # type: ignore[override]
        return StepRule(*self)._replace(**changes)

    __replace__ = _replace


class Report(NamedTuple):
    """A method's memory use after its last task, not counting padding, and its diagnostics.

    Attributes:
        predict_bytes: The bytes that are needed beside the network to predict for all tasks.
        learn_bytes: The further bytes that are kept to learn more tasks.
        diagnostics: Anything else worth knowing, as JSON data.
    """

    predict_bytes: int
    learn_bytes: int
    diagnostics: Mapping[str, Any]


# (key, state, params, task) -> state. Hooks run between compiled steps, and may change shapes.
Hook = Callable[[Array, MethodState, PyTree, Task], MethodState]


def _unchanged(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
    return state


def finished_task(records: Sequence[Any], index: int) -> Any:
    """Returns the record of a finished task, and raises if there is no such task."""
    if not 0 <= index < len(records):
        raise InputError(f"There is no task {index}: {len(records)} have been finished.")
    return records[index]


class Method(NamedTuple):
    """A continual-learning method, as hooks around training. The defaults are plain fine-tuning.

    Attributes:
        init: `(params, task) -> state`, given the first task. Raises if the options do not suit
            the model.
        before_task: Prepares the plan and the extra leaves.
        later_stages: One hook for each further stage. After each the task is trained again,
            and after the last comes `after_stages`.
        step: How the method changes each training step.
        after_epoch: May revise the plan. If it returns a new state, the optimizer starts afresh.
        after_task: Adds the task to the memory.
        task_params: `(state, params, index) -> params`, the parameters that predict for a task.
        needs_task_id: Whether `task_params` depends on the index.
        is_joint: Whether the loop joins the examples of all tasks, and shows them as one task.
        report: `state -> Report`, the method's memory use and diagnostics.
        records: The dataclasses and named tuples that the method's state can contain. A
            checkpoint is rebuilt from these alone, and so can run no code.
        start_params: `(state, params) -> params`, the parameters from which a stage trains, once
            its hook has run. AdNS starts from a head that `before_task` has trained.
        after_stages: `(key, state, params, task) -> (state, params)`, between the last stage and
            `after_task`. With `merge=True` it takes back a part of that stage's change.
    """

    init: Callable[[PyTree, Task], MethodState] = lambda params, task: MethodState()
    before_task: Hook = _unchanged
    later_stages: tuple[Hook, ...] = ()
    step: StepRule = StepRule()
    after_epoch: Hook = _unchanged
    after_task: Hook = _unchanged
    task_params: Callable[[MethodState, PyTree, int], PyTree] = lambda state, params, index: params
    needs_task_id: bool = False
    is_joint: bool = False
    report: Callable[[MethodState], Report] = lambda state: Report(0, 0, {})
    records: tuple[type, ...] = ()
    start_params: Callable[[MethodState, PyTree], PyTree] = lambda state, params: params
    after_stages: Callable[[Array, MethodState, PyTree, Task], tuple[MethodState, PyTree]] = (
        lambda key, state, params, task: (state, params)
    )
