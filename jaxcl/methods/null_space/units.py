"""Which parameters make up a layer's units, and which units a task keeps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxcl._tracing.layout import Layout


class Units(NamedTuple):
    """Units that are ranked by the parameter `ranked`, and lie on the last axis of all `paths`."""

    ranked: str
    paths: tuple[str, ...]


def find_units(layout: Layout, named: Sequence[Sequence[str]], *, ranking: str) -> list[Units]:
    """Checks the `named` sets of parameters, or else takes every hidden layer with its bias.

    A set is left out if it lacks what ranks it: a matrix for "columns", or else a vector.
    """
    leaves = layout.by_path
    if not named and ranking == "columns":
        named = [
            [path, *({path.rpartition("/")[0] + "/bias"} & leaves.keys())]
            for path, leaf in list(layout.layers.items())[: None if _has_table_head(layout) else -1]
            if not leaf.stack and len(leaf.shape) - 1 not in (leaf.input_axes or ())
        ]
    found = []
    for paths in named:
        if isinstance(paths, str) or (unknown := [p for p in paths if p not in leaves]):
            unknown = [paths] if isinstance(paths, str) else unknown
            raise ValueError(
                f"units must be lists of paths among {list(leaves)}, got {unknown[0]!r}."
            )
        if len({leaves[path].shape[-1:] for path in paths} - {()}) != 1:
            raise ValueError(f"The units {list(paths)} differ in the size of their last axis.")
        # Zeroing a step along an input axis would turn it out of the null space.
        if inputs := [p for p in paths if len(leaves[p].shape) - 1 in (leaves[p].input_axes or ())]:
            raise ValueError(
                f"units must lie on a last axis of outputs, but {inputs} has inputs there."
            )
        is_matrix = ranking == "columns"
        if ranked := [path for path in paths if (len(leaves[path].shape) > 1) == is_matrix]:
            found.append(Units(ranked[0], tuple(paths)))
    if not found:
        raise ValueError(
            f"ranking={ranking!r} finds no units to prune. Name each hidden layer's parameters, "
            'as in units=[["dense/kernel", "norm/scale", "norm/bias"]].'
        )
    return found


def _has_table_head(layout: Layout) -> bool:
    """Whether a lookup, such as of stacked heads, follows the last layer."""
    order = list(layout.by_path)
    return any(order.index(path) > order.index(list(layout.layers)[-1]) for path in layout.tables)


def keep_strongest(
    scores: Mapping[str, np.ndarray], *, keep: float, jointly: bool
) -> dict[str, np.ndarray]:
    """Masks of the strongest share `keep` of each layer's units, or of all. None is left empty."""

    def strongest(values: np.ndarray) -> np.ndarray:
        places = np.argsort(np.argsort(-values, kind="stable"))
        return places < max(1, round(keep * len(values)))

    if not jointly:
        return {path: strongest(values) for path, values in scores.items()}
    ends = np.cumsum([len(values) for values in scores.values()])
    masks = np.split(strongest(np.concatenate(list(scores.values()))), ends[:-1])
    return {
        path: mask | (np.arange(len(mask)) == np.argmax(scores[path]))
        for path, mask in zip(scores, masks, strict=True)
    }
