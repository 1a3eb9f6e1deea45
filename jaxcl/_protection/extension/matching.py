"""Matches the parameters that old tasks used to those of a model that has changed since."""

from collections.abc import Mapping
from posixpath import dirname

from jaxcl._tracing.layout import Layout, Leaf, Policy
from jaxcl._utils.checks import some_of
from jaxcl.errors import InputError, NoRoomWarning


def has_grown(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Returns whether an array of shape `old` is a smaller leading block of one of shape `new`."""
    return old != new and len(old) == len(new) and all(map(int.__le__, old, new))


def _is_within(inner: str, outer: str) -> bool:
    """Returns whether one path results from inserting keys into the other."""
    keys = iter(outer.split("/"))
    return all(key in keys for key in inner.split("/"))


def match_parameters(
    old: Layout, shapes: Mapping[str, tuple[int, ...]], *, name: str = "params"
) -> dict[str, Leaf]:
    """Returns {path in the new model: its old leaf}, for every parameter that old tasks use.

    A parameter whose path is gone has moved to the new path that differs from it by the fewest
    inserted or removed keys, or else to the new parameter of its shape, if both are the only ones.

    Raises:
        InputError: If there is no such new path, or more than one.
    """
    known = old.by_path
    matched = {path: leaf for path, leaf in known.items() if path in shapes}
    new_paths = [path for path in shapes if path not in known]
    moved = [leaf for leaf in old.leaves if leaf.path not in shapes and leaf.policy != Policy.FREE]
    # A kernel is easier to place than its bias, which then follows it.
    for leaf in sorted(moved, key=lambda leaf: -len(leaf.shape)):
        alike = [path for path in new_paths if shapes[path] == leaf.shape]
        grown = [path for path in new_paths if has_grown(leaf.shape, shapes[path])]
        related = _closest(leaf.path, alike) or _closest(leaf.path, grown)
        found = related or alike
        modules = {dirname(p) for p, x in matched.items() if dirname(x.path) == dirname(leaf.path)}
        found = [path for path in found if dirname(path) in modules] or found
        if not found:
            raise InputError(
                f"{name} has no {leaf.path!r} of shape {leaf.shape}, which the old tasks use. Were "
                "they collected for another model? Pass all parameters, with the old heads and "
                "those that are not trained."
            )
        # Linen numbers its layers anew when one is wrapped, so then no path can be trusted.
        has_twin = sum(other.shape == leaf.shape for other in old.leaves) > 1
        is_guess = not related and has_twin and dirname(found[0]) not in modules
        if len(found) > 1 or found[0] in matched or is_guess:
            raise InputError(
                f"It is unclear where {leaf.path!r} has moved to: {some_of(found)} would fit, "
                "and perhaps another parameter too. Keep its old keys within its new path."
            )
        if not related:
            NoRoomWarning.emit(
                f"{leaf.path!r} is gone, and {found[0]!r} takes over its protection because it has "
                "the same shape. If that is a new head, keep the old one among the parameters, so "
                "that the new one is free."
            )
        matched[found[0]] = leaf
    return matched


def _closest(path: str, candidates: list[str]) -> list[str]:
    distances = {
        other: abs(other.count("/") - path.count("/"))
        for other in candidates
        if _is_within(path, other) or _is_within(other, path)
    }
    return [other for other, keys in distances.items() if keys == min(distances.values())]
