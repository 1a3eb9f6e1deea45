"""Reads the gradient at the outputs of every layer, inside loops too, in one backward pass."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._tracing.axes import COPYING
from jaxcl._tracing.layout import Leaf
from jaxcl._tracing.model import TracedModel
from jaxcl._tracing.program import Operation, Program
from jaxcl._tracing.rewrites import at_full_precision
from jaxcl._tracing.sites import Site
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.sharding import with_auto_axes

State = TypeVar("State")
Route = tuple[Operation, ...]

# Primitives that neither scale the elements of a weight nor repeat them.
_MOVING = COPYING | {"transpose", "reshape", "squeeze", "rev", "slice", "unstack"}
# Around these, `stop_gradient` is a straight-through estimator, and the only derivative there is.
_ROUNDING = ("round", "floor", "ceil", "sign", "argmax", "argmin")


class OutputGradients(NamedTuple):
    """The gradients of one scalar function of a model's outputs, on one batch.

    Attributes:
        model: The traced model.
        outputs: The gradient at the result of each site of the layers that can be read.
        weights: {path: gradient} for the other layers, and for the parameters that were asked for.
    """

    model: TracedModel
    outputs: Mapping[Site, Array]
    weights: Mapping[str, Array]

    def fold(self, path: str, add: Callable[[State, Array], State], state: State) -> State:
        """Feeds each group's rows (n, outputs) to `add(state, rows)`, like `LayerInputs.fold`.

        These are the rows of Δ, the gradient at the layer's outputs. For a layer in `weights`, they
        are those of its weight's gradient G = XᵀΔ.
        """
        leaf = self.model.layout.by_path[path]
        if path in self.weights:
            return leaf.over_groups(add)(state, leaf.to_matrix(self.weights[path]))
        for site in self.model.sites[path]:
            state = site.add_to_groups(add, state, site.output_rows(self.outputs[site]))
        return state


def _is_only_moved(program: Program, site: Site) -> bool:
    """Returns whether a site's weight operand consists of the parameter's own elements."""
    *calls, product = site.operand.route
    slot = product.operands[1 - site.operand.position]
    for call in (*reversed(calls), None):
        body = call.body if call and call.body else program
        producers = {result: step for step in body.operations for result in step.results}
        while slot in producers:
            if producers[slot].name not in _MOVING:
                return False
            slot = producers[slot].operands[0]
        slot = call.operands[slot] if call else slot
    return True


def _is_readable(program: Program, site: Site) -> bool:
    """Returns whether the result of a site has exactly the outputs of its weight matrix."""
    *calls, product = site.operand.route
    parts = site.output_parts
    return (
        all(call.loop for call in calls)  # A custom derivative cannot be opened.
        and all(count == 1 for _, count in site.product.groups)
        and len(site.product.result_axes) == product.result_type().ndim
        and all(part.axis is not None and not part.flipped for part in parts)
        and math.prod(part.size for part in parts) == site.leaf.outputs
        and site.row_count > 0
        and _is_only_moved(program, site)
    )


def _run(program: Program, arguments: Sequence[Any], offsets: Mapping[Route, Array]) -> list[Any]:
    """Evaluates a program, and adds each offset to the result of the operation at its route."""
    rounds = any(map(program.find, _ROUNDING))

    def apply(operation: Operation, operands: Sequence[Any]) -> Sequence[Any]:
        # A change of the weights reaches the outputs along a path that training ignores too.
        if operation.name == "stop_gradient" and not rounds:
            return operands
        here = {route[1:]: offset for route, offset in offsets.items() if route[0] is operation}
        if not here:
            return operation(*operands)
        if loop := operation.loop:

            def step(arguments: list[Any], slices: list[Array]) -> tuple[list[Any], None]:
                return _run(loop.body, arguments, dict(zip(here, slices, strict=True))), None

            return loop.run(step, operands, list(here.values()))[0]
        (result,) = operation(*operands)
        return [result + here[()].astype(result.dtype)]

    return program.run(arguments, apply)


def gradient_energies(
    keys: Array,
    model: TracedModel,
    params: PyTree,
    inputs: PyTree,
    cotangents: Callable[[Array, list[Array]], list[Array]],
    paths: Collection[str],
) -> dict[str, Array]:
    """Returns the mean ‖G‖² of some layers' groups, with `cotangents(key, outputs)`."""
    leaves, values = model.layout.layers, leaves_by_path(params)

    def run(weights: dict[str, Array]) -> list[Array]:
        return _run(model.program, jax.tree.leaves((replace_leaves(params, weights), inputs)), {})

    def measure() -> dict[str, Array]:
        outputs, pull_back = jax.vjp(run, {path: values[path] for path in paths})

        def energies(key: Array) -> dict[str, Array]:
            (gradients,) = pull_back(cotangents(key, outputs))
            return {p: with_auto_axes(_energy(leaves[p]), g) for p, g in gradients.items()}

        return jax.lax.map(energies, keys)

    return {path: jnp.mean(draws, axis=0) for path, draws in at_full_precision(measure).items()}


def _energy(leaf: Leaf) -> Callable[[Array], Array]:
    return lambda array: jnp.sum(leaf.to_matrix(array).astype(jnp.float32) ** 2, axis=(-2, -1))


def read_output_gradients(
    model: TracedModel,
    params: PyTree,
    inputs: PyTree,
    cotangents: Callable[[list[Array]], list[Array]],
    *,
    others: Collection[str] = (),
) -> tuple[list[Array], OutputGradients]:
    """Runs the model, and propagates `cotangents(outputs)` back from the leaves of its outputs.

    Args:
        model: The traced model.
        params: Its parameters.
        inputs: The batch on which it was traced.
        cotangents: Gives the gradient at each output.
        others: The paths of parameters other than layers whose gradients are wanted too.

    Returns:
        The leaves of the outputs, and the gradients.
    """
    readable = {
        path: sites
        for path, sites in model.sites.items()
        if all(_is_readable(model.program, site) for site in sites)
    }
    sites = [site for uses in readable.values() for site in uses]
    values = leaves_by_path(params)
    weights = {path: values[path] for path in (*model.sites, *others) if path not in readable}

    # The gradient at a result is the gradient of a zero that is added to it.
    def run(zeros: list[Array], weights: dict[str, Array]) -> list[Array]:
        offsets = {site.operand.route: zero for site, zero in zip(sites, zeros, strict=True)}
        arguments = jax.tree.leaves((replace_leaves(params, weights), inputs))
        return _run(model.program, arguments, offsets)

    shapes = [(*s.operand.loop_shape, *s.operand.route[-1].result_type().shape) for s in sites]

    def differentiate() -> tuple[Any, ...]:
        outputs, pull_back = jax.vjp(run, [jnp.zeros(s, jnp.float32) for s in shapes], weights)
        return outputs, *pull_back(cotangents(outputs))

    outputs, at_results, at_weights = at_full_precision(differentiate)
    return outputs, OutputGradients(model, dict(zip(sites, at_results, strict=True)), at_weights)
