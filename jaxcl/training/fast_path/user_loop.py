"""Offers the fast path to a training loop that the user writes."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.projection.spaces import Subspaces, check_subspaces
from jaxcl._utils.checks import check_count, check_type
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods.base import Method, MethodState, StepRule, Task, Variables
from jaxcl.methods.projection.step import CONSTRAINED_STEP, Constraint
from jaxcl.training.epochs import Chunk, Chunking, choose_chunking, run_chunk
from jaxcl.training.fast_path.reduced_problem import speed_up
from jaxcl.training.optimizers import Rates
from jaxcl.training.problem import Problem


@dataclasses.dataclass(frozen=True, repr=False)
class FastSGD:
    """A task that is being trained on the fast path, from `fast_sgd`."""

    _problem: Problem
    _chunking: Chunking
    _state: Any

    def take_steps(
        self, key: Array, batches: Array | np.ndarray, *, learning_rate: float
    ) -> tuple[Self, Array]:
        """Takes a step for each row of `batches` (steps, batch size), which index the examples.

        Returns:
            The task after those steps, and their losses (steps,).
        """
        indices, size = np.asarray(batches), self._problem.task.size
        if indices.ndim != 2 or not indices.size or indices.dtype.kind not in "iu":
            raise InputError(
                f"batches must be indices (steps, batch size), got {indices.dtype} {indices.shape}."
            )
        if not 0 <= indices.min() <= indices.max() < size:
            raise InputError(f"batches must index the task's {size} examples.")
        chunk = Chunk(jax.random.split(key, len(indices)), jnp.asarray(indices), len(indices))
        rates = Rates(learning_rate, learning_rate, learning_rate)
        problem, losses = run_chunk(self._problem, chunk, rates=rates, chunking=self._chunking)
        return dataclasses.replace(self, _problem=problem), losses

    @property
    def params(self) -> PyTree:
        """The current parameters."""
        return self._problem.read()[1].params

    @property
    def state(self) -> Any:
        """The method's current state, for its `after_task`, or the unchanged subspaces."""
        if not isinstance(self._state, MethodState):
            return self._state
        plan, variables = self._problem.read()
        return self._state.replace(plan=plan, extra=variables.extra)


def fast_sgd(
    params: PyTree,
    task: Task,
    state: Subspaces | MethodState,
    *,
    batch_size: int,
    method: Method | None = None,
) -> FastSGD:
    """Prepares a task for projected SGD steps that equal those of the optax chain, but cost less.

    Args:
        params: The parameters to start from.
        task: The model, its loss and its examples.
        state: Subspaces, for `optax.chain(project_gradients(state), optax.sgd(rate))`; or the state
            of `method`, after its `before_task`.
        batch_size: The usual size of a batch, which decides the layers that take the fast path.
        method: The method that `state` belongs to, if any.
    """
    check_count("batch_size", batch_size)
    rule: StepRule
    if method is None:
        check_subspaces("Without a method, state", state)
        assert isinstance(state, Subspaces)
        rule, plan, extra = CONSTRAINED_STEP, Constraint(state) if state.task_count else None, {}
    else:
        check_type("With a method, state", state, MethodState, "its before_task")
        assert isinstance(state, MethodState)
        rule, plan, extra = method.step, state.plan, state.extra
    problem = Problem.start(rule, task, plan, Variables(params, extra))
    problem = speed_up(problem, batch_size=batch_size)
    return FastSGD(problem, choose_chunking(problem, batch_size=batch_size), state)
