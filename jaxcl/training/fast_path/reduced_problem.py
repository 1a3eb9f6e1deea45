"""Rewrites a projected-SGD problem into an equivalent one whose steps are cheaper.

The optax chain defines the result. Layers that gain from it are trained in the coordinates of
`reduced_layer.py`, and all other parameters keep the chain.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl._protection.overrides import resolve_policies
from jaxcl._tracing.layout import Layout
from jaxcl._tracing.model import ApplyFn, TracedModel, trace_model
from jaxcl._tracing.sites import Site
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.errors import InputError
from jaxcl.methods.base import FastPathRule, Step, StepRule, Task, TrainFn, Variables
from jaxcl.methods.projection.step import CONSTRAINED_STEP, Constraint
from jaxcl.subspaces.linalg import PRECISION, matmul
from jaxcl.training.fast_path.reduced_layer import (
    Coordinates,
    Frame,
    ReducedLayer,
    damped_basis,
    free_basis,
    layer_outputs,
    layer_penalty,
    reduce_layer,
    restore_layer,
)
from jaxcl.training.problem import Problem

# A wide layer of low rank keeps its thin protected basis, and never holds the large complement.
_MAX_FREE_RANK = 2048
_MAX_BULK_BYTES = 2**30


class _Plan(NamedTuple):
    """The constraint on the parameters that keep the chain, and the reduced layers' constants."""

    rest: Constraint
    layers: dict[str, ReducedLayer]


class _Trained(NamedTuple):
    """The variables that keep the chain, by path, and the reduced layers' coordinates."""

    rest: Variables
    coordinates: dict[str, Coordinates]


class _Params(NamedTuple):
    """What the reduced model reads: the other parameters by path, and the reduced layers."""

    rest: dict[str, Array]
    layers: dict[str, ReducedLayer]
    coordinates: dict[str, Coordinates]


@dataclasses.dataclass(frozen=True)
class _InTraining:
    """A task's model in training mode with frozen statistics, as a function of (inputs, key)."""

    apply_fn: ApplyFn
    train_fn: TrainFn | None

    def __call__(self, params: PyTree, batch: tuple[PyTree, Array]) -> PyTree:
        if self.train_fn is None:
            return self.apply_fn(params, batch[0])
        return self.train_fn(params, *batch, True)[0]


@dataclasses.dataclass(frozen=True)
class _OnInputs:
    """Augments (inputs, precomputed features). An augmented task has no such features."""

    augment: Callable[[Array, PyTree], PyTree]

    def __call__(self, key: Array, batch: tuple[PyTree, dict[str, Array]]) -> PyTree:
        return self.augment(key, batch[0]), batch[1]


@dataclasses.dataclass(frozen=True)
class _ReducedModel:
    """The `train_fn` on `_Params` and (inputs, precomputed features). Equal ones compile once."""

    apply_fn: ApplyFn
    structure: Any
    layout: Layout

    def __call__(
        self, params: _Params, batch: tuple[PyTree, dict[str, Array]], key: Array, frozen: bool
    ) -> tuple[PyTree, dict[str, Array]]:
        inputs, bulk = batch
        if isinstance(self.apply_fn, _InTraining):
            inputs = (inputs, key)
        leaves = [
            params.rest[leaf.path] if leaf.path in params.rest else jnp.zeros(leaf.shape, "float32")
            for leaf in self.layout.leaves
        ]
        whole = jax.tree.unflatten(self.structure, leaves)
        model = trace_model(self.apply_fn, whole, inputs)
        for path in params.layers:
            if not _is_reducible(model, self.layout, path, in_bulk=path in bulk):
                raise InputError(f"The model uses {path!r} in a way that depends on batch size.")

        def outputs(site: Site, rows: Array) -> Array | None:
            if (path := site.leaf.path) not in params.layers:
                return None
            layer, einsum = params.layers[path], _layers_einsum(site)
            features = bulk[path] if path in bulk else einsum("nd,df->nf", rows, layer.to_features)
            return layer_outputs(layer, params.coordinates[path], features, einsum)

        return model.run(whole, inputs, outputs), {}


def _layers_einsum(site: Site) -> Callable[..., Array]:
    """Multiplies at the layer's own precision. Rounding cannot leak, as W moves only along N."""
    precision = site.operand.route[-1].options["precision"]
    # A dot algorithm may have a range in which the small coordinates underflow.
    is_algorithm = isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset)
    return functools.partial(jnp.einsum, precision=PRECISION if is_algorithm else precision)


def _effective_params(plan: _Plan, trained: Any) -> _Params:
    rest = CONSTRAINED_STEP.effective_params(plan.rest, trained.rest)
    return _Params(rest, plan.layers, trained.coordinates)


def _penalty(plan: _Plan, trained: Any, step: Step) -> Array | float:
    reduced = sum(layer_penalty(plan.layers[p], trained.coordinates[p]) for p in plan.layers)
    rest = CONSTRAINED_STEP.penalty(plan.rest, trained.rest, step)
    return rest + plan.rest.penalty_weight * reduced


def _optimizer(sgd: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    chain = CONSTRAINED_STEP.optimizer(sgd)

    def update(
        gradients: _Trained, state: Any, trained: _Trained, *, plan: _Plan, **extra: Any
    ) -> tuple[_Trained, Any]:
        # Plain SGD has no state, so `state` stays as it is.
        rest, _ = chain.update(gradients.rest, state, trained.rest, plan=plan.rest, **extra)
        updates, _ = sgd.update(gradients.coordinates, sgd.init(trained.coordinates))
        for path, (weights, scalings) in updates.items():
            if scalings is not None:
                updates[path] = Coordinates(weights, plan.rest.scaling_rates[path] * scalings)
        return _Trained(rest, updates), state

    return optax.GradientTransformationExtraArgs(lambda trained: chain.init(trained.rest), update)


_REDUCED_STEP = StepRule(effective_params=_effective_params, penalty=_penalty, optimizer=_optimizer)


class ReducedProblem(Problem):
    """A problem in which some layers are trained in reduced coordinates.

    Attributes:
        frames: For each of those layers, what converts its coordinates back to W and Q.
        original: The method's plan, and the parameters at the start.
    """

    frames: dict[str, Frame]
    original: tuple[Constraint, PyTree]

    def read(self) -> tuple[PyTree, Variables]:
        """Returns the method's plan, and its variables converted back from the coordinates."""
        (plan, params), (weights, scalings) = self.original, map(dict, self.variables.rest)
        for path, frame in self.frames.items():
            matrix, scaling = restore_layer(frame, self.variables.coordinates[path])
            weights[path] = plan.protected.layout.layers[path].from_matrix(matrix)
            if scaling is not None:
                scalings[path] = scaling
        return plan, Variables(replace_leaves(params, weights), scalings)

    def saved_arrays(self) -> dict[str, Any]:
        """Adds the frames, because another machine may find other bases for the same spaces."""
        # Checkpoints name the two parts of the variables as `Variables` does.
        carry = self.plan, Variables(*self.variables)
        return leaves_by_path({"carry": carry, "frames": self.frames})

    def restore(self, arrays: Mapping[str, Any]) -> Self:
        """Restores the saved arrays, and recomputes the features that depend on them."""
        structure = jax.tree.structure((self.plan, self.variables, self.frames))
        plan, variables, frames = jax.tree.unflatten(
            structure, [arrays[name] for name in self.saved_arrays()]
        )
        inputs, bulk = self.task.inputs
        bulk = {path: _bulk_features(inputs, plan.layers[path].to_features) for path in bulk}
        task = self.task.replace(inputs=(inputs, bulk))
        return self.replace(task=task, plan=plan, variables=variables, frames=frames)


def _is_reducible(model: TracedModel, layout: Layout, path: str, *, in_bulk: bool) -> bool:
    """Returns whether this task and those of `layout` all use a leaf in the same plain product."""
    leaf = layout.by_path[path]
    if path not in model.plain_layers or leaf.stack or leaf.table_rows:
        return False
    return all(
        site.leaf.input_axes == leaf.input_axes and (site.reads_examples or not in_bulk)
        for site in model.sites[path]
    )


def _without(plan: Constraint, paths: set[str]) -> Constraint:
    def rest(by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: value for path, value in by_path.items() if path not in paths}

    layout = Layout(tuple(rest(plan.protected.layout.by_path).values()))
    protected = plan.protected.replace(layers=rest(plan.protected.layers), layout=layout)
    parts = {
        name: rest(getattr(plan, name))
        for name in ("scaled", "released", "importances", "whitenings")
    }
    return plan.replace(protected=protected, **parts)


@jax.jit
def _bulk_features(inputs: PyTree, to_features: Array) -> Array:
    (examples,) = jax.tree.leaves(inputs)
    return matmul(examples.reshape(len(examples), -1), to_features)


def speed_up(problem: Problem, *, batch_size: int, keep_shapes: bool = False) -> Problem:
    """Returns a problem whose steps give the same result at less cost.

    A problem whose rule declares no fast path, or whose optimizer is not plain SGD, is returned as
    it is. With `keep_shapes`, or a plan of fixed shapes, coordinates are padded to the layer's
    width. A step then costs more, but its code is reused when later tasks leave fewer free.
    """
    task, plan, (params, scalings) = problem.task, problem.plan, problem.variables
    is_projected = isinstance(problem.rule, FastPathRule) and plan and not plan.is_lifted
    if not (is_projected and problem.optimizer.is_plain_sgd):
        return problem
    layout, is_fixed = plan.protected.layout, keep_shapes or plan.has_fixed_shapes
    resolve_policies(layout, params, free=None, frozen=None)
    weights = leaves_by_path(params)
    batch = jax.eval_shape(Task.take, task, np.arange(min(batch_size, task.size)))
    trained_fn: ApplyFn = task.apply_fn
    inputs = batch.inputs
    if task.train_fn or task.augment:
        trained_fn, inputs = _InTraining(task.apply_fn, task.train_fn), (inputs, jax.random.key(0))
    model = trace_model(trained_fn, params, inputs)

    layers, coordinates, frames, bulk = {}, {}, {}, {}
    for path, leaf in layout.layers.items():
        if not _is_reducible(model, layout, path, in_bulk=False):
            continue
        protected = plan.protected.layers[path]
        rank = 0 if plan.importances or is_fixed else int(protected.rank)
        in_bulk = not task.is_on_host and _is_reducible(model, layout, path, in_bulk=True)
        # Multiplying the rows costs less than multiplying the gradient when there are fewer.
        few_rows = sum(site.row_count for site in model.sites[path]) <= leaf.outputs
        if not (
            (in_bulk or few_rows)
            and leaf.width - rank <= max(rank, _MAX_FREE_RANK)
            and weights[path].dtype == jnp.float32
        ):
            continue
        layers[path], coordinates[path], frames[path] = reduce_layer(
            leaf.to_matrix(weights[path]),
            damped_basis(protected, plan.importances[path])
            if plan.importances
            else free_basis(protected, plan.released.get(path), is_fixed=is_fixed),
            plan.scaled.get(path),
            scalings.get(path),
            plan.released.get(path),
            plan.whitenings[path][0] if path in plan.whitenings else None,
        )
        to_features = layers[path].to_features
        if in_bulk and task.size * (to_features.nbytes // leaf.width) <= _MAX_BULK_BYTES:
            bulk[path] = _bulk_features(task.inputs, to_features)
    if not layers:
        return problem

    in_tree_order = Layout(tuple(layout.by_path[path] for path in weights))
    reduced_fn = _ReducedModel(trained_fn, jax.tree.structure(params), in_tree_order)
    rest = Variables(
        {path: value for path, value in weights.items() if path not in layers},
        {path: value for path, value in scalings.items() if path not in layers},
    )
    return ReducedProblem.start(
        _REDUCED_STEP,
        task.replace(
            inputs=(task.inputs, bulk),
            train_fn=reduced_fn,
            augment=task.augment and _OnInputs(task.augment),
        ),
        _Plan(_without(plan, set(layers)), layers),
        _Trained(rest, coordinates),
        problem.optimizer,
        frames=frames,
        original=(plan, params),
    )
