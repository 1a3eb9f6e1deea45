"""Compares the settings that a folder was written with to those of the current run."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxcl.errors import InputError

_UNSET = object()


def _shown(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _shown(value[0])
    if isinstance(value, list) and value and all(isinstance(x, str) and len(x) == 1 for x in value):
        return _shown("".join(value))  # A run stores a method's text option as its characters.
    return "unset" if value is _UNSET else json.dumps(value, ensure_ascii=False)


def _differences(there: Any, here: Any, default: Any, path: tuple[str, ...]) -> Iterator[str]:
    there = default if there is _UNSET else there
    if isinstance(there, Mapping) and isinstance(here, Mapping):
        parts = (there, here, default if isinstance(default, Mapping) else {})
        for key in {**here, **there}:
            there, here, default = (part.get(key, _UNSET) for part in parts)
            yield from _differences(there, here, default, (*path, key))
    elif there != here:
        yield f"{'.'.join(path)} is {_shown(there)} there and {_shown(here)} here"


def check_same_settings(
    folder: Path, there: Mapping[str, Any], here: Mapping[str, Any], *, defaults: Any = None
) -> None:
    """Raises unless the stored settings, `there`, equal `here`. `defaults` fills their gaps."""
    if changed := list(_differences(there, here, defaults, ())):
        raise InputError(
            f"{folder} holds another run: {'; '.join(changed)}. Choose another folder."
        )
