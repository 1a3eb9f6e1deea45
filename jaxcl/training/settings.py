"""Tells one run from another by its settings."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_UNSET = object()


def _shown(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _shown(value[0])
    return "the default" if value is _UNSET else json.dumps(value, ensure_ascii=False)


def _differences(there: Any, here: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(there, Mapping) and isinstance(here, Mapping):
        for key in {**here, **there}:
            yield from _differences(there.get(key, _UNSET), here.get(key, _UNSET), (*path, key))
    elif there != here:
        yield f"{'.'.join(path)} is {_shown(there)} there and {_shown(here)} here"


def check_same_settings(folder: Path, there: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    """Raises, and shows the difference, unless what a folder holds has the settings `here`."""
    if changed := list(_differences(there, here)):
        raise ValueError(
            f"{folder} holds another run: {'; '.join(changed)}. Choose another folder."
        )
