"""Matches the leaves that an optimizer sees to the leaves that were traced."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax

from jaxcl._tracing.layout import Layout, Policy
from jaxcl._utils.checks import some_of
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl._utils.selectors import Selector, is_absent, select_by_glob, selected
from jaxcl.errors import InputError


def _check_globs(layout: Layout, matches: Mapping[str, set[str]]) -> None:
    """Raises for a glob like "head*" that is meant for a new head, but frees the old ones too."""
    used = {leaf.path for leaf in layout.leaves if leaf.policy != Policy.FREE}
    for glob, matched in matches.items():
        if glob and matched - used and (old := matched & (layout.layers | layout.tables).keys()):
            raise InputError(
                f"free={glob!r} matches new parameters, but would also end the protection of "
                f"{sorted(old)}. Name those apart if that is meant."
            )


def _hidden(layout: Layout, nodes: Mapping[str, Any]) -> list[str]:
    """Returns the traced leaves that lie at or below a node that a mask has taken out."""
    absent = tuple(f"{path}/" for path, node in nodes.items() if is_absent(node))
    return [leaf.path for leaf in layout.leaves if f"{leaf.path}/".startswith(absent)]


def check_none_hidden(
    layout: Layout, tree: PyTree, *, free: Selector, place: str = "inside jaxcl.constrain"
) -> None:
    """Raises for used leaves that `optax.masked` or `multi_transform` sends past a projection."""
    nodes, leaves = leaves_by_path(tree, is_leaf=is_absent), layout.by_path
    masked = {path: node for path, node in nodes.items() if isinstance(node, optax.MaskedNode)}
    declared = selected("free", free, tree)
    undeclared = {path: node for path, node in masked.items() if path not in declared}
    if exposed := [p for p in _hidden(layout, undeclared) if leaves[p].policy != Policy.FREE]:
        raise InputError(
            f"A mask hides {exposed} from this projection, so it cannot protect them. Put the "
            f"masked optimizer {place} or, if something else holds them still, name them in free=."
        )


def resolve_policies(
    layout: Layout, tree: PyTree, *, free: Selector, frozen: Selector
) -> Mapping[str, Policy]:
    """Returns the policy of each leaf of `tree`, with the user's overrides.

    Raises:
        InputError: If the tree is not the one that was traced, or an override is unclear.
    """
    nodes = leaves_by_path(tree, is_leaf=is_absent)
    free_matches = select_by_glob("free", free, tree)
    _check_globs(layout, free_matches)
    freed = set[str]().union(*free_matches.values())
    declared_frozen = selected("frozen", frozen, tree)
    if both := freed & declared_frozen:
        raise InputError(f"Parameters {sorted(both)} are declared both free and frozen.")

    # Inside `optax.masked` a leaf may be hidden. One that is simply missing is a mistake.
    hidden = _hidden(layout, nodes)
    for path in layout.layers | layout.tables:
        if path not in nodes and path not in hidden:
            raise InputError(
                f"The subspaces protect {path!r}, which is not among the parameters "
                f"{some_of(nodes)}. Collect them with the tree that the optimizer sees. If that "
                "has changed, or is only a part of the model, call jaxcl.extend_protection."
            )

    traced, policies = layout.by_path, {}
    for path, node in nodes.items():
        if is_absent(node):
            continue
        if path in freed or path in declared_frozen:
            policies[path] = Policy.FREE if path in freed else Policy.FROZEN
        elif path not in traced:
            raise InputError(
                f"Parameter {path!r} was not there when the old tasks were traced. Call "
                "jaxcl.extend_protection, which protects them from a new adapter or head. Naming "
                "it in free= is safe only if none of their outputs depends on it."
            )
        elif jnp.shape(node) != traced[path].shape:
            raise InputError(
                f"Parameter {path!r} has shape {jnp.shape(node)}, but the subspaces were made for "
                f"{traced[path].shape}. If it has grown, call jaxcl.extend_protection."
            )
        else:
            policies[path] = traced[path].policy
    return policies
