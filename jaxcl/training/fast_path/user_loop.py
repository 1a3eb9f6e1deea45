"""The fast path, for a loop that the user writes."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.protected_spaces import Subspaces, check_subspaces
from jaxcl._utils.checks import check_count, check_type
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, MethodState, Task, Variables
from jaxcl.methods.projection.step import CONSTRAINED_STEP, Constraint
from jaxcl.training.epochs import Pace, Span, choose_pace, run_span
from jaxcl.training.fast_path.reduced_problem import speed_up
from jaxcl.training.problem import Problem, Read, start_problem
from jaxcl.training.schedule import Rates


@dataclasses.dataclass(frozen=True, repr=False)
class FastSGD:
    """A task in training, from `fast_sgd`."""

    _problem: Problem
    _read: Read
    _pace: Pace
    _state: Any

    def take_steps(
        self, key: Array, batches: Array | np.ndarray, *, learning_rate: float
    ) -> tuple[Self, Array]:
        """Takes a step for each row of `batches` (steps, batch size), which index the examples.

        Returns:
            The task after them, and their losses (steps,).
        """
        indices, size = np.asarray(batches), self._problem.task.size
        if indices.ndim != 2 or not indices.size or indices.dtype.kind not in "iu":
            raise ValueError(
                f"batches must be indices (steps, batch size), got {indices.dtype} {indices.shape}."
            )
        if not 0 <= indices.min() <= indices.max() < size:
            raise ValueError(f"batches must index the task's {size} examples.")
        span = Span(jax.random.split(key, len(indices)), jnp.asarray(indices), len(indices))
        rates = Rates(learning_rate, learning_rate, learning_rate)
        problem, losses = run_span(self._problem, span, rates=rates, pace=self._pace)
        return dataclasses.replace(self, _problem=problem), losses

    @property
    def params(self) -> PyTree:
        """The parameters so far."""
        return self._read(self._problem)[1].params

    @property
    def state(self) -> Any:
        """The method's state so far, for its `after_task`; or the subspaces, as they were."""
        if not isinstance(self._state, MethodState):
            return self._state
        plan, variables = self._read(self._problem)
        return self._state.replace(plan=plan, extra=variables.extra)


def fast_sgd(
    params: PyTree,
    task: Task,
    state: Subspaces | MethodState,
    *,
    batch_size: int,
    method: Method | None = None,
) -> FastSGD:
    """Prepares a task for steps that equal those of the optax chain under SGD, and cost less.

    Args:
        params: The parameters to start from.
        task: The model, its loss and its examples.
        state: Subspaces, for `optax.chain(project_gradients(state), optax.sgd(rate))`; or the state
            of `method`, after its `before_task`.
        batch_size: The usual size of a batch, which decides the layers that take the fast path.
        method: The method, if `state` is one's.
    """
    check_count("batch_size", batch_size)
    if method is None:
        check_subspaces("Without a method, state", state)
        assert isinstance(state, Subspaces)
        rule, plan, extra = CONSTRAINED_STEP, Constraint(state) if state.task_count else None, {}
    else:
        check_type("With a method, state", state, MethodState, "its before_task")
        assert isinstance(state, MethodState)
        rule, plan, extra = method.step, state.plan, state.extra
    problem = start_problem(rule, task, plan, Variables(params, extra))
    problem, read = speed_up(problem, batch_size=batch_size)
    return FastSGD(problem, read, choose_pace(problem, batch_size=batch_size), state)
