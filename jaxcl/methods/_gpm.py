"""Gradient Projection Memory."""

from jax import Array

from jaxcl._checks import check_count
from jaxcl.layers.collected import Moments
from jaxcl.layers.layout import PerLayer, PyTree
from jaxcl.layers.rules import check_energy, cover_moments
from jaxcl.methods.base import Method, MethodState, Report, Task
from jaxcl.methods.constraint import CONSTRAINED_STEP, Constraint
from jaxcl.methods.probe import probe, task_layout, task_lookups
from jaxcl.subspaces.energy import moment_of


def gpm(*, energy: PerLayer[float] = 0.97, samples: int = 300) -> Method:
    """Projects each gradient off the principal directions of the old tasks' layer inputs.

    From Saha et al., "Gradient Projection Memory for Continual Learning" (ICLR 2021).

    Args:
        energy: The share of each layer's input energy to protect, as in `principal_subspaces`.
        samples: The number of examples from which it is measured.
    """
    check_energy(energy)
    check_count("samples", samples)

    def init(params: PyTree, task: Task) -> MethodState:
        task_layout(params, task).per_layer("energy", energy)
        return MethodState()

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        signals = probe(key, params, task, samples=samples)
        layers = {path: moment_of(rows) for path, rows in signals.rows.items()}
        lookups = task_lookups(params, task, signals.layout, samples=samples)
        moments = Moments(layers, lookups, signals.layout)
        subspaces = cover_moments(moments, energy=energy, previous=state.memory)
        return MethodState(memory=subspaces, plan=Constraint(subspaces), extra={})

    def report(state: MethodState) -> Report:
        if state.memory is None:
            return Report(0, 0, {})
        return Report(0, state.memory.nbytes, {"ranks": state.memory.ranks})

    return Method(
        init=init,
        step=CONSTRAINED_STEP,
        after_task=after_task,
        report=report,
    )
