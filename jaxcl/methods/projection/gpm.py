"""Gradient Projection Memory."""

from collections.abc import Callable

from jax import Array

from jaxcl._protection.protected_spaces import Subspaces
from jaxcl._protection.rules import cover_moments, rising_energy
from jaxcl._protection.statistics import Moments
from jaxcl._utils.checks import PerLayer
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, MethodState, Report, Task
from jaxcl.methods.measuring import check_samples, probe_moments, task_layout
from jaxcl.methods.projection.step import CONSTRAINED_STEP, Constraint


def protect_task(
    key: Array,
    previous: Subspaces | None,
    params: PyTree,
    task: Task,
    samples: PerLayer[int],
    energies: Callable[[int], PerLayer[float]],
) -> tuple[Moments, Subspaces]:
    """A task's moments, and the subspaces that cover it and all of `previous`."""
    moments = probe_moments(key, params, task, samples=samples)
    energy = energies(int(previous.task_count) if previous else 0)
    return moments, cover_moments(moments, energy=energy, previous=previous)


def gpm(
    *, energy: PerLayer[float] = 0.97, energy_step: float = 0.0, samples: PerLayer[int] = 300
) -> Method:
    """Projects each gradient off the principal directions of the old tasks' layer inputs.

    From Saha et al., "Gradient Projection Memory for Continual Learning" (ICLR 2021).

    Args:
        energy: The share of each layer's input energy to protect, as in `principal_subspaces`.
        energy_step: What is added to it with each task.
        samples: The number of examples from which it is measured, for all layers or for each.
    """
    energies = rising_energy(energy, energy_step)
    check_samples(samples)

    def init(params: PyTree, task: Task) -> MethodState:
        layout = task_layout(params, task)
        layout.per_layer("energy", energy)
        layout.per_layer("samples", samples)
        return MethodState()

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        _, subspaces = protect_task(key, state.memory, params, task, samples, energies)
        return MethodState(memory=subspaces, plan=Constraint(subspaces), extra={})

    def report(state: MethodState) -> Report:
        if state.memory is None:
            return Report(0, 0, {})
        sizes = {"ranks": state.memory.ranks, "widths": state.memory.widths}
        return Report(0, state.memory.nbytes, sizes)

    return Method(
        init=init,
        step=CONSTRAINED_STEP,
        after_task=after_task,
        report=report,
        records=(Constraint,),
    )
