"""Statistics of a task's layer inputs, as the collectors return them."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxcl._protection.collect.marks import Marks
from jaxcl._tracing.layout import Layout, Leaf
from jaxcl._tracing.model import join_layouts
from jaxcl._utils.eager import eager_check, is_finite
from jaxcl._utils.pytrees import PyTree, with_later_fields
from jaxcl.errors import InputError
from jaxcl.subspaces.moments import AnyMoment


class InputStatistics(struct.PyTreeNode):
    """Base class for statistics of the layers' inputs. Layers with the same input share an entry.

    Attributes:
        distinct: {path: value}, for the first layer that reads each input.
        lookups: {path: (rows,)}, how often each row of an embedding was read.
        layout: The policy of every parameter.
        aliases: (path, the first layer with the same input), for the other layers.
        marks: Projections of the weights at which they were collected, if those are known.
    """

    distinct: dict[str, Any]
    lookups: dict[str, Array]
    layout: Layout = struct.field(pytree_node=False)
    aliases: tuple[tuple[str, str], ...] = struct.field(pytree_node=False, default=())
    marks: Marks | None = None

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

    def _joined(self, other: Self, join: Callable[[Leaf, Any, Any], Any]) -> Self:
        """Combines two sets of statistics. Layers share an entry only if they do so in both."""
        layout = join_layouts(self.layout, other.layout)
        pairs = [(part.sources, part.distinct) for part in (self, other)]

        def make(leaf: Leaf) -> Any:
            values = [
                inputs[sources[leaf.path]] for sources, inputs in pairs if leaf.path in sources
            ]
            return join(leaf, *values) if len(values) == 2 else values[0]

        lookups = {
            path: jnp.add(self.lookups.get(path, 0), other.lookups.get(path, 0))
            for path in layout.tables
        }
        joint = self.of(
            layout, lookups, lambda path: tuple(sources.get(path) for sources, _ in pairs), make
        )
        # If the weights have changed in between, the earlier ones are those that must be refused.
        return joint.replace(marks=other.marks if self.marks is None else self.marks)

    def check_finite(self) -> None:
        """Raises for the first layer whose inputs had a NaN or an infinity."""
        check_finite(self.distinct, self.layout)


def add_moments(leaf: Leaf, first: AnyMoment, second: AnyMoment) -> AnyMoment:
    """Adds two moments of a layer. A statistic that one of them lacks is left out."""
    shapes = [jax.tree.leaves(moment)[0].shape for moment in (first, second)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"The moments of layer {leaf.path!r} have the shapes {shapes}, and cannot be added. "
            "Collect them with the same sketch_rank."
        )
    lacking = [name for m in (first, second) for name, value in vars(m).items() if value is None]
    unknown = dict.fromkeys([*lacking, "variation"])  # Shares do not add up.
    return jax.tree.map(jnp.add, first.replace(**unknown), second.replace(**unknown))


@with_later_fields
class Moments(InputStatistics):
    """The uncentred second moment XᵀX of each layer's inputs X, from `collect_moments`.

    Attributes:
        is_normalized: Whether each row was scaled to norm 1.
    """

    is_normalized: bool = struct.field(pytree_node=False, default=False)

    @property
    def layers(self) -> dict[str, Any]:
        """The `Moment` of each layer by its path, or its `Sketch` under `sketch_rank=`."""
        return {path: self.distinct[source] for path, source in self.sources.items()}

    def joined(self, other: Self, add: Callable[..., AnyMoment] = add_moments) -> Self:
        """Returns the moments of both data sets together, as `add(leaf, own, other)` sums them."""
        if self.is_normalized != other.is_normalized:
            raise InputError(
                "Moments from normalize=True cannot be added to others, because one kind would "
                "drown out the other. Collect all of them alike."
            )
        return self._joined(other, add).replace(is_normalized=self.is_normalized)


class Reservoir(NamedTuple):
    """The rows (n, width) with the highest random priorities (n,). An empty place has −1."""

    rows: Array
    priorities: Array

    def joined(self, other: "Reservoir", size: int | None) -> "Reservoir":
        """Keeps the `size` rows of highest priority from both, and earlier rows among equals."""
        rows, priorities = jax.tree.map(lambda *parts: jnp.concatenate(parts), self, other)
        priorities, kept = jax.lax.top_k(priorities, min(len(priorities), size or len(priorities)))
        return Reservoir(rows[kept], priorities)


@with_later_fields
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
        join = functools.partial(Reservoir.joined, size=max_samples)
        return self._joined(other, lambda leaf, *both: leaf.over_groups(join)(*both))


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
            if not is_finite(array):
                raise InputError(
                    f"The {what} of layer {path!r} are NaN, infinite or too large for float32. If "
                    "a protected step has made the weights NaN, call its optimizer.update outside "
                    "jit to see the cause."
                )
