"""Reads the file of `--config=FILE`, whose keys are the names of flags."""

import json
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import yaml
from absl import flags

from jaxcl._utils.checks import check_choice
from jaxcl.cli.flag_sets import PROTOCOL_FLAGS
from jaxcl.cli.settings import WORDS, Quoted
from jaxcl.errors import InputError

_SECTIONS = ("config", "config.method", "config.network", "config.protocol")
# In characters and levels. TOML's parser needs time and memory quadratic in a key's length.
_LONGEST, _DEEPEST = 20_000, 20


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"it sets {key} twice")
        found[key] = value
    return found


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, for its flag to read. YAML would take 1.10 for 1.1."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _unique(self.construct_pairs(node, deep=True))

    def construct_scalar(self, node: Any) -> Any:
        if node.style:
            return Quoted(node.value)
        return None if node.value in ("", "~", "null", "Null", "NULL") else node.value


def _size(value: Any, *, depth: int = 0) -> int:
    """Returns about how long a value is with YAML's aliases written out, or raises if too long."""
    if not isinstance(value, dict | list):
        return 1 + len(str(value))
    if depth > _DEEPEST:
        raise InputError("it is nested too deeply")
    size = 1
    for item in [*value, *value.values()] if isinstance(value, dict) else value:
        if (size := size + _size(item, depth=depth + 1)) > _LONGEST:
            raise InputError(f"its values come to more than {_LONGEST:,} characters")
    return size


_READERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    **dict.fromkeys((".yaml", ".yml"), lambda text: yaml.load(text, _TextLoader)),
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
}


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None or f"{prefix}{key}" not in _SECTIONS:
            is_short = not prefix and key in PROTOCOL_FLAGS
            yield f"{'config.protocol.' if is_short else prefix}{key}", value


def _for_flag(known: flags.FlagValues, name: str, value: Any) -> Any:
    """Returns what the flag of that name can parse. A setting keeps the type that it was given."""
    if name.startswith("config."):
        return value
    if name == "config" or name not in known:
        raise InputError(
            f"it sets {name}, which is not a flag of `jaxcl run`. Settings go under "
            "config.protocol, config.method and config.network"
        )
    if value is None or value == []:
        raise InputError(f"{name} has no value. For its default, leave it out")
    if not isinstance(value, list):
        return WORDS.get(str(value).lower(), value) if known[name].boolean else str(value)
    if name not in ("dataset", "seeds"):
        raise InputError(f"{name} takes one value, not a list")
    return list(map(str, value)) if name == "dataset" else ",".join(map(str, value))


def read_config_file(path: Path, known: flags.FlagValues) -> dict[str, Any]:
    """Returns {a flag's name: its value} from a TOML, YAML or JSON file of the `known` flags."""
    check_choice("suffix of --config", path.suffix.lower(), _READERS)
    try:
        with path.open(encoding="utf-8-sig") as file:
            if len(text := file.read(_LONGEST + 1)) > _LONGEST:
                raise InputError(f"it is longer than {_LONGEST:,} characters")
        _size(table := _READERS[path.suffix.lower()](text))
        if path.suffix.lower() in (".toml", ".json"):  # All their text stands in quotes.
            table = jax.tree.map(lambda v: Quoted(v) if isinstance(v, str) else v, table)
        if not isinstance(table, Mapping) or not table:
            raise InputError("it must hold the names of flags with their values")
        return {name: _for_flag(known, name, v) for name, v in _unique(_flattened(table)).items()}
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        reason = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
        reason = " ".join((getattr(error, "strerror", None) or reason).split())
        raise InputError(f"Cannot read {path}: {reason}.") from error
