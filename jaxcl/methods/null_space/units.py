"""Finds the parameters that make up the units that LRFR may prune."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxcl._tracing.model import TracedModel
from jaxcl._tracing.topology import output_layers
from jaxcl.errors import InputError, JaxclWarning


class Units(NamedTuple):
    """One layer's units, which lie on the last axis of all `paths` and are ranked by one."""

    ranked: str
    paths: tuple[str, ...]


def find_units(model: TracedModel, named: Sequence[Sequence[str]], *, ranking: str) -> list[Units]:
    """Checks the `named` sets of parameters, or else takes every hidden layer with its bias.

    A layer is hidden if its result reaches the outputs only through another layer. A set is
    left out if it lacks what ranks it: a matrix for "columns", or else a vector.
    """
    layout, outputs = model.layout, output_layers(model)
    leaves = layout.by_path
    if not named and ranking == "columns":
        named = [
            [path, *({path.rpartition("/")[0] + "/bias"} & leaves.keys())]
            for path, leaf in layout.layers.items()
            if not (path in outputs or leaf.stack or len(leaf.shape) - 1 in (leaf.input_axes or ()))
        ]
    found = []
    for paths in named:
        if isinstance(paths, str) or (unknown := [p for p in paths if p not in leaves]):
            unknown = [paths] if isinstance(paths, str) else unknown
            raise InputError(
                f"units must be lists of paths among {list(leaves)}, got {unknown[0]!r}."
            )
        if len({leaves[path].shape[-1:] for path in paths} - {()}) != 1:
            raise InputError(f"The units {list(paths)} differ in the size of their last axis.")
        # Zeroing a step along an input axis would turn it out of the null space.
        if inputs := [p for p in paths if len(leaves[p].shape) - 1 in (leaves[p].input_axes or ())]:
            raise InputError(
                f"units must lie on a last axis of outputs, but {inputs} has inputs there."
            )
        if heads := sorted(outputs.intersection(paths)):
            JaxclWarning.emit(
                f"units names {heads}, whose results are outputs of the model. Pruning will set "
                "some of those outputs to zero."
            )
        is_matrix = ranking == "columns"
        if ranked := [path for path in paths if (len(leaves[path].shape) > 1) == is_matrix]:
            found.append(Units(ranked[0], tuple(paths)))
    if not found:
        raise InputError(
            f"ranking={ranking!r} finds no units to prune. Name each hidden layer's parameters, "
            'as in units=[["dense/kernel", "norm/scale", "norm/bias"]].'
        )
    return found
