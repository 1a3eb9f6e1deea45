"""Elastic Weight Consolidation."""

import jax
from jax import Array

from jaxcl._utils.checks import check_interval
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, Task
from jaxcl.methods.others.importance import importance_method


def _fisher(key: Array, params: PyTree, batch: Task) -> PyTree:
    gradients, _ = jax.grad(batch.training_loss, has_aux=True)(params, key)
    return jax.tree.map(lambda gradient: batch.size * gradient**2, gradients)


def ewc(*, weight: float = 1000.0, batch_size: int = 20, max_norm: float | None = 100.0) -> Method:
    """Holds each parameter near its last value, by its mean Fisher information over the tasks.

    From Kirkpatrick et al., "Overcoming Catastrophic Forgetting in Neural Networks" (2017), in the
    form that GPM's authors ran. A task's information F is the mean squared gradient of a batch's
    training loss, and the penalty is (λ / 2) Σ F ⊙ (θ − θ*)².

    Args:
        weight: λ.
        batch_size: The size of those batches. At 1, F is the empirical Fisher information, which is
            about `batch_size` times larger.
        max_norm: The norm at which the gradient is clipped, or None.
    """
    check_interval("weight", weight, "[0, inf)")
    if max_norm is not None:
        check_interval("max_norm", max_norm, "(0, inf)")
    return importance_method(
        _fisher, weight=weight / 2, batch_size=batch_size, averages=True, max_norm=max_norm
    )
