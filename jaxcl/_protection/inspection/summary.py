"""Prints the protection of a whole model on one screen."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from tabulate import tabulate

from jaxcl._protection.inspection.curvature_summary import describe_curvature
from jaxcl._protection.inspection.diagnostics import Diagnosis, diagnose
from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.projection.null_rule import NullSpaces, protected_part
from jaxcl._protection.projection.spaces import NO_ROOM_ADVICE, Subspaces
from jaxcl._tracing.layout import ZERO_FACTOR, Layout, Leaf, Policy
from jaxcl._tracing.model import is_missed_layer
from jaxcl._utils.pytrees import PyTree, tree_nbytes
from jaxcl._utils.selectors import Selector

_NUMBER = re.compile(r"(\d+)")


def summary(
    subspaces: Subspaces | NullSpaces | Curvature,
    params: PyTree = None,
    *,
    free: Selector = None,
    frozen: Selector = None,
) -> str:
    """Returns a printable overview of what `diagnose` finds, with the same arguments.

    It starts with what needs attention, and goes on with the trainable share of the model and the
    bytes that are held. In the table that follows, repeated blocks share a row.

    For a curvature, the table shows which parameters are limited, and how many eigenvectors their
    factors of the inputs and of the outputs keep.
    """
    if isinstance(subspaces, Curvature):
        sentences, cells = describe_curvature(subspaces, params, free=free, frozen=frozen)
        groups = group_paths(cells, cells.__getitem__)
        rows = [[name, *cells[paths[0]]] for name, paths in groups.items()]
        header = ["Parameter", "Shape", "Policy", "Eigenvectors", "Because it"]
    else:
        protected = protected_part("subspaces", subspaces)
        leaves = diagnose(protected, params, free=free, frozen=frozen)
        rows = [_row(name, group) for name, group in _grouped(leaves).items()]
        header = ["Parameter", "Shape", "Policy", "Rank", "Room", "Because it"]
        sentences = [*_attention(protected.layout, leaves), _totals(subspaces, leaves)]
    paragraphs = [textwrap.fill(text, 100, break_on_hyphens=False) for text in sentences]
    return "\n\n".join([*paragraphs, tabulate(rows, header, "github", disable_numparse=True)])


def group_paths(paths: Iterable[str], kind: Callable[[str], Any]) -> dict[str, list[str]]:
    """Groups the paths of one `kind` that differ only in numbers, under names like "block{0-5}"."""
    groups: dict[Any, list[str]] = {}
    for path in paths:
        groups.setdefault((_NUMBER.sub("0", path), kind(path)), []).append(path)
    return {_joint_name(group): group for group in groups.values()}


def _joint_name(paths: Sequence[str]) -> str:
    def join(parts: Sequence[str]) -> str:
        if len(set(parts)) == 1:
            return parts[0]
        runs: list[list[int]] = []
        for number in sorted(set(map(int, parts))):
            if not runs or runs[-1][-1] != number - 1:
                runs.append([])
            runs[-1].append(number)
        return "{" + ",".join(_span(run, str) for run in runs) + "}"

    return "".join(map(join, zip(*map(_NUMBER.split, paths), strict=True)))


def _span(values: Sequence[Any], show: Callable[[Any], str]) -> str:
    return "-".join(dict.fromkeys((show(min(values)), show(max(values)))))


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def _grouped(leaves: Mapping[str, Diagnosis]) -> dict[str, list[Diagnosis]]:
    groups = group_paths(leaves, lambda path: (*leaves[path][:3], leaves[path].full_rank))
    return {name: [leaves[path] for path in paths] for name, paths in groups.items()}


def _row(name: str, group: Sequence[Diagnosis]) -> list[str]:
    first, ranks = group[0], [leaf.rank for leaf in group]
    return [
        name,
        "×".join(map(str, first.shape)),
        first.policy.name.lower(),
        "" if first.rank is None else f"{_span(ranks, str)} of {first.full_rank}",
        _span([leaf.room for leaf in group], _percent),
        first.reason,
    ]


def _attention(layout: Layout, leaves: Mapping[str, Diagnosis]) -> Iterator[str]:
    """Yields a sentence for each kind of parameter that may not do what the user expects."""
    used = {leaf.path for leaf in layout.leaves if leaf.policy != Policy.FREE}

    def is_missed(path: str, leaf: Diagnosis) -> bool:
        is_chosen = leaf.reason.endswith("=")  # An option, such as layers=, has frozen it.
        return not is_chosen and is_missed_layer(Leaf(path, *leaf[:3]))

    concerns: dict[str, Callable[[str, Diagnosis], bool]] = {
        "Old tasks use {}, which free= leaves unprotected.": lambda path, leaf: (
            path in used and leaf.reason == "is named in free="
        ),
        "The fresh adapters {} cannot learn until you call jaxcl.extend_protection.": (
            lambda _, leaf: leaf.reason == ZERO_FACTOR
        ),
        f"No room is left in {{}}. {NO_ROOM_ADVICE}": lambda _, leaf: (
            leaf.rank is not None and not leaf.room and leaf.reason != ZERO_FACTOR
        ),
        "The matrices {} are frozen, because their use is not that of a known layer.": (
            lambda path, leaf: leaf.reason != ZERO_FACTOR and is_missed(path, leaf)
        ),
    }
    for sentence, applies in concerns.items():
        if paths := [path for path, leaf in leaves.items() if applies(path, leaf)]:
            yield sentence.format(", ".join(group_paths(paths, lambda _: None)))


def _totals(spaces: Subspaces | NullSpaces, leaves: Mapping[str, Diagnosis]) -> str:
    protected = protected_part("subspaces", spaces)
    size = sum(math.prod(leaf.shape) for leaf in leaves.values())
    room = sum(leaf.room * math.prod(leaf.shape) for leaf in leaves.values())
    kept = [path for path, leaf in leaves.items() if leaf.policy != Policy.FROZEN]
    # Layers with one input share their arrays here, but each has a copy in an optimizer's state.
    distinct = {id(array): array for array in jax.tree.leaves(spaces)}
    in_state = tree_nbytes([(protected.layers.get(p), protected.lookups.get(p)) for p in kept])
    return (
        f"{int(protected.task_count)} task(s) are protected, and {100 * room / size:.3g}% of the "
        f"{size:,} parameters' degrees of freedom can still change. With their padding, these "
        f"spaces hold {tree_nbytes(distinct):,} bytes, and an optimizer's state {in_state:,} more."
    )
