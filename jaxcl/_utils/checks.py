"""Validates arguments, with error messages that name the argument."""

import functools
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from jaxcl.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")

# One value for all layers, one for each in the order that the model uses them, or {glob: value}.
PerLayer: TypeAlias = T | Sequence[T] | Mapping[str, T]


def option_values(value: PerLayer[Any]) -> list[Any]:
    """Returns the values of a per-layer option as a list, without needing to know the layers."""
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, Sequence) or np.ndim(value) == 1 else [value]


def some_of(paths: Collection[str], limit: int = 8) -> str:
    """Lists paths for a message, which a model with hundreds of layers must not flood."""
    listed = list(paths)
    return (
        str(listed) if len(listed) <= limit else f"{listed[:limit]} and {len(listed) - limit} more"
    )


def check_count(name: str, value: object, *, minimum: int = 1) -> None:
    """Raises unless `value` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    if int(value) >= 2**31:
        raise InputError(f"{name} must be below 2**31, got {value!r}.")


def check_interval(name: str, value: object, interval: str) -> None:
    """Raises unless `value` is a number in an interval written like "(0, 1]" or "[0, inf)"."""
    low, high = (float(end) for end in interval[1:-1].split(","))
    is_number = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
    is_number = is_number and not isinstance(value, bool)
    number = float(value) if is_number else math.nan  # type: ignore[arg-type]
    above = number > low if interval[0] == "(" else number >= low
    below = number < high if interval[-1] == ")" else number <= high
    if not (above and below):
        raise InputError(f"{name} must be a number in {interval}, got {value!r}.")


def check_layers(check: Callable[..., None], name: str, value: PerLayer[Any], *rule: str) -> None:
    """Applies `check_count` or `check_interval` to every value of a per-layer option."""
    for one in option_values(value) or [value]:
        check(name, one, *rule)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raises unless `value` is one of `choices`."""
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}; choose from {', '.join(choices)}.")


def check_type(name: str, value: object, expected: type, source: str) -> None:
    """Raises unless `value` has the type that the function `source` returns."""
    if not isinstance(value, expected):
        raise TypeError(
            f"{name} must be {expected.__name__}, as from {source}, not {type(value).__name__}."
        )


def requires_previous(function: Callable[P, T]) -> Callable[P, T]:
    """Replaces Python's error for a missing `previous=` by one that says what to pass."""

    @functools.wraps(function)
    def checked(*args: P.args, **options: P.kwargs) -> T:
        if "previous" not in options:
            raise TypeError(
                f"{function.__name__} needs previous=. Pass what it returned for the last task, so "
                "that the earlier tasks stay protected, or previous=None for the first task."
            )
        return function(*args, **options)

    return checked


def _has_masked_entries(values: Any) -> bool:
    """Returns whether an array, or any array in nested lists, has masked entries."""
    if isinstance(values, np.ma.MaskedArray):
        return bool(np.any(values.recordmask))
    if not isinstance(values, list | tuple):
        return False
    # Looking at the types first saves a call for every number.
    is_nested = any(issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, values)))
    return is_nested and any(map(_has_masked_entries, values))


def check_unmasked(name: str, values: Any) -> None:
    """Raises for masked entries, since converting to an array would read what they hide."""
    if _has_masked_entries(values):
        raise InputError(
            f"{name} has masked entries, whose values are unknown. Remove those examples, or fill "
            "them in with np.ma.filled."
        )
