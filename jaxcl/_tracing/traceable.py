"""Converts models and batches, as users hold them, into trees of arrays that JAX can trace."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from jaxcl._tracing.model import ApplyFn
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.errors import InputError


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A leaf that is not traced, such as a flag, a name or an Equinox model's function."""

    value: Any


def _holds_nnx_module(tree: PyTree) -> bool:
    def is_module(node: Any) -> bool:
        return isinstance(node, nnx.Module)

    return any(map(is_module, jax.tree.leaves(tree, is_leaf=is_module)))


def parameter_arrays(params: PyTree) -> PyTree:
    """Returns the arrays of `params`, under the paths that an optimizer sees."""
    # As a pytree, an NNX model lists a shared variable twice. Its optimizer sees it once.
    tree = nnx.state(params) if _holds_nnx_module(params) else params
    return jax.tree.map(lambda leaf: leaf if hasattr(leaf, "dtype") else _Static(leaf), tree)


def with_parameter_arrays(params: PyTree, arrays: PyTree) -> PyTree:
    """Returns a copy of `params` that holds `arrays`, a tree like `parameter_arrays(params)`."""
    tree = restore_static_leaves(arrays)
    return nnx.merge(nnx.graphdef(params), tree, copy=True) if _holds_nnx_module(params) else tree


def traceable_model(
    apply_fn: ApplyFn, params: PyTree, *, may_train: bool = True
) -> tuple[ApplyFn, PyTree]:
    """Returns the model as a function of `parameter_arrays(params)` and of `traceable_inputs`.

    Unless it `may_train`, tracing it raises if it updates an NNX model's running statistics.
    """
    graph = nnx.graphdef(params) if _holds_nnx_module(params) else None

    def traceable(arrays: PyTree, inputs: PyTree) -> PyTree:
        tree = restore_static_leaves(arrays)
        model = tree if graph is None else nnx.merge(graph, tree, copy=True)
        outputs = apply_fn(model, restore_static_leaves(inputs))
        if graph is not None and not may_train:
            _check_statistics_unchanged(tree, model)
        return outputs

    return traceable, parameter_arrays(params)


def _check_statistics_unchanged(before: nnx.State, model: PyTree) -> None:
    old = leaves_by_path(before)
    for path, value in leaves_by_path(nnx.state(model, nnx.BatchStat)).items():
        if value is not old.get(path):
            raise InputError(
                f"apply_fn updates the running statistic {path!r}, so the model is in training "
                "mode, and its layers see other inputs than at test time. Call model.eval() first. "
                'If it also predicts in this way, pass batch_norm="batch".'
            )


def traceable_inputs(inputs: PyTree) -> PyTree:
    """Marks all leaves except arrays and floats as static, so that JAX does not trace them."""

    def hide(leaf: Any) -> Any:
        return leaf if hasattr(leaf, "dtype") or isinstance(leaf, float) else _Static(leaf)

    return jax.tree.map(hide, inputs)


def restore_static_leaves(tree: PyTree) -> PyTree:
    """Restores the leaves that were marked as static."""

    def is_static(node: Any) -> bool:
        return isinstance(node, _Static)

    return jax.tree.map(
        lambda node: node.value if is_static(node) else node, tree, is_leaf=is_static
    )
