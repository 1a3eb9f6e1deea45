"""Applies the `--config.GROUP.NAME` flags, and the same settings in files, to a run's config."""

import ast
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from absl import flags
from ml_collections import ConfigDict

from jaxcl._utils.pytrees import as_tuples
from jaxcl.cli.flag_sets import PROTOCOL_FLAGS, run_flags, warn_of_repeats
from jaxcl.errors import InputError
from jaxcl.runs.settings import flatten_settings

# Words that Python would take for text, and so for true.
WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("inf", "+inf", ".inf", "+.inf"), math.inf),
    **dict.fromkeys(("-inf", "-.inf"), -math.inf),
}
_PARSERS = {bool: flags.BooleanParser, int: flags.IntegerParser, float: flags.FloatParser}


class Quoted(str):
    """Text that stood in quotes in a file, and so is not read as a Python literal."""


def _read(value: Any) -> Any:
    """Reads text that has no quotes as a word or a Python literal, if it is one."""
    if isinstance(value, list):
        return tuple(map(_read_item, value))
    if type(value) is not str:
        return str(value) if isinstance(value, Quoted) else value
    try:
        return WORDS[value.lower()] if value.lower() in WORDS else ast.literal_eval(value)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return value


def _read_item(item: Any) -> Any:
    """Within a list, text stays text unless it is a number or a bool."""
    value = _read(item)
    return str(item) if isinstance(item, str) and not isinstance(value, int | float) else value


def _converted(given: Any, kind: type, *, like: Any) -> Any:
    """Returns a setting's value. `like` is a default whose lack of text the value must share."""
    value = _read(given)
    if kind is str:
        return value if isinstance(value, str) else str(given)
    if kind in _PARSERS:
        return _PARSERS[kind]().parse(_read(value))
    if type(given) is str and value is given and re.fullmatch(r"\(.*\)|\[.*\]", given):
        raise InputError(
            "It is not a Python literal. Write True and False with capitals, and quote text."
        )
    json.dumps(value)  # It raises for what a run could not store, such as a set.
    if like and _has_text(value) and not _has_text(like):
        raise InputError(f"It takes values like {like}, and no text.")
    return as_tuples(value if kind is object or isinstance(value, list | tuple) else (value,))


def _has_text(value: Any) -> bool:
    return any(isinstance(leaf, str) for leaf in jax.tree.leaves(value))


def parse_settings(config: ConfigDict, argv: Sequence[str]) -> dict[str, Any]:
    """Returns {"config.GROUP.NAME": text} for the settings that the command line gives."""
    values, names = run_flags(), [f"config.{name}" for name in flatten_settings(config)]
    values.remove_flag_values(PROTOCOL_FLAGS)
    for name in names:
        _, group, option = name.split(".")
        short = option if group == "protocol" and option in PROTOCOL_FLAGS else None
        is_switch = config[group].get_type(option) in (bool, object)
        flags.DEFINE_string(name, None, "A setting.", values, boolean=is_switch, short_name=short)
    try:
        _, *stray = values(argv)
    except flags.UnrecognizedFlagError as error:
        if re.match(rf"(no)?(config\.|({'|'.join(PROTOCOL_FLAGS)})$)", error.flagname):
            return {error.flagname: None}  # `apply_settings` lists the settings that there are.
        raise
    if stray:
        raise InputError(f"Unexpected argument {stray[0]!r}. Flags look like --method=gpm.")
    warn_of_repeats(values)
    return {name: values[name].value for name in names if values[name].present}


def apply_settings(
    config: ConfigDict, given: Mapping[str, Any], *, method: str, own: Collection[str]
) -> None:
    """Changes the config. `own` names the groups that hold the options of the user's factories."""
    defaults = flatten_settings(config)
    for name, text in given.items():
        if (setting := name.removeprefix("config.")) not in defaults:
            raise InputError(
                f"Unknown setting --{name} for {method} on these tasks; choose from "
                f"{', '.join(defaults)}."
            )
        group, option = setting.split(".")
        # jaxcl's own factories check their options themselves.
        kind, like = config[group].get_type(option), defaults[setting] if group in own else None
        try:
            is_unset = _read(text) is None and (group != "protocol" or defaults[setting] is None)
            value = None if is_unset else _converted(text, kind, like=like)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"--{name}={text} cannot be read. {error}") from error
        if any(leaf != leaf for leaf in jax.tree.leaves(value)):
            raise InputError(f"--{name} must not be NaN.")
        config[group][option] = value
