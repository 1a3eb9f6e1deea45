"""Selects parameters by globs on their paths, or by an optax-style mask."""

import fnmatch
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxcl._utils.checks import some_of
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.errors import InputError

# Globs on "/"-joined paths, or an optax-style mask: a prefix tree of bools, or a function to one.
Selector = str | Sequence[str] | PyTree | Callable[[PyTree], PyTree]


def is_absent(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def _globs(selector: Selector) -> Collection[str] | None:
    globs = [selector] if isinstance(selector, str) else selector
    is_globs = isinstance(globs, list | tuple | set) and all(isinstance(g, str) for g in globs)
    return globs if is_globs else None  # type: ignore[return-value]


def matching_paths(selector: Selector, paths: Collection[str]) -> set[str]:
    """Returns the paths that match any of a selector's globs. A mask matches none."""
    return {p for glob in _globs(selector) or () for p in paths if fnmatch.fnmatchcase(p, glob)}


def select_by_glob(name: str, selector: Selector, tree: PyTree) -> dict[str, set[str]]:
    """Returns the paths that each glob matches. A mask counts as one glob with no name."""
    if selector is None:
        return {}
    paths = leaves_by_path(tree, is_leaf=is_absent)
    if (globs := _globs(selector)) is not None:
        matches = {glob: matching_paths(glob, paths) for glob in globs}
        for glob, matched in matches.items():
            if not matched:
                raise InputError(
                    f"{name}={glob!r} matches none of the parameters {some_of(paths)}."
                )
        return matches
    if isinstance(selector, type) and issubclass(selector, nnx.Variable):
        variables = jax.tree.map(
            lambda node: jax.tree.map(lambda _: isinstance(node, selector), node),
            tree,
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )
        if not (found := {path for path, flag in leaves_by_path(variables).items() if flag}):
            raise InputError(f"{name} finds no {selector.__name__} here. Give globs instead.")
        return {"": found}
    # A mask may itself be a model, and so be callable.
    mask: Any = selector
    if callable(mask) and jax.tree_util.all_leaves([mask]):
        mask = mask(tree)
    if not all(isinstance(flag, bool | np.bool_) for flag in jax.tree.leaves(mask)):
        raise TypeError(f"{name} must be globs or a tree of bools, got {selector!r}.")

    def spread(flag: bool | None, part: PyTree) -> PyTree:
        return jax.tree.map(lambda _: bool(flag), part, is_leaf=is_absent)

    try:
        flags = jax.tree.map(spread, mask, tree, is_leaf=is_absent)
    except ValueError as error:
        raise InputError(f"The mask {name} is not a prefix of the parameters: {error}") from None
    return {"": {path for path, flag in leaves_by_path(flags).items() if flag}}


def selected(name: str, selector: Selector, tree: PyTree) -> set[str]:
    """Returns the paths of `tree` that the option `name` selects."""
    return set[str]().union(*select_by_glob(name, selector, tree).values())
