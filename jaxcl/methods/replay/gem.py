"""Gradient Episodic Memory."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._utils.checks import check_count
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, Task
from jaxcl.methods.replay.rehearsal import Replay, loss_and_gradient, surgery_method
from jaxcl.transforms.references import project_to_cone


def gem(*, capacity: int = 1000, batch_size: int = 256, margin: float = 0.5) -> Method:
    """Turns each gradient until it raises the loss of no old task's stored examples.

    From Lopez-Paz and Ranzato, "Gradient Episodic Memory for Continual Learning" (NeurIPS 2017).
    A step takes one more gradient for every old task.

    Args:
        capacity: The number of stored examples, of which each task has an equal share.
        batch_size: The most that each step draws of each task. The paper takes all.
        margin: The least weight of each old gradient, when the new one is turned.
    """
    check_count("batch_size", batch_size)

    def arguments(key: Array, plan: Replay, params: PyTree, like: Task) -> dict[str, PyTree]:
        count = min(batch_size, capacity // plan.finished)

        def gradient(owner: Array) -> PyTree:
            draw_key, model_key = jax.random.split(jax.random.fold_in(key, owner))
            batch = plan.buffer.draw(draw_key, like, count, among=plan.buffer.owners == owner)
            return loss_and_gradient(model_key, params, batch)[1]

        return {"references": jax.lax.map(gradient, jnp.arange(plan.finished))}

    return surgery_method(project_to_cone(margin=margin), arguments, capacity=capacity)
