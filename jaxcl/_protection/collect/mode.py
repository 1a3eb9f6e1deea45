"""Refuses to collect from a model whose outputs depend on more than its weights and one input."""

import jax
from flax import nnx

from jaxcl._tracing.batch_norm import normalizes_by_batch, reads_running_variance
from jaxcl._tracing.layout import Policy
from jaxcl._tracing.model import TracedModel
from jaxcl._tracing.program import Program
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
    if _draws_random_numbers(model.program):
        raise InputError(
            "apply_fn draws random numbers, so its layers would see other inputs at test time. Is "
            f"dropout on? {_EVALUATION_MODE} If the model needs noise to predict, draw that "
            "outside, and pass it among the inputs."
        )
    if batch_norm != "batch" and normalizes_by_batch(model.program, params, inputs):
        raise InputError(
            "apply_fn seems to normalise by its batch, so only these very batches would be "
            f"protected. Is batch norm in training mode? {_EVALUATION_MODE} If the model also "
            'predicts in this way, or has no batch axis, pass batch_norm="batch".'
        )
    leaves = model.layout.by_path
    reads_declared = any(leaves[p].policy != Policy.FREE for p in _declared_statistics(params))
    if batch_norm is None and (reads_declared or reads_running_variance(model.program, params)):
        raise InputError(
            "The model has running statistics, as batch norm does. Training changes them, and with "
            "them the old outputs, and no optimizer can prevent that. Say how you handle them: "
            'batch_norm="frozen" if those layers stay in evaluation mode while later tasks train, '
            'or batch_norm="per_task" if you store a copy for each task, and predict with it.'
        )


def _draws_random_numbers(program: Program) -> bool:
    """Also looks into loops and branches, except for those that a constant rules out."""
    for operation in program.operations:
        if operation.name in ("cond", "while", "shard_map"):
            code, index = operation.equation, program.scalars.get(operation.operands[0])
            if operation.name == "cond" and index is not None:
                code = operation.options["branches"][int(index)]
            if "random_bits" in str(code):
                return True
        if operation.name == "random_bits" or (
            operation.body and _draws_random_numbers(operation.body)
        ):
            return True
    return False


def _declared_statistics(params: PyTree) -> list[str]:
    """Returns the paths of an NNX model's `BatchStat` variables."""

    def is_statistic(node: PyTree) -> bool:
        return isinstance(node, nnx.BatchStat)

    only = jax.tree.map(lambda x: x if is_statistic(x) else None, params, is_leaf=is_statistic)
    return list(leaves_by_path(only))
