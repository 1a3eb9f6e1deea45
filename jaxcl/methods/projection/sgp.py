"""Scaled Gradient Projection."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._protection.rules import rising_energy
from jaxcl._utils.checks import PerLayer, check_interval
from jaxcl._utils.pytrees import PyTree, within
from jaxcl.methods.base import Method, MethodState, Report, Task
from jaxcl.methods.projection.gpm import gpm, protect_task
from jaxcl.methods.projection.step import Constraint
from jaxcl.subspaces.linalg import divide_or_zero, matmul


@jax.jit
def task_importances(basis: Array, gram: Array, alpha: float) -> Array:
    """(α + 1) s / (α s + max s), for the strengths s = ‖X m‖ of a basis's columns m."""
    strengths = jnp.sqrt(jnp.maximum(jnp.sum(basis * matmul(gram, basis), axis=-2), 0))
    strongest = jnp.max(strengths, axis=-1, keepdims=True)
    return divide_or_zero((alpha + 1) * strengths, alpha * strengths + strongest)


def sgp(
    *,
    alpha: float = 10.0,
    energy: PerLayer[float] = 0.97,
    energy_step: float = 0.0,
    samples: PerLayer[int] = 300,
) -> Method:
    """GPM, which only damps the gradient along the directions that matter less.

    From Saha and Roy, "Continual Learning with Scaled Gradient Projection" (AAAI 2023). Each
    task adds to the importance of every direction, up to 1, where it is wholly protected.

    Args:
        alpha: α. The larger, the more a weak direction counts, and the closer this is to GPM.
        energy: As in `gpm`.
        energy_step: As in `gpm`.
        samples: As in `gpm`.
    """
    check_interval("alpha", alpha, "[0, inf)")
    hard = gpm(energy=energy, energy_step=energy_step, samples=samples)
    energies = rising_energy(energy, energy_step)

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        moments, subspaces = protect_task(key, state.memory, params, task, samples, energies)
        old, importances = state.plan.importances if state.plan else {}, {}
        for path, space in subspaces.layers.items():
            total = jnp.zeros_like(space.basis[..., 0, :])
            if path in old:
                total = within(total, old[path])
            if path in moments.layers:
                total += task_importances(space.basis, moments.layers[path].gram, alpha)
            importances[path] = jnp.minimum(total, 1)
        return MethodState(subspaces, Constraint(subspaces, importances=importances), {})

    def report(state: MethodState) -> Report:
        shared = hard.report(state)
        importances = 4 * sum(shared.diagnostics.get("ranks", {}).values())
        return shared._replace(learn_bytes=shared.learn_bytes + importances)

    return hard._replace(after_task=after_task, report=report)
