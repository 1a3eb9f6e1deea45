"""The state and hooks that all replay methods share.

A stored example is scored with the current task's `apply_fn`. All tasks therefore need the same
`apply_fn`, which reads the task's index from its inputs.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._utils.checks import check_count
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError
from jaxcl.methods.base import Method, MethodState, Report, Step, StepRule, Task
from jaxcl.methods.replay.buffer import Buffer

# This many stored examples are scored to notice a change of `apply_fn`.
_CHECKED_EXAMPLES = 32


class Replay(struct.PyTreeNode):
    """The plan of a replay method.

    Attributes:
        buffer: The stored examples.
        offered: (), the number of examples that a reservoir has seen.
        finished: The number of finished tasks.
    """

    buffer: Buffer
    offered: Array
    finished: int = struct.field(pytree_node=False, default=0)


def replay_key(step: Step) -> Array:
    """Returns a key that is independent of those that the step's own loss uses."""
    return jax.random.split(step.key, 3)[2]


@jax.jit
def _newest_loss(plan: Replay, params: PyTree, like: Task) -> Array:
    """Computes the loss of some stored examples of the newest task that has any."""
    among = plan.buffer.owners == jnp.max(plan.buffer.owners)
    return plan.buffer.draw(jax.random.key(0), like, _CHECKED_EXAMPLES, among=among).loss(params)


def replay_method(step: StepRule, *, capacity: int) -> Method:
    """Builds a method whose steps have a buffer of `capacity` examples in their plan.

    Its memory is the loss of some stored examples, which shows whether `apply_fn` has changed.
    """
    check_count("capacity", capacity)

    def init(params: PyTree, task: Task) -> MethodState:
        return MethodState(plan=Replay(Buffer.empty(task, capacity), jnp.int32(0)))

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        example = task.take(np.arange(1))
        state = state.replace(plan=state.plan.replace(buffer=state.plan.buffer.admitting(example)))
        if state.memory is not None:
            loss = _newest_loss(state.plan, params, example)
            if not np.isclose(loss, state.memory, rtol=0.01, atol=1e-4):
                raise InputError(
                    f"The stored examples had a loss of {state.memory:.3g} under their own task's "
                    f"apply_fn, and have {loss:.3g} under this one's. Replay protects nothing "
                    "unless all tasks share an apply_fn that reads the task from its inputs."
                )
        return state

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        plan = state.plan.replace(finished=state.plan.finished + 1)
        return MethodState(float(_newest_loss(plan, params, task.take(np.arange(1)))), plan)

    return Method(
        init=init,
        before_task=before_task,
        step=step,
        after_task=after_task,
        report=lambda state: Report(0, state.plan.buffer.nbytes, {}),
        records=(Replay, Buffer),
    )
