"""Prints the protection of a whole model on one screen."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from tabulate import tabulate

from jaxcl._protection.inspection.diagnostics import Diagnosis, diagnose
from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.projection.null_rule import NullSpaces, protected_part
from jaxcl._protection.projection.spaces import NO_ROOM_ADVICE, Subspaces
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.model import is_missed_layer
from jaxcl._tracing.roles import Role
from jaxcl._utils.pytrees import PyTree, tree_nbytes
from jaxcl._utils.selectors import Selector

_NO_KNOWN_LAYER = (Role.UNKNOWN_USE, Role.MIXED_AXES, Role.SCALE, Role.OUTPUT)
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

    For a curvature, "Rank" shows how many eigenvectors the factors of a layer's inputs and of its
    outputs keep, or how many rows of an embedding are frozen.
    """
    leaves = diagnose(subspaces, params, free=free, frozen=frozen)
    protection = subspaces.protected if isinstance(subspaces, NullSpaces) else subspaces
    groups = group_paths(leaves, lambda path: (*leaves[path][:3], _most(protection, path, leaves)))
    rows = [[name, *_cells(protection, paths, leaves)] for name, paths in groups.items()]
    size = sum(math.prod(leaf.shape) for leaf in leaves.values())
    room = sum(leaf.room * math.prod(leaf.shape) for leaf in leaves.values())
    totals = (
        f"{int(protection.task_count)} task(s) are protected, and {100 * room / size:.3g}% of the "
        f"{size:,} parameters' degrees of freedom can still change. {_sizes(subspaces, leaves)}"
    )
    sentences = [*_attention(protection, leaves), totals]
    paragraphs = [textwrap.fill(text, 100, break_on_hyphens=False) for text in sentences]
    header = ["Parameter", "Shape", "Policy", "Rank", "Room", "Because it"]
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


def _most(protection: Subspaces | Curvature, path: str, leaves: Mapping[str, Diagnosis]) -> str:
    """Returns a parameter's full rank, or the sizes of the two factors that limit it."""
    is_limited = isinstance(protection, Curvature) and leaves[path].policy == Policy.PROJECTED
    factors = protection.layers.get(path, ())[:2] if is_limited else ()
    sizes = ", ".join(f"{f.vectors.shape[-1]} of {f.vectors.shape[-2]}" for f in factors)
    return sizes or str(leaves[path].full_rank or "")


def _cells(
    protection: Subspaces | Curvature, paths: Sequence[str], leaves: Mapping[str, Diagnosis]
) -> list[str]:
    """Returns the row that some parameters of one kind share."""
    first, group = leaves[paths[0]], [leaves[path] for path in paths]
    policy, rank = first.policy.name.lower(), _most(protection, paths[0], leaves)
    if first.rank is not None:
        rank = f"{_span([leaf.rank for leaf in group], str)} of {rank}"
    if isinstance(protection, Curvature) and first.policy == Policy.PROJECTED:
        policy = "limited"
    room = _span([leaf.room for leaf in group], _percent)
    return ["×".join(map(str, first.shape)), policy, rank, room, first.reason]


def _attention(protection: Subspaces | Curvature, leaves: Mapping[str, Diagnosis]) -> Iterator[str]:
    """Yields a sentence for each kind of parameter that may not do what the user expects."""
    used = {leaf.path for leaf in protection.layout.leaves if leaf.policy != Policy.FREE}
    advice = "" if isinstance(protection, Curvature) else NO_ROOM_ADVICE
    concerns: dict[str, Callable[[str, Diagnosis], bool]] = {
        "Old tasks use {}, which free= leaves unprotected.": lambda path, leaf: (
            path in used and leaf.role == Role.DECLARED_FREE
        ),
        "The fresh adapters {} cannot learn until you call jaxcl.extend_protection.": (
            lambda _, leaf: leaf.role == Role.ZERO_FACTOR
        ),
        f"No room is left in {{}}. {advice}": lambda _, leaf: (
            leaf.rank is not None and not leaf.room and leaf.role != Role.ZERO_FACTOR
        ),
        "The limit cannot bound a change of {}, so they are frozen.": (
            lambda _, leaf: leaf.role == Role.BLIND
        ),
        "The matrices {} are frozen, because their use is not that of a known layer.": (
            lambda path, leaf: (
                leaf.role in _NO_KNOWN_LAYER
                and is_missed_layer(Leaf(path, leaf.shape, leaf.policy, leaf.role))
            )
        ),
    }
    for sentence, applies in concerns.items():
        if paths := [path for path, leaf in leaves.items() if applies(path, leaf)]:
            yield sentence.format(", ".join(group_paths(paths, lambda _: None)))


def _sizes(spaces: Subspaces | NullSpaces | Curvature, leaves: Mapping[str, Diagnosis]) -> str:
    if isinstance(spaces, Curvature):
        return (
            f"A task passes through at most {int(spaces.depth)} layer(s). The curvature holds "
            f"{spaces.nbytes:,} bytes, of which {tree_nbytes(spaces.reference):,} are the "
            "reference parameters."
        )
    protected = protected_part("subspaces", spaces)
    kept = [path for path, leaf in leaves.items() if leaf.policy != Policy.FROZEN]
    # Layers with one input share their arrays here, but each has a copy in an optimizer's state.
    distinct = {id(array): array for array in jax.tree.leaves(spaces)}
    in_state = tree_nbytes([(protected.layers.get(p), protected.lookups.get(p)) for p in kept])
    return (
        f"With their padding, these spaces hold {tree_nbytes(distinct):,} bytes, and an "
        f"optimizer's state {in_state:,} more."
    )
