"""Streams a task's batches through a model, and estimates the Fisher matrix of its predictions."""

import functools
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.collect.batch_loop import collect
from jaxcl._protection.limit.curvature import (
    DAMPING,
    Curvature,
    checked_damping,
    checksum,
    diagonal_paths,
    join_uses,
)
from jaxcl._protection.limit.fisher_sums import (
    FisherSums,
    LayerSums,
    add_by_path,
    kfac_energy,
    measure_batch,
)
from jaxcl._protection.limit.likelihoods import LIKELIHOODS, missing_curvature
from jaxcl._protection.limit.predictions import check_logits, with_predictions
from jaxcl._tracing.influence import follow_influence
from jaxcl._tracing.layer_inputs import read_layer_inputs
from jaxcl._tracing.layout import Policy
from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.padding import MaskFn
from jaxcl._tracing.roles import Role
from jaxcl._tracing.topology import output_layers
from jaxcl._tracing.traceable import traceable_model
from jaxcl._utils.checks import check_choice, check_count, check_type, requires_previous, some_of
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.eager import eager_check, is_finite
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.selectors import Selector, selected
from jaxcl._utils.sharding import gathered
from jaxcl.errors import InputError, NoRoomWarning
from jaxcl.subspaces.kronecker import Kronecker, add_task
from jaxcl.subspaces.linalg import divide_or_zero

# A trace below this share of the largest comes from a factor of the model that is nearly zero.
_BLIND = 1e-8
# The norm of one gradient is noisy, so the first batch, which may be the only one, draws this many.
# Their mean can still exceed K-FAC's by the second factor where K-FAC is right.
_FIRST_DRAWS, _BY_CHANCE = 8, 1.5
# Rows that were read once show how often new inputs read others (Good, 1953). If they are at least
# this many, and this share of all reads, the sample has missed rows that the old task uses.
_MANY_RARE_ROWS, _RARE_SHARE = 8, 1e-3


@requires_previous
def collect_curvature(
    key: Array,
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    previous: Curvature | None,
    likelihood: str,
    rank: int | None = 64,
    damping: tuple[float, float] = DAMPING,
    input_mask: MaskFn | None = None,
    batch_norm: str | None = None,
    layers: Selector = None,
    diagonal: Selector = None,
) -> Curvature:
    """Estimates how the model's predictions on a task depend on its parameters. It needs no labels.

    To second order, a change Δθ moves the predictions by a KL divergence of ½ ΔθᵀFΔθ, with F the
    Fisher matrix. For each layer F is taken to be A ⊗ B, as in K-FAC (Martens and Grosse, 2015). A
    is the mean of xxᵀ over the layer's input rows. B is the sum of δδᵀ over the gradients at its
    outputs, divided by the number of predictions. Memory does not grow with the data.

    Training moves wherever this estimate is too low, so it errs upwards in three ways. F is taken
    at smoothed predictions, both factors are damped, and a layer is scaled up to the mean squared
    norm of its gradients.

    Biases, norm scales and tied embeddings are frozen, and so are the rows of an embedding that the
    task reads, or all of them if the batches leave many rare ones unread. Parameters that reach no
    output, such as a new head, are free. To add adapters or outputs, call `extend_protection`.

    Args:
        key: The random key for the gradients, which are drawn from the model's own predictions.
        apply_fn: The model in evaluation mode, as any differentiable JAX function
            `apply_fn(params, inputs)`. It returns logits or means (..., classes), or a tree of
            them from several heads. It must not return probabilities or hidden states.
        params: Its parameters, in the tree that the optimizer will see. They are copied, and become
            the reference from which changes are measured.
        batches: An iterable of `inputs` from the task to protect. Each is any pytree.
        damping: (a, b). With both at trace 1, A becomes A + a I / n, and B likewise with b.
            Less damping lets an unrelated task learn more, and a conflicting one exceed the limit.
        rank: How many eigenvectors each factor keeps. All other directions share the mean of their
            eigenvalues, and collecting holds at most 4 · `rank` columns of each. None keeps all.
        previous: The curvature of the earlier tasks, or None for the first task. The result models
            the sum of all tasks' divergences, measured from `params`.
        likelihood: "categorical" for the logits of a softmax, "bernoulli" for independent logits,
            or "gaussian" for a regression's means, with unit variance.
        input_mask: Leaves out padding, as in `collect_moments`, from the predictions too.
        batch_norm: How you handle batch norm, as in `collect_moments`.
        layers: The only layers and embeddings to collect: globs on "/"-joined paths, or an
            optax-style mask. The others are frozen, and cost no memory.
        diagonal: Parameters that get a diagonal Fisher matrix instead, given in the same way. It
            lets biases, norm scales and embeddings train. Each batch gives one sample of it, so
            use dozens of batches.

    Raises:
        InputError: If there is no data, or the inputs or gradients of a layer are not finite.
    """
    if rank is not None:
        check_count("rank", rank)
    if previous is not None:
        check_type("previous", previous, Curvature, "collect_curvature")
    check_choice("likelihood", likelihood, LIKELIHOODS)
    damping = checked_damping(damping)
    apply_fn, params = traceable_model(apply_fn, params, may_train=batch_norm == "batch")
    apply_fn, weights = with_predictions(apply_fn, likelihood), leaves_by_path(params)
    floats = {p: w for p, w in weights.items() if jnp.issubdtype(w.dtype, jnp.inexact)}
    measure = functools.partial(
        measure_batch,
        likelihood=likelihood,
        rank=rank,
        diagonal=selected("diagonal", diagonal, params) & floats.keys(),
    )

    def update(
        key: Array, index: int, sums: FisherSums | None, params: PyTree, inputs: PyTree
    ) -> FisherSums:
        batch = read_layer_inputs(apply_fn, params, inputs, input_mask=input_mask, layers=layers)
        # Later batches draw ever more rarely, since that doubles their cost.
        draws = _FIRST_DRAWS if sums is None else index & (index - 1) == 0
        new = measure(jax.random.fold_in(key, index), batch, params, inputs, draws=draws)
        return new if sums is None else sums.joined(new)

    sums, model = collect(
        update, key, apply_fn, params, batches, input_mask=input_mask, batch_norm=batch_norm
    )
    traces, diagonals, blind = _estimate(sums)
    _check_estimates(traces | diagonals, blind)
    check_logits(sums.evidence, likelihood)

    old = previous or Curvature({}, {}, {}, {}, {}, {}, sums.depth, jnp.int32(0), sums.layout)
    old = old.settled(floats)
    layout = join_uses(old.layout, sums.layout)
    factors = {path: old.layers[path] for path in layout.layers if path in old.layers}
    heads = output_layers(model, through_sums=False) if likelihood == "categorical" else set()
    for path in layout.layers.keys() & sums.layers.keys():
        floor = missing_curvature(layout.by_path[path].outputs, sums.depth) * (path in heads)
        parts = gathered((factors.get(path), sums.layers[path], traces[path], floor))
        factors[path] = _add_layer(*parts, rank=rank)
    used = [leaf for leaf in layout.leaves if leaf.policy != Policy.FREE and leaf.path in floats]
    left_out = {leaf.path for leaf in used if leaf.role == Role.NOT_COLLECTED}
    _check_all_present([*old.reference, *old.checksums], floats)
    # The earlier tasks' curvature says nothing about a parameter that was added after them.
    added = blind.keys() - old.layout.by_path.keys()
    late = follow_influence(model.program, list(weights), zeros=(), new=added).disruptive
    blind = {p: flags | (p in late) for p, flags in blind.items()}
    return Curvature(
        layers=factors,
        diagonals=add_by_path(diagonal_paths(layout), old.diagonals, diagonals),
        # A task whose curvature was missed stays unprotected by what later tasks show.
        blind=add_by_path([*factors, *diagonal_paths(layout)], old.blind, blind),
        lookups=add_by_path(layout.tables, old.lookups, jax.tree.map(_used_rows, sums.lookups)),
        # A copy, in case the user's step donates the weights.
        reference={u.path: jnp.copy(floats[u.path]) for u in used if u.path not in left_out},
        checksums={path: checksum(floats[path]) for path in left_out},
        depth=jnp.maximum(old.depth, sums.depth),
        task_count=old.task_count + 1,
        layout=layout,
        likelihood=likelihood if previous is None or old.likelihood == likelihood else None,
        damping=damping,
    )


def _used_rows(counts: Array) -> Array:
    """Returns which rows of a table the task may read, given how often a sample of it did."""
    rare = jnp.sum(counts == 1)
    return (counts > 0) | (rare >= jnp.maximum(_MANY_RARE_ROWS, _RARE_SHARE * jnp.sum(counts)))


@quick_jit
def _estimate(sums: FisherSums) -> tuple[dict[str, Array], dict[str, Array], dict[str, Array]]:
    """Returns the layers' traces, the diagonal Fisher matrices, and where either is blind."""
    traces = {path: kfac_energy(*parts) / sums.predictions for path, parts in sums.layers.items()}
    for path in traces.keys() & sums.energies.keys():
        ratio = divide_or_zero(*sums.energies[path])
        traces[path] *= jnp.where(ratio > _BY_CHANCE, ratio, 1)
    # One more sample, of the mean, keeps an entry that is small by chance from being left free.
    diagonals = {
        path: (total + total.mean(-1 if total.ndim else (), keepdims=True) / sums.batches)
        * (sums.batches / (sums.batches + 1) / sums.predictions)
        for path, total in sums.squares.items()
    }
    totals = traces | {path: jnp.sum(values) for path, values in diagonals.items()}
    floor = _BLIND * jnp.max(jnp.array([0.0, *map(jnp.max, totals.values())]))
    # A group that the task does not use, such as another task's head in a stack, stays free.
    is_used = {path: inputs.count > 0 for path, (inputs, _) in sums.layers.items()}
    blind = {path: (total <= floor) & is_used.get(path, True) for path, total in totals.items()}
    return traces, diagonals, blind


@functools.partial(quick_jit, static_argnames="rank")
def _add_layer(
    old: Kronecker | None, moments: LayerSums, trace: Array, floor: Array, *, rank: int | None
) -> Kronecker:
    add = functools.partial(add_task, floor=floor, rank=rank)
    return (jax.vmap(add) if trace.ndim else add)(old, *moments, trace)


@eager_check
def _check_estimates(estimates: Mapping[str, Array], blind: Mapping[str, Array]) -> None:
    if bad := [path for path, values in estimates.items() if not is_finite(values)]:
        raise InputError(
            f"The inputs or gradients of {some_of(bad)} are NaN, infinite or too large for float32."
        )
    if unseen := [path for path, flags in blind.items() if np.any(flags)]:
        NoRoomWarning.emit(
            f"The predictions show no curvature for {some_of(unseen)}, so the limit could not "
            "bound a change there, and those parameters are frozen. This happens next to a factor "
            "that is zero, as in a new adapter. jaxcl.summary shows what can still train."
        )


def _check_all_present(paths: Iterable[str], weights: Mapping[str, Array]) -> None:
    if missing := [path for path in paths if path not in weights]:
        raise InputError(
            f"The earlier tasks use {some_of(missing)}, which params lacks. Pass all parameters, "
            "including the earlier tasks' heads."
        )
