"""The loop over a loader's batches that all collectors share, with its checks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxcl._protection.collect.mode import check_mode
from jaxcl._tracing.batches import BatchConverter
from jaxcl._tracing.model import ApplyFn, TracedModel, trace_model
from jaxcl._tracing.padding import MaskFn
from jaxcl._tracing.traceable import restore_static_leaves
from jaxcl._utils.checks import PerLayer, option_values
from jaxcl._utils.compiling import jit_by_content
from jaxcl._utils.pytrees import PyTree
from jaxcl.errors import InputError

T = TypeVar("T")


def trace_batch(apply_fn: ApplyFn, params: PyTree, batch: PyTree) -> TracedModel:
    """Traces a `traceable_model` on one batch from a loader."""
    return _trace(apply_fn, params, batch, BatchConverter(apply_fn, params))


def _trace(
    apply_fn: ApplyFn, params: PyTree, batch: PyTree, convert: BatchConverter
) -> TracedModel:
    try:
        return trace_model(apply_fn, params, convert(batch))
    except Exception as error:
        is_sequence = isinstance(batch, list | tuple) and 0 < len(batch) <= 3
        if (
            is_sequence
            and convert.accepts(lambda: convert(batch[0]))
            and not convert.accepts(lambda: convert(batch))
        ):
            raise TypeError(
                f"A batch is a {type(batch).__name__} of {len(batch)}, like an (x, y) pair, but "
                "apply_fn takes only its first item. Pass the inputs alone, as in "
                "(x for x, y in loader)."
            ) from error
        raise


def collect(
    update: Callable[[Any, int, T | None, PyTree, PyTree], T],
    key: Array | None,
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    input_mask: MaskFn | None,
    batch_norm: str | None = None,
    any_mode: bool = False,
    max_examples: PerLayer[int] | None = None,
    kept: list[T] | None = None,
) -> tuple[T, TracedModel]:
    """Compiles `total = update(key, index, total, params, inputs)`, and runs it over the batches.

    Args:
        update: Adds one batch to the total, which is None at first.
        key: A random key for `update`, or None.
        apply_fn: The model, from `traceable_model`.
        params: Its parameters, from there too.
        batches: The user's batches, as their loader gives them.
        input_mask: The collector's padding mask, which must leave some token.
        batch_norm: The collector's option of that name.
        any_mode: Whether to accept dropout and any batch norm, as a mere measurement may.
        max_examples: The collector's limit on the examples of each batch.
        kept: A list that receives each batch's own result. `update` then never gets a total.

    Returns:
        The total, and the model as it was traced on the first batch.
    """
    if hasattr(batches, "shape") or isinstance(batches, Mapping):
        raise TypeError(
            "batches must be an iterable of batches. For a single one, pass [inputs], and for a "
            "stack of them, list(stack)."
        )
    if not (input_mask is None or callable(input_mask)):
        raise TypeError(
            "input_mask must be a function of a batch, as in input_mask=lambda tokens: tokens != 0."
        )

    total: T | None = None
    compiled, has_tokens = jit_by_content(update), input_mask is None
    convert = BatchConverter(apply_fn, params, input_mask)
    for index, batch in enumerate(batches):
        inputs = convert(batch)
        sizes = [np.size(array) for array in jax.tree.leaves(inputs) if np.ndim(array)]
        if sizes and not any(sizes):
            continue
        if total is None:
            # Only outside `jit` can tracing tell a parameter that is closed over.
            model = _trace(apply_fn, params, batch, convert)
            if not any_mode:
                check_mode(model, params, inputs, batch_norm=batch_norm)
        before = total if kept is None else None
        try:
            # Waiting keeps batches from piling up in JAX's queue.
            total = jax.block_until_ready(compiled(key, index, before, params, inputs))
        except Exception as error:
            if index == 1 and isinstance(batches, tuple | list) and len(batches) == 2:
                error.add_note("If batches is one (x, y) pair, pass [x] instead.")
            raise
        if kept is not None:
            kept.append(total)
        if input_mask is not None and not has_tokens:
            limit = min(option_values(max_examples)) if max_examples else None
            masks = jax.tree.leaves(input_mask(restore_static_leaves(inputs)))
            has_tokens = all(np.any(np.asarray(mask)[:limit]) for mask in masks)
    if total is None:
        raise InputError("batches holds no data. Is it an iterator that was used up before?")
    if not has_tokens:
        raise InputError(
            "input_mask leaves no token. It must be True for real ones, not for padding."
        )
    return total, model
