"""Gradient Projection Memory (GPM), and SGP, which softens its projection."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._protection.collect.statistics import Moments
from jaxcl._protection.projection.rules import check_energy, principal_subspaces
from jaxcl._protection.projection.spaces import Subspaces, check_max_rank, nothing_protected
from jaxcl._utils.checks import PerLayer, check_count, check_interval, check_layers, option_values
from jaxcl._utils.eager import array_module
from jaxcl._utils.pytrees import PyTree, within
from jaxcl.methods.base import Method, MethodState, Report, Task
from jaxcl.methods.merging import with_merging
from jaxcl.methods.projection.step import CONSTRAINED_STEP, Constraint
from jaxcl.methods.task_statistics import Probe, task_layout, with_task_lookups
from jaxcl.subspaces.linalg import divide_or_zero, matmul


def gpm(
    *,
    energy: PerLayer[float] = 0.97,
    energy_step: float = 0.0,
    samples: PerLayer[int] = 300,
    max_rank: int | None = None,
    merge: bool = False,
) -> Method:
    """Projects each gradient off the principal directions of the old tasks' layer inputs.

    From Saha et al., "Gradient Projection Memory for Continual Learning" (ICLR 2021).

    Args:
        energy: The share of each layer's input energy to protect, with its mean.
        energy_step: What is added to that share with each task.
        samples: The number of examples from which the inputs are measured, for all layers or for
            each.
        max_rank: The most directions that a layer protects. It fixes all shapes, so that steps and
            hooks compile once. A layer that needs more is frozen.
        merge: Whether to train each task once more without the constraint, and keep the share of
            that change which the Fisher information favours (BECAME). Old outputs then change,
            by much if the tasks conflict.
    """
    method = _principal_method(energy, energy_step, samples, max_rank=max_rank, alpha=None)
    return with_merging(method) if merge else method


def sgp(
    *,
    alpha: float = 10.0,
    energy: PerLayer[float] = 0.97,
    energy_step: float = 0.0,
    samples: PerLayer[int] = 300,
    max_rank: int | None = None,
    merge: bool = False,
) -> Method:
    """Damps each gradient along the old tasks' principal directions, by how much each one matters.

    Each task adds to the importance of every direction, up to 1, where the direction is protected
    as in GPM. From Saha and Roy, "Continual Learning with Scaled Gradient Projection" (AAAI 2023).

    Args:
        alpha: α. The larger it is, the more a weak direction counts, and the closer this is to GPM.
        energy: As in `gpm`.
        energy_step: As in `gpm`.
        samples: As in `gpm`.
        max_rank: As in `gpm`.
        merge: As in `gpm`.
    """
    check_interval("alpha", alpha, "[0, inf)")
    method = _principal_method(energy, energy_step, samples, max_rank=max_rank, alpha=alpha)
    return with_merging(method) if merge else method


def _principal_method(
    energy: PerLayer[float],
    energy_step: float,
    samples: PerLayer[int],
    *,
    max_rank: int | None,
    alpha: float | None,
) -> Method:
    """Builds GPM, or SGP if `alpha` is given."""
    energy_after = rising_energy(energy, energy_step)
    check_layers(check_count, "samples", samples)
    check_max_rank(max_rank)

    def init(params: PyTree, task: Task) -> MethodState:
        task_layout(params, task, energy=energy, samples=samples)
        return MethodState()

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        moments = with_task_lookups(Probe.draw(key, task, samples).moments(params), params, task)
        subspaces = principal_subspaces(
            moments,
            energy=energy_after(state.memory),
            robust=False,  # The published rule.
            # The first task then runs the same compiled code as the later ones.
            previous=state.memory or nothing_protected(moments.layout),
            max_rank=max_rank,
            warn_if_full=False,
        )
        importances = state.plan.importances if state.plan else {}
        if alpha is not None:
            importances = _add_importances(importances, subspaces, moments, alpha)
        plan = Constraint(subspaces, importances=importances, has_fixed_shapes=max_rank is not None)
        return MethodState(subspaces, plan, extra={})

    def report(state: MethodState) -> Report:
        if (subspaces := state.memory) is None:
            return Report(0, 0, {})
        importance_bytes = 0 if alpha is None else 4 * sum(subspaces.ranks.values())
        sizes = {"ranks": subspaces.ranks, "widths": subspaces.widths}
        return Report(0, subspaces.nbytes + importance_bytes, sizes)

    return Method(
        init=init,
        step=CONSTRAINED_STEP,
        after_task=after_task,
        report=report,
        records=(Constraint,),
    )


def rising_energy(
    energy: PerLayer[float], step: float
) -> Callable[[Subspaces | None], PerLayer[float]]:
    """Returns a function that gives min(energy + step · t, 1), given the subspaces of t tasks."""
    check_energy(energy)
    check_interval("energy_step", step, "[0, 1]")
    shares = energy if isinstance(energy, Mapping) else option_values(energy)

    def energy_after(previous: Subspaces | None) -> PerLayer[float]:
        xp = array_module(previous)
        rise = step * xp.asarray(previous.task_count if previous else 0)
        return jax.tree.map(lambda share: xp.minimum(share + rise, 1).astype("float32"), shares)

    return energy_after


def _add_importances(
    old: Mapping[str, Array], subspaces: Subspaces, moments: Moments, alpha: float
) -> dict[str, Array]:
    """Adds one task's importances to the old ones, for every column of every basis."""
    importances = {}
    for path, space in subspaces.layers.items():
        total = jnp.zeros_like(space.basis[..., 0, :])
        if path in old:
            total = within(total, old[path])
        if path in moments.layers:
            total += _task_importances(space.basis, moments.layers[path].gram, alpha)
        importances[path] = jnp.minimum(total, 1)
    return importances


@jax.jit
def _task_importances(basis: Array, gram: Array, alpha: float) -> Array:
    """Computes (α + 1) s / (α s + max s) from the strengths s = ‖X m‖ of the basis columns m."""
    strengths = jnp.sqrt(jnp.maximum(jnp.sum(basis * matmul(gram, basis), axis=-2), 0))
    strongest = jnp.max(strengths, axis=-1, keepdims=True)
    return divide_or_zero((alpha + 1) * strengths, alpha * strengths + strongest)
