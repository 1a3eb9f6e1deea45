"""Reads the file of `--config=FILE`, whose keys are the names of flags."""

import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxcl._utils.checks import check_choice
from jaxcl.cli.flag_sets import run_flags
from jaxcl.cli.settings import WORDS, read_literal
from jaxcl.errors import InputError

_SECTIONS = ("config", "config.method", "config.network", "config.protocol")


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"it sets {key} twice")
        found[key] = value
    return found


class _Unquoted(str):
    """YAML's text without quotes, which is read as it would be on the command line."""


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, for its flag to read. YAML would take 1.10 for 1.1."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _unique(self.construct_pairs(node, deep=True))

    def construct_scalar(self, node: Any) -> Any:
        if node.style:
            return node.value
        return None if node.value in ("", "~", "null", "Null", "NULL") else _Unquoted(node.value)


_READERS = {
    ".toml": tomllib.loads,
    ".yaml": lambda text: yaml.load(text, _TextLoader),
    ".yml": lambda text: yaml.load(text, _TextLoader),
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
}


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None or f"{prefix}{key}" not in _SECTIONS:
            yield f"{prefix}{key}", value


def _as_literal(value: Any) -> str:
    """Writes a value as Python does, with a list as a tuple."""
    if isinstance(value, list):
        return f"({''.join(f'{_as_literal(item)},' for item in value)})"
    if isinstance(value, _Unquoted) and isinstance(read_literal(value), int | float):
        return value
    if isinstance(value, _Unquoted | float):
        return WORDS.get(str(value).lower(), repr(value))
    return repr(value)


def _as_texts(name: str, value: Any) -> list[str]:
    if name.startswith("config."):
        return [str(value) if isinstance(value, _Unquoted) else _as_literal(value)]
    if value is None or value == []:
        raise InputError(f"{name} has no value. For its default, leave it out")
    if not isinstance(value, list):
        is_switch = name in run_flags() and run_flags()[name].boolean
        return [WORDS.get(str(value).lower(), str(value)) if is_switch else str(value)]
    if name not in ("dataset", "seeds"):
        raise InputError(f"{name} takes one value, not a list")
    return list(map(str, value)) if name == "dataset" else [",".join(map(str, value))]


def read_config_file(path: Path) -> dict[str, list[str]]:
    """Returns {a flag's name: its values as text} from a TOML, YAML or JSON file."""
    check_choice("suffix of --config", path.suffix.lower(), _READERS)
    try:
        table = _READERS[path.suffix.lower()](path.read_text(encoding="utf-8-sig"))
        if not isinstance(table, Mapping) or not table:
            raise InputError("it must hold the names of flags with their values")
        return {name: _as_texts(name, v) for name, v in _unique(_flattened(table)).items()}
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
        reason = " ".join((getattr(error, "strerror", None) or reason).split())
        raise InputError(f"Cannot read {path}: {reason}.") from error
