"""Describes the functions that make a user's own method or network, and reads their options."""

import ast
import functools
import hashlib
import inspect
import json
import math
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import config_dict

from jaxcl._networks.custom import parameters_of
from jaxcl._utils.pytrees import as_tuples
from jaxcl.errors import InputError


class Factory(NamedTuple):
    """A function or class of the user's, and the name under which a run records it."""

    name: str
    function: Callable[..., Any]

    def options(self, *, supplied: Collection[str] = ()) -> dict[str, Any]:
        """Returns a config's field for each parameter that a flag could set."""
        return {
            name: field
            for name, parameter in self._parameters(supplied).items()
            if (field := _as_field(parameter)) is not None
        }

    def with_options(
        self, options: Mapping[str, Any], *, group: str, supplied: Collection[str] = ()
    ) -> Callable[..., Any]:
        """Returns the function with its options bound. `group` names their flags in an error."""
        parameters = self._parameters(supplied)
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and options.get(name) is None:
                raise InputError(f"{self.name} needs --config.{group}.{name}, or a default for it.")
        return functools.partial(self.function, **{k: as_tuples(v) for k, v in options.items()})

    def _parameters(self, supplied: Collection[str]) -> dict[str, inspect.Parameter]:
        return {
            name: parameter
            for name, parameter in parameters_of(self.function).items()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            and name not in supplied
        }

    @property
    def checksum(self) -> str:
        """A hash of the code in the factory's file, without its comments and layout, or ""."""
        is_defined = inspect.isfunction(self.function) or inspect.isclass(self.function)
        module = sys.modules.get(
            self.function.__module__ if is_defined else self.name.split(":")[0]
        )
        if not (file := getattr(module, "__file__", None) or "").endswith(".py"):
            return ""
        code = ast.unparse(ast.parse(Path(file).read_bytes()))
        return hashlib.sha256(code.encode()).hexdigest()[:8]


def _as_field(parameter: inspect.Parameter) -> Any:
    """Returns a parameter's default with its type, or None if a results file could not hold it."""
    default = as_tuples(parameter.default)
    if default is None or default is parameter.empty:
        return config_dict.placeholder(str if parameter.annotation in (str, "str") else object)
    if type(default) is int and parameter.annotation in (float, "float"):
        return float(default)
    try:
        json.dumps(default)
    except (TypeError, ValueError):
        return None
    is_nan = isinstance(default, float) and math.isnan(default)
    return default if type(default) in (bool, int, float, str, tuple) and not is_nan else None


def import_factory(flag: str, name: str) -> Factory:
    """Imports MODULE:FACTORY, which the user typed. Like `python -m`, it searches "." first."""
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name) or ".py:" in name:
        raise InputError(
            f"{flag} must be MODULE:FACTORY, as in my.module:make for make in my/module.py; got "
            f"{name!r}."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"Cannot import {flag}={name}: {error}.") from error
    if not callable(function):
        raise InputError(f"{flag}={name} is a {type(function).__name__}, and not a function.")
    return Factory(name, function)
