"""Matches the leaves that an optimizer sees to the leaves that were traced."""

import fnmatch
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcl._tracing.layout import Layout, Policy
from jaxcl._utils.pytrees import PyTree, leaves_by_path

# Globs on "/"-joined paths, or an optax-style mask: a prefix tree of bools, or a function to one.
Selector = str | Sequence[str] | PyTree | Callable[[PyTree], PyTree]


def _is_absent(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def _select(name: str, selector: Selector, tree: PyTree) -> dict[str, set[str]]:
    """Returns the paths that each glob matches. A mask counts as one glob with no name."""
    if selector is None:
        return {}
    paths = leaves_by_path(tree, is_leaf=_is_absent)
    globs = [selector] if isinstance(selector, str) else selector
    if isinstance(globs, list | tuple | set) and all(isinstance(glob, str) for glob in globs):
        matches = {glob: {p for p in paths if fnmatch.fnmatchcase(p, glob)} for glob in globs}
        for glob, matched in matches.items():
            if not matched:
                raise ValueError(f"{name}={glob!r} matches none of the parameters {list(paths)}.")
        return matches
    # A mask may itself be a model, and so be callable.
    mask: Any = selector
    if callable(mask) and jax.tree_util.all_leaves([mask]):
        mask = mask(tree)
    if not all(isinstance(flag, bool | np.bool_) for flag in jax.tree.leaves(mask)):
        raise TypeError(f"{name} must be globs or a tree of bools, got {selector!r}.")

    def spread(flag: bool | None, part: PyTree) -> PyTree:
        return jax.tree.map(lambda _: bool(flag), part, is_leaf=_is_absent)

    try:
        flags = jax.tree.map(spread, mask, tree, is_leaf=_is_absent)
    except ValueError as error:
        raise ValueError(f"The mask {name} is not a prefix of the parameters: {error}") from None
    return {"": {path for path, flag in leaves_by_path(flags).items() if flag}}


def selected(name: str, selector: Selector, tree: PyTree) -> set[str]:
    """Returns the paths of `tree` that the option `name` selects."""
    return set[str]().union(*_select(name, selector, tree).values())


def _warn_of_broad_globs(layout: Layout, matches: Mapping[str, set[str]]) -> None:
    """Warns of a glob like "head*" that is meant for a new head, but frees the old ones too."""
    used = {leaf.path for leaf in layout.leaves if leaf.policy != Policy.FREE}
    for glob, matched in matches.items():
        if glob and matched - used and (old := matched & (layout.layers | layout.tables).keys()):
            warnings.warn(
                f"free={glob!r} matches new parameters, but also ends the protection of "
                f"{sorted(old)}. Name those apart if that is meant.",
                stacklevel=2,
            )


def _hidden(layout: Layout, nodes: Mapping[str, Any]) -> list[str]:
    """Returns the traced leaves that lie at or below a node that a mask has taken out."""
    absent = tuple(f"{path}/" for path, node in nodes.items() if _is_absent(node))
    return [leaf.path for leaf in layout.leaves if f"{leaf.path}/".startswith(absent)]


def warn_of_hidden_leaves(layout: Layout, tree: PyTree, *, free: Selector) -> None:
    """Warns of used leaves that `optax.masked` or `multi_transform` sends past a projection."""
    nodes, leaves = leaves_by_path(tree, is_leaf=_is_absent), layout.by_path
    masked = {path: node for path, node in nodes.items() if isinstance(node, optax.MaskedNode)}
    declared = selected("free", free, tree)
    undeclared = {path: node for path, node in masked.items() if path not in declared}
    if exposed := [p for p in _hidden(layout, undeclared) if leaves[p].policy != Policy.FREE]:
        warnings.warn(
            f"A mask hides {exposed} from this projection, so it does not protect them. Put the "
            "masked optimizer inside jaxcl.constrain or, if something else holds them still, name "
            "them in free=.",
            stacklevel=3,
        )


def resolve_policies(
    layout: Layout, tree: PyTree, *, free: Selector, frozen: Selector
) -> Mapping[str, Policy]:
    """Returns the policy of each leaf of `tree`, with the user's overrides.

    Raises:
        ValueError: If the tree is not the one that was traced, or an override is unclear.
    """
    nodes = leaves_by_path(tree, is_leaf=_is_absent)
    free_matches = _select("free", free, tree)
    _warn_of_broad_globs(layout, free_matches)
    freed = set[str]().union(*free_matches.values())
    declared_frozen = selected("frozen", frozen, tree)
    if both := freed & declared_frozen:
        raise ValueError(f"Parameters {sorted(both)} are declared both free and frozen.")

    # Inside `optax.masked` a leaf may be hidden. One that is simply missing is a mistake.
    hidden = _hidden(layout, nodes)
    for path in layout.layers | layout.tables:
        if path not in nodes and path not in hidden:
            raise ValueError(
                f"The subspaces protect {path!r}, which is not among the parameters "
                f"{list(nodes)}. Collect them with the tree that the optimizer sees."
            )

    traced, policies = layout.by_path, {}
    for path, node in nodes.items():
        if _is_absent(node):
            continue
        if path in freed or path in declared_frozen:
            policies[path] = Policy.FREE if path in freed else Policy.FROZEN
        elif path not in traced:
            raise ValueError(
                f"Parameter {path!r} was not there when the old tasks were traced. Create it "
                f"before the first task, or declare it: project_gradients(..., free={path!r})."
            )
        elif jnp.shape(node) != traced[path].shape:
            raise ValueError(
                f"Parameter {path!r} has shape {jnp.shape(node)}, but the subspaces were made for "
                f"{traced[path].shape}."
            )
        else:
            policies[path] = traced[path].policy
    return policies
