"""Finds a model's linear layers, and gives every parameter a policy."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._tracing.program import Operation, Program, trace_program
from jaxcl._tracing.roles import Role
from jaxcl._tracing.sites import Lookup, Site
from jaxcl._tracing.weights import follow_parameters
from jaxcl._utils.checks import some_of
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.selectors import Selector, selected
from jaxcl.errors import InputError, NoRoomWarning

ApplyFn = Callable[[PyTree, PyTree], PyTree]

# A frozen matrix of at least this size is probably a layer that the user expects to keep training.
_LARGE_MATRIX = 1024
_FROZEN_BY_DESIGN = (Role.BIAS, Role.JOINED, Role.MERGED_FACTOR)


@dataclasses.dataclass(frozen=True, eq=False)
class TracedModel:
    """A traced model: its operations, each parameter's policy, and where weights are used.

    Attributes:
        program: A function of the leaves of `(params, inputs)`.
        output_structure: The pytree structure of its outputs.
        layout: The policy of every parameter.
        sites: {path: its sites, in the order in which they run}, for each of the layout's layers.
        lookups: The places where the layout's embedding tables are indexed.
    """

    program: Program
    output_structure: Any
    layout: Layout
    sites: dict[str, list[Site]]
    lookups: list[Lookup]

    @property
    def plain_layers(self) -> list[str]:
        """The paths of the layers whose every use computes `rows @ leaf.to_matrix(weight)`."""
        tables = self.layout.tables
        return [
            path
            for path, sites in self.sites.items()
            if path not in tables and all(site.is_plain for site in sites)
        ]

    @property
    def uses(self) -> list[Site | Lookup]:
        """All sites and lookups."""
        return [*(site for sites in self.sites.values() for site in sites), *self.lookups]

    def only(self, layers: Selector, params: PyTree) -> "TracedModel":
        """Returns the model with all layers and tables frozen that `layers` does not select."""
        if layers is None:
            return self
        paths = selected("layers", layers, params)
        layout = Layout(
            tuple(
                leaf.frozen(Role.NOT_COLLECTED)
                if leaf.policy == Policy.PROJECTED and leaf.path not in paths
                else leaf
                for leaf in self.layout.leaves
            )
        )
        if not (layout.layers or layout.tables):
            raise InputError(f"layers= selects none of the layers {some_of(self.layout.layers)}.")
        return dataclasses.replace(
            self,
            layout=layout,
            sites={path: self.sites[path] for path in layout.layers},
            lookups=[lookup for lookup in self.lookups if lookup.leaf.path in paths],
        )

    def signature(self, path: str) -> Hashable:
        """Returns a key that is equal for layers with the same input rows."""
        return tuple(site.signature for site in self.sites[path])

    def run(
        self, params: PyTree, inputs: PyTree, layer_fn: Callable[[Site, Array], Array | None]
    ) -> PyTree:
        """Evaluates the model, and calls `layer_fn` on the input rows of each plain layer's site.

        `layer_fn` maps rows (n, width) to (n, outputs), or returns None to keep the layer's result.
        It must be pure, because it runs inside any `jax.checkpoint` that encloses the layer.
        """
        sites = {s.operand.route[0]: s for path in self.plain_layers for s in self.sites[path]}

        def apply(operation: Operation, operands: Sequence[Any]) -> Sequence[Any]:
            if site := sites.get(operation):
                outputs = layer_fn(site, site.rows(operands[site.operand.position]).squeeze(0))
                if outputs is not None:
                    return [site.result(outputs)]
            return operation(*operands)

        outputs = self.program.run(jax.tree.leaves((params, inputs)), apply)
        return jax.tree.unflatten(self.output_structure, outputs)

    def record(self, params: PyTree, inputs: PyTree) -> dict[Site | Lookup, Array]:
        """Runs the model, and returns the activations at each site and each lookup's indices."""
        uses, arguments = self.uses, jax.tree.leaves((params, inputs))
        _, values = self.program.record(arguments, [use.operand for use in uses])
        return {use: jnp.asarray(value) for use, value in zip(uses, values, strict=True)}


def trace_model(apply_fn: ApplyFn, params: PyTree, inputs: PyTree) -> TracedModel:
    """Traces `apply_fn(params, inputs)`, and gives every parameter a policy.

    A parameter is projected if its only uses are in dense products, convolutions and lookups, free
    if it does not reach the outputs, and frozen in every other case.

    Raises:
        InputError: If no parameter reaches the outputs, or `apply_fn` closes over one of them.
    """
    program, output_structure = trace_program(apply_fn, params, inputs)
    values = leaves_by_path(params)
    unused = [
        Leaf(path, jnp.shape(value), Policy.FREE, Role.UNUSED) for path, value in values.items()
    ]
    uses = follow_parameters(program, unused, len(jax.tree.leaves(inputs)))
    if not uses.leaves:
        raise InputError(
            "No parameter reaches the outputs of apply_fn(params, inputs), so nothing would be "
            "protected. Does it use parameters that it closes over, instead of its first argument?"
        )
    layout = Layout(()).tightened([*uses.leaves, *unused])
    # JAX stores a NumPy constant as a view, whose `base` is the original array.
    constants = {
        id(c) for value in program.constants.values() for c in (value, getattr(value, "base", None))
    }
    for leaf in layout.leaves:
        if leaf.policy != Policy.FROZEN and leaf.shape and id(values[leaf.path]) in constants:
            raise InputError(
                f"apply_fn closes over the parameter {leaf.path!r} instead of reading it from its "
                "first argument, so it would not be protected."
            )
        _warn_if_missed(leaf)
    sites = collections.defaultdict(list)
    for site in uses.sites:
        sites[site.leaf.path].append(site)
    tables = layout.tables
    return TracedModel(
        program,
        output_structure,
        layout,
        {path: sites[path] for path in layout.layers},
        [lookup for lookup in uses.lookups if lookup.leaf.path in tables],
    )


def join_layouts(old: Layout, new: Layout) -> Layout:
    """Merges the layouts of two tasks, and warns if that freezes a large projected layer."""
    if old.leaves and not old.by_path.keys() & new.by_path.keys():
        raise InputError(
            f"The earlier tasks' parameters, such as {old.leaves[0].path!r}, are not among the new "
            f"ones, such as {new.leaves[0].path!r}. Were their subspaces made for another model? "
            "If the parameters have only moved, call jaxcl.extend_protection first."
        )
    joint, layers = old.tightened(new.leaves), {**old.layers, **old.tables}
    for leaf in joint.leaves:
        if leaf.path in layers:
            _warn_if_missed(leaf)
    before, after = old.by_path, new.by_path

    def updated(leaf: Leaf) -> Leaf:
        if leaf.role == Role.OUTPUT_FACTOR and leaf.path not in after:
            return leaf.frozen(Role.DROPPED_FACTOR)
        uses = [before.get(leaf.path), after.get(leaf.path)][0 if before else 1 :]
        used = [use for use in uses if use and use.policy != Policy.FREE]
        is_partial = len(used) < len(uses) or any(use.is_partial for use in used)
        # Whether an adapter is still fresh is a matter of the newest task that uses it.
        is_marked = {Role.ZERO_FACTOR, Role.INPUT_FACTOR}.intersection(use.role for use in used)
        if is_marked:
            leaf = dataclasses.replace(leaf, role=used[-1].role, primitive=used[-1].primitive)
        return dataclasses.replace(leaf, is_partial=is_partial and leaf.policy == Policy.PROJECTED)

    return Layout(tuple(map(updated, joint.leaves)))


def is_missed_layer(leaf: Leaf) -> bool:
    """Returns whether a large matrix is frozen although it may well be a layer."""
    is_large = sum(size > 1 for size in leaf.shape) > 1 and math.prod(leaf.shape) >= _LARGE_MATRIX
    return is_large and leaf.policy == Policy.FROZEN and leaf.role not in _FROZEN_BY_DESIGN


def _warn_if_missed(leaf: Leaf) -> None:
    if is_missed_layer(leaf):
        NoRoomWarning.emit(
            f"Parameter {leaf.path!r} {leaf.shape} {leaf.reason}, so it will be frozen instead of "
            "projected."
        )
