"""Refuses to collect from a model whose outputs depend on more than its weights and one input."""

import jax
from flax import nnx

from jaxcl._tracing.batch_norm import normalizes_by_batch, reads_running_variance
from jaxcl._tracing.layout import Policy
from jaxcl._tracing.model import TracedModel
from jaxcl._utils.checks import check_choice
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.errors import InputError

_EVALUATION_MODE = "Collect in evaluation mode, as after model.eval() in NNX."


def check_mode(
    model: TracedModel, params: PyTree, inputs: PyTree, *, batch_norm: str | None
) -> None:
    """Raises for dropout, and for batch norm that the option `batch_norm` does not account for."""
    if batch_norm is not None:
        check_choice("batch_norm", batch_norm, ("frozen", "per_task", "batch"))
    if model.program.find("random_bits"):
        raise InputError(
            "apply_fn draws random numbers, so its layers would see other inputs at test time. Is "
            f"dropout on? {_EVALUATION_MODE} If the model needs noise to predict, draw that "
            "outside, and pass it among the inputs."
        )
    leaves, declared = model.layout.by_path, _declared_statistics(params)
    reads_declared = any(leaves[path].policy != Policy.FREE for path in declared)
    # In training mode an NNX model ignores its running statistics, even on a batch of one.
    is_training = bool(declared) and not reads_declared
    if batch_norm != "batch" and (
        is_training or normalizes_by_batch(model.program, params, inputs)
    ):
        raise InputError(
            "apply_fn seems to normalise by its batch, so only these very batches would be "
            f"protected. Is batch norm in training mode? {_EVALUATION_MODE} If the model also "
            'predicts in this way, or has no batch axis, pass batch_norm="batch".'
        )
    if batch_norm is None and (reads_declared or reads_running_variance(model.program, params)):
        raise InputError(
            "The model has running statistics, as batch norm does. Training changes them, and with "
            "them the old outputs, and no optimizer can prevent that. Say how you handle them: "
            'batch_norm="frozen" if those layers stay in evaluation mode while later tasks train, '
            'or batch_norm="per_task" if you store a copy for each task, and predict with it.'
        )


def _declared_statistics(params: PyTree) -> list[str]:
    """Returns the paths of an NNX model's `BatchStat` variables."""

    def is_statistic(node: PyTree) -> bool:
        return isinstance(node, nnx.BatchStat)

    only = jax.tree.map(lambda x: x if is_statistic(x) else None, params, is_leaf=is_statistic)
    return list(leaves_by_path(only))
