"""Statistics of a task's layer inputs, and the pure functions that add one batch to them."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcl._tracing.layer_inputs import LayerInputs, read_layer_inputs
from jaxcl._tracing.layout import Layout, Leaf
from jaxcl._tracing.model import ApplyFn, join_layouts
from jaxcl._tracing.padding import MaskFn
from jaxcl._utils.checks import PerLayer, check_count
from jaxcl._utils.devices import replicated
from jaxcl._utils.eager import eager_check
from jaxcl._utils.pytrees import PyTree
from jaxcl.subspaces.energy import Moment, accumulate


class InputStatistics(struct.PyTreeNode):
    """Base class for statistics of the layers' inputs. Layers with the same input share an entry.

    Attributes:
        distinct: {path: value}, for the first layer that reads each input.
        lookups: {path: (rows,)}, how often each row of an embedding was read.
        layout: The policy of every parameter.
        aliases: (path, the first layer with the same input), for the other layers.
    """

    distinct: dict[str, Any]
    lookups: dict[str, Array]
    layout: Layout = struct.field(pytree_node=False)
    aliases: tuple[tuple[str, str], ...] = struct.field(pytree_node=False, default=())

    @classmethod
    def of(
        cls,
        layout: Layout,
        lookups: Mapping[str, Array],
        identify: Callable[[str], Hashable],
        make: Callable[[Leaf], Any],
    ) -> Self:
        """Builds the statistics, with one `make(leaf)` for all layers of equal `identify(path)`."""
        first: dict[Hashable, str] = {}
        sources = {path: first.setdefault(identify(path), path) for path in layout.layers}
        leaves = layout.layers
        inputs = {path: make(leaves[path]) for path in first.values()}
        aliases = tuple((path, source) for path, source in sources.items() if path != source)
        return cls(inputs, dict(lookups), layout, aliases)

    @property
    def sources(self) -> dict[str, str]:
        """The key in `distinct` of each layer's entry."""
        aliases = dict(self.aliases)
        return {path: aliases.get(path, path) for path in self.layout.layers}

    def _joined(self, other: Self, join: Callable[[Any, Any], Any]) -> Self:
        """Combines two sets of statistics. Layers share an entry only if they do so in both."""
        layout = join_layouts(self.layout, other.layout)
        pairs = [(part.sources, part.distinct) for part in (self, other)]

        def make(leaf: Leaf) -> Any:
            values = [
                inputs[sources[leaf.path]] for sources, inputs in pairs if leaf.path in sources
            ]
            return leaf.over_groups(join)(*values) if len(values) == 2 else values[0]

        lookups = {
            path: jnp.add(self.lookups.get(path, 0), other.lookups.get(path, 0))
            for path in layout.tables
        }
        return self.of(
            layout, lookups, lambda path: tuple(sources.get(path) for sources, _ in pairs), make
        )

    def check_finite(self) -> None:
        """Raises for the first layer whose inputs had a NaN or an infinity."""
        check_finite(self.distinct, self.layout)


class Moments(InputStatistics):
    """The uncentred second moment XᵀX of each layer's inputs X, from `collect_moments`."""

    @property
    def layers(self) -> dict[str, Moment]:
        """The `Moment` of each layer, by its path."""
        return {path: self.distinct[source] for path, source in self.sources.items()}

    def joined(self, other: Self) -> Self:
        """Returns the moments of both data sets together."""
        return self._joined(other, lambda a, b: jax.tree.map(jnp.add, a, b))


def _at_most(count: int, limit: int | None) -> int:
    return count if limit is None else min(count, limit)


class Reservoir(NamedTuple):
    """The rows (n, width) with the highest random priorities (n,). An empty place has −1."""

    rows: Array
    priorities: Array

    def joined(self, other: "Reservoir", size: int | None) -> "Reservoir":
        """Keeps the `size` rows of highest priority from both, and earlier rows among equals."""
        rows, priorities = jax.tree.map(lambda *parts: jnp.concatenate(parts), self, other)
        priorities, kept = jax.lax.top_k(priorities, _at_most(len(priorities), size))
        return Reservoir(rows[kept], priorities)


class Samples(InputStatistics):
    """A uniform sample of each layer's input rows, from `collect_samples`.

    A layer's rows are the transpose of the representation matrix R in the LMSP paper.
    """

    @property
    def layers(self) -> dict[str, Array]:
        """The rows (n, width) or (groups, n, width) of each layer. Missing rows are zero."""
        return {path: self.distinct[source].rows for path, source in self.sources.items()}

    def joined(self, other: Self, *, max_samples: int | None) -> Self:
        """Returns a sample of both data sets together, or all their rows if the limit is None."""
        return self._joined(other, lambda a, b: a.joined(b, max_samples))


def _from_batch(kind: type[Any], batch: LayerInputs, make: Callable[[Leaf], Any]) -> Any:
    return replicated(kind.of(batch.model.layout, batch.lookups(), batch.signature, make))


def update_moments(
    moments: Moments | None,
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    *,
    input_mask: MaskFn | None = None,
    batch_mean: bool = False,
    max_examples: PerLayer[int] | None = None,
) -> Moments:
    """Adds one batch to `moments`, which may be None. This is the step of `collect_moments`."""
    if batch_mean and input_mask is not None:
        raise ValueError("batch_mean cannot be combined with input_mask.")
    batch = read_layer_inputs(
        apply_fn,
        params,
        inputs,
        input_mask=input_mask,
        max_examples=max_examples,
        batch_mean=batch_mean,
    )
    batch.model.layout.check_widths()

    def add(moment: Moment, rows: Array, is_real: Array) -> Moment:
        return accumulate(moment, rows).replace(count=moment.count + jnp.sum(is_real))

    def measure(leaf: Leaf) -> Moment:
        return batch.fold(leaf.path, add, Moment.zero(leaf.width, stack=leaf.stack))

    new = _from_batch(Moments, batch, measure)
    return new if moments is None else moments.joined(new)


def update_samples(
    key: Array,
    samples: Samples | None,
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    *,
    max_samples: int | None = 300,
    input_mask: MaskFn | None = None,
    max_examples: PerLayer[int] | None = None,
) -> Samples:
    """Adds one batch to `samples`, which may be None. This is the step of `collect_samples`."""
    if max_samples is not None:
        check_count("max_samples", max_samples)
    batch = read_layer_inputs(
        apply_fn, params, inputs, input_mask=input_mask, max_examples=max_examples
    )
    keys = layer_keys(key, batch.model.layout)

    def add(state: tuple[Array, Reservoir], rows: Array, is_real: Array) -> tuple[Array, Reservoir]:
        (key, draw_key), kept = jax.random.split(state[0]), state[1]
        # Without a limit all rows get the same priority, and so keep their order.
        draws = jnp.zeros(is_real.shape, jnp.float32)
        if max_samples is not None:
            draws = jax.random.uniform(draw_key, is_real.shape, jnp.float32)
        draws = jnp.where(is_real, draws, -1)
        # A bad row always wins its place, so that it is reported and not sampled away.
        draws = jnp.where(jnp.all(jnp.isfinite(rows), axis=1), draws, 2)
        return key, kept.joined(Reservoir(rows, draws), len(kept.priorities))

    def draw(leaf: Leaf) -> Reservoir:
        shape = (*leaf.stack, _at_most(batch.row_count(leaf.path), max_samples))
        empty = Reservoir(jnp.zeros((*shape, leaf.width), "float32"), -jnp.ones(shape, "float32"))
        return batch.fold(leaf.path, add, (keys[leaf.path], empty))[1]

    new = _from_batch(Samples, batch, draw)
    return new if samples is None else samples.joined(new, max_samples=max_samples)


def layer_keys(key: Array, layout: Layout) -> dict[str, Array]:
    """Returns an independent key for each layer, or a stack of keys if it has groups."""
    keys = {}
    for index, (path, leaf) in enumerate(layout.layers.items()):
        own = jax.random.fold_in(key, index)
        keys[path] = jax.random.split(own, leaf.stack) if leaf.stack else own
    return keys


@eager_check
def check_finite(layers: Mapping[str, PyTree], layout: Layout, *, what: str = "inputs") -> None:
    """Raises for the first layer with a NaN or an infinity. Traced values are not checked."""
    for path in layout.layers:
        for array in jax.tree.leaves(layers.get(path)):
            if not np.isfinite(array).all():
                raise ValueError(
                    f"The {what} of layer {path!r} are NaN, infinite or too large for float32."
                )
