"""Streams a task's batches through a model, and collects statistics of its layers' inputs."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxcl._protection.statistics import Moments, Samples, update_moments, update_samples
from jaxcl._tracing.model import ApplyFn, trace_model
from jaxcl._tracing.padding import MaskFn
from jaxcl._tracing.traceable import traceable_inputs, traceable_model
from jaxcl._utils.checks import PerLayer, option_values
from jaxcl._utils.compiling import jit_by_content
from jaxcl._utils.pytrees import PyTree

T = TypeVar("T", Moments, Samples)


def _check_model(apply_fn: ApplyFn, params: PyTree, inputs: PyTree) -> None:
    # Only outside `jit` can tracing tell a parameter that is closed over.
    if trace_model(apply_fn, params, inputs).program.find("random_bits"):
        warnings.warn(
            "apply_fn draws random numbers, so what is protected may not be what the layers see at "
            "test time. Is dropout on? Collect in evaluation mode, as after model.eval() in NNX.",
            stacklevel=4,
        )


def _collect(
    update: Callable[[Any, int, T | None, PyTree, PyTree], T],
    key: Array | None,
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    input_mask: MaskFn | None,
    max_examples: PerLayer[int] | None,
) -> T:
    if hasattr(batches, "shape") or isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of batches. For a single one, pass [inputs].")
    if not (input_mask is None or callable(input_mask)):
        raise TypeError(
            "input_mask must be a function of a batch, as in input_mask=lambda tokens: tokens != 0."
        )
    collected: T | None = None
    compiled, has_tokens = jit_by_content(update), input_mask is None
    for index, batch in enumerate(batches):
        inputs = traceable_inputs(batch)
        sizes = [np.size(array) for array in jax.tree.leaves(inputs) if np.ndim(array)]
        if sizes and not any(sizes):
            continue
        if collected is None:
            _check_model(apply_fn, params, inputs)
        # Waiting keeps batches from piling up in JAX's queue.
        collected = jax.block_until_ready(compiled(key, index, collected, params, inputs))
        if input_mask is not None and not has_tokens:
            read = min(option_values(max_examples)) if max_examples else None
            has_tokens = all(np.any(mask[:read]) for mask in jax.tree.leaves(input_mask(batch)))
    if collected is None:
        raise ValueError("batches holds no data. Is it an iterator that was used up before?")
    if not has_tokens:
        raise ValueError(
            "input_mask leaves no token. It must be True for real ones, not for padding."
        )
    collected.check_finite()
    return collected


def collect_moments(
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    input_mask: MaskFn | None = None,
    batch_mean: bool = False,
    max_examples: PerLayer[int] | None = None,
) -> Moments:
    """Finds a model's layers, and sums XᵀX over their inputs X. Memory does not grow with the data.

    Args:
        apply_fn: The model in evaluation mode, as any JAX function `apply_fn(params, inputs)`.
        params: Its parameters, in the tree that the optimizer will see.
        batches: An iterable of `inputs` from the task to protect. Each is any pytree.
        input_mask: Leaves out padding that the model itself ignores. It is a function of `inputs`
            that is True for real tokens, with a shape such as (batch, length), or (batch,) for
            padded examples. If several inputs start with the same (batch, length), it gives a tree
            like `inputs`, of masks or None.
        batch_mean: Whether each layer's inputs are first averaged over the batch, as in Adam-NSCL's
            code. The result then depends on the batches, and misses inputs that cancel.
        max_examples: How many examples of each batch a layer reads, for all layers or for each,
            as in GPM's code. The model still runs on the whole batch, which matters to batch norm.
            Layers with groups, in a loop or with a custom derivative read all examples.

    Raises:
        ValueError: If there is no data, or a layer's inputs are not finite.
    """
    apply_fn, params = traceable_model(apply_fn, params)
    add = functools.partial(
        update_moments, input_mask=input_mask, batch_mean=batch_mean, max_examples=max_examples
    )

    def update(
        _: None, index: int, moments: Moments | None, params: PyTree, inputs: PyTree
    ) -> Moments:
        return add(moments, apply_fn, params, inputs)

    return _collect(update, None, apply_fn, params, batches, input_mask, max_examples)


def collect_samples(
    key: Array,
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    max_samples: int | None = 300,
    input_mask: MaskFn | None = None,
    max_examples: PerLayer[int] | None = None,
) -> Samples:
    """Finds a model's layers, and draws a uniform sample of each one's input rows.

    Args:
        key: The random key that draws the sample.
        apply_fn: The model in evaluation mode, as any JAX function `apply_fn(params, inputs)`.
        params: Its parameters, in the tree that the optimizer will see.
        batches: An iterable of `inputs` from the task to protect. Each is any pytree.
        max_samples: The most rows kept for a layer. Every token or patch is a row. None keeps
            all rows in their order, so that memory grows with the data.
        input_mask: Leaves out padding, as in `collect_moments`.
        max_examples: Limits the examples that a layer reads, as in `collect_moments`.

    Raises:
        ValueError: If there is no data, or a layer's inputs are not finite.
    """
    apply_fn, params = traceable_model(apply_fn, params)
    add = functools.partial(
        update_samples, max_samples=max_samples, input_mask=input_mask, max_examples=max_examples
    )

    def update(
        key: Array, index: int, samples: Samples | None, params: PyTree, inputs: PyTree
    ) -> Samples:
        return add(jax.random.fold_in(key, index), samples, apply_fn, params, inputs)

    return _collect(update, key, apply_fn, params, batches, input_mask, max_examples)
