"""Memory Aware Synapses."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._utils.checks import check_interval
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, Task
from jaxcl.methods.others.importance import importance_method

# A logit below this masks a class out, and is no output of the network.
_MASKED = -1e20


def _sensitivity(key: Array, params: PyTree, batch: Task) -> PyTree:
    def squared_outputs(params: PyTree) -> Array:
        outputs = batch.apply_fn(params, batch.inputs)
        return optax.tree.sum(jax.tree.map(lambda y: jnp.where(y < _MASKED, 0, y) ** 2, outputs))

    return jax.tree.map(jnp.abs, jax.grad(squared_outputs)(params))


def mas(*, weight: float = 1.0, batch_size: int = 32) -> Method:
    """Holds each parameter near its last value, by how much the old tasks' outputs depend on it.

    From Aljundi et al., "Memory Aware Synapses: Learning What (Not) to Forget" (ECCV 2018). Each
    task adds the mean of |∂‖outputs‖² / ∂θ| to Ω, and the penalty is λ Σ Ω ⊙ (θ − θ*)².

    Args:
        weight: λ.
        batch_size: The examples whose gradients are summed before the absolute value is taken, as
            in the authors' code. At 1 this is the paper's formula.
    """
    check_interval("weight", weight, "[0, inf)")
    return importance_method(
        _sensitivity, weight=weight, batch_size=batch_size, averages=False, max_norm=None
    )
