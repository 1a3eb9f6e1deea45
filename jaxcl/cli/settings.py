"""Applies the `--config.GROUP.NAME` flags to a run's config."""

import ast
import re
from collections.abc import Collection
from typing import Any

import jax
from ml_collections import ConfigDict, config_flags

from jaxcl.cli.flag_sets import PROTOCOL_FLAGS, flag_names, run_flags
from jaxcl.errors import InputError
from jaxcl.runs.settings import flatten_settings

# Words that Python would take for text, and so for true, with the literals that they stand for.
WORDS = {
    **dict.fromkeys(("true", "yes", "on"), "True"),
    **dict.fromkeys(("false", "no", "off"), "False"),
    **dict.fromkeys(("inf", "+inf", ".inf", "+.inf"), "1e999"),
    **dict.fromkeys(("-inf", "-.inf"), "-1e999"),
}


def read_literal(text: str) -> Any:
    """Returns the value of a Python literal, or None if the text is not one."""
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError):
        return None


def _as_flag_value(flag: str, text: str, kind: type) -> str:
    """Returns the text from which ml_collections reads what was meant for a setting of a type."""
    literal = read_literal(text)
    if kind not in (object, tuple):
        text = literal if isinstance(literal, str) else text
    elif literal is None and re.fullmatch(r"\(.*\)|\[.*\]", text):
        raise InputError(
            f"{flag}={text} is not a Python literal. Write True and False with capitals, and put "
            "text in quotes."
        )
    return text if kind is str else WORDS.get(text.lower(), text)


def _has_text(value: Any) -> bool:
    return any(isinstance(leaf, str) for leaf in jax.tree.leaves(value))


def _check_value(setting: str, value: Any, default: Any, *, is_own: bool) -> None:
    if any(leaf != leaf for leaf in jax.tree.leaves(value)):
        raise InputError(f"--config.{setting} must not be NaN.")
    # jaxcl's own factories check their options themselves.
    takes_no_text = isinstance(default, tuple) and default and not _has_text(default)
    if is_own and takes_no_text and _has_text(value):
        raise InputError(f"--config.{setting} takes values like {default}, not the text {value}.")


def parse_settings(
    config: ConfigDict, argv: list[str], *, method: str, own: Collection[str]
) -> ConfigDict:
    """Returns the config as `--config.*` and the flags that are short for them change it.

    `own` names the groups that hold the options of the user's own factories.
    """
    values, defaults, kept, aliases = run_flags(), flatten_settings(config), [], set()
    for argument in argv:
        (name,), (flag, equals, value) = flag_names([argument]) or [""], argument.partition("=")
        prefix, _, setting = name.partition(".")
        if prefix != "config":
            kept.append(argument)
            continue
        if setting not in defaults:
            raise InputError(
                f"Unknown setting {flag} for {method} on these tasks; choose from "
                f"{', '.join(defaults)}."
            )
        group, _, option = setting.partition(".")
        # The flags of ml_collections can set a number, but cannot set it to None.
        if value == "None" and group != "protocol":
            config[group][option] = None
            continue
        value = _as_flag_value(flag, value, config[group].get_type(option))
        if group == "protocol" and option in PROTOCOL_FLAGS:
            flag = re.sub(r"^-+(no)?.+", rf"--\g<1>{name}", flag)
        elif hasattr(ConfigDict, option):  # They would take `items` for the config's method.
            with config[group].unlocked():
                config[group][f"{option}_"] = config[group].get_ref(option)
            aliases.add((group, f"{option}_"))
            flag += "_"
        kept.append(flag + equals + value)
    del values.config
    config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=kept)
    if stray := values(kept)[1:]:
        raise InputError(f"Unexpected argument {stray[0]!r}. Flags look like --method=gpm.")
    config = values.config
    for group, alias in aliases:
        with config[group].unlocked():
            del config[group][alias]
    for setting, value in flatten_settings(config).items():
        _check_value(setting, value, defaults[setting], is_own=setting.partition(".")[0] in own)
    return config
