"""Refuses to collect from a model whose outputs depend on more than its weights and one input."""

import jax
from flax import nnx

from jaxcl._tracing.batch_norm import normalizes_by_batch, reads_running_variance
from jaxcl._tracing.model import TracedModel
from jaxcl._utils.checks import check_choice
from jaxcl._utils.pytrees import PyTree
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
    if batch_norm != "batch" and normalizes_by_batch(model.program, params, inputs):
        raise InputError(
            "apply_fn normalises along the first axis of its inputs, so only these very batches "
            f"would be protected. Is batch norm in training mode? {_EVALUATION_MODE} If the model "
            'also predicts in this way, or that axis holds no examples, pass batch_norm="batch".'
        )
    variables = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, nnx.Variable))
    is_declared = any(isinstance(variable, nnx.BatchStat) for variable in variables)
    if batch_norm is None and (is_declared or reads_running_variance(model.program, params)):
        raise InputError(
            "The model has running statistics, as batch norm does. Training changes them, and with "
            "them the old outputs, and no optimizer can prevent that. Say how you handle them: "
            'batch_norm="frozen" if those layers stay in evaluation mode while later tasks train, '
            'or batch_norm="per_task" if you store a copy for each task, and predict with it.'
        )
