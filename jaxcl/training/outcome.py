"""The result of `learn_tasks`."""

from typing import Any, NamedTuple, Self

import jax

from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import MethodState


class _Fields(NamedTuple):
    params: PyTree
    state: MethodState
    accuracy: list[list[float]]
    steps: int
    seconds: dict[str, float]


class Outcome(_Fields):
    """The result of `learn_tasks`. It is a named tuple of the first five attributes.

    Attributes:
        params: The shared parameters. `method.task_params(state, params, i)` gives task i's.
        state: The method's state.
        accuracy: Row i lists the accuracy in percent, or the metric, on tasks 0..i after task i. A
            joint method has one row, of all tasks.
        steps: The number of optimizer steps.
        seconds: The time for "train", "boundary", "evaluate", "compile" and so on, and the "total".
        needs_task_id: Whether examples were scored with knowledge of their task: by the method, or
            by a model that differs between tasks or uses its batch's statistics.
        metric: The name of what `accuracy` holds.
    """

    needs_task_id: bool = False
    metric: str = "accuracy"

    def __new__(
        cls,
        params: PyTree,
        state: MethodState,
        accuracy: list[list[float]],
        steps: int,
        seconds: dict[str, float],
        needs_task_id: bool = False,
        metric: str = "accuracy",
    ) -> Self:
        """Keeps the last two values beside the tuple, so that it unpacks into five."""
        outcome = super().__new__(cls, params, state, accuracy, steps, seconds)
        outcome.needs_task_id, outcome.metric = needs_task_id, metric
        return outcome

    def _replace(self, /, **changes: Any) -> Self:
        return type(self)(**{**self._asdict(), **vars(self), **changes})

    __replace__ = _replace


# JAX would rebuild a plain named tuple from its fields alone, and so lose the other attributes.
jax.tree_util.register_pytree_with_keys(
    Outcome,
    lambda outcome: (
        [(jax.tree_util.GetAttrKey(name), value) for name, value in outcome._asdict().items()],
        (outcome.needs_task_id, outcome.metric),
    ),
    lambda attributes, fields: Outcome(*(*fields, *attributes)),
)
