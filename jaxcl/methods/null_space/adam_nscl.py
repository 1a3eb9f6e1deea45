"""Adam-NSCL: training in the null space of the feature covariance."""

import functools

from jaxcl._utils.checks import check_count
from jaxcl._utils.pytrees import PyTree
from jaxcl.methods.base import Method, MethodState, Task
from jaxcl.methods.measuring import task_layout
from jaxcl.methods.null_space.null_step import (
    NULL_RECORDS,
    NullMemory,
    NullOptions,
    NullPlan,
    finish_task,
    finished_params,
    null_step,
    report_null_memory,
)


def adam_nscl(
    *,
    energy: float | None = None,
    factor: float | None = None,
    normalize: bool = False,
    batch_mean: bool = False,
    moment_batch_size: int = 32,
    norm_layers: str = "frozen",
    ewc_weight: float = 100.0,
    stages: int = 1,
) -> Method:
    """Projects the optimizer's update onto the null space of the old tasks' layer inputs.

    From Wang et al., "Training Networks in Null Space of Feature Covariance for Continual Learning"
    (CVPR 2021). The defaults are a true projection; the authors' code has `factor=10`,
    `normalize=True`, `batch_mean=True` and `norm_layers="ewc"`.

    Args:
        energy: As in `null_spaces`.
        factor: As in `null_spaces`.
        normalize: Whether each layer's update is divided by the root of its null space's size.
        batch_mean: Whether the covariance is that of each batch's mean input. That is much cheaper,
            but protects only what the means span.
        moment_batch_size: The size of those batches.
        norm_layers: What happens to the parameters that cannot be projected, running statistics
            among them, after the first task. They are "frozen", kept "per_task", or shared under
            an "ewc" penalty, which needs logits as outputs and does not hold running statistics.
        ewc_weight: The weight of that penalty.
        stages: How often each task is trained. Two give LRFR's epochs without its pruning.
    """
    check_count("stages", stages)
    options = NullOptions(
        energy=energy,
        factor=factor,
        normalize=normalize,
        batch_mean=batch_mean,
        moment_batch_size=moment_batch_size,
        norm_layers=norm_layers,
        ewc_weight=ewc_weight,
    )

    def init(params: PyTree, task: Task) -> MethodState:
        task_layout(params, task)
        return MethodState(NullMemory(), NullPlan())

    return Method(
        init=init,
        later_stages=(Method().before_task,) * (stages - 1),
        step=null_step(options),
        after_task=functools.partial(finish_task, options=options),
        task_params=finished_params,
        needs_task_id=norm_layers == "per_task",
        report=report_null_memory,
        records=NULL_RECORDS,
    )
