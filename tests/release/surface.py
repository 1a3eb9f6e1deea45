"""Describes the public names and flags of the jaxcl in the working directory, as JSON data.

`python -m tests.release.surface FILE` records them. Do that once for each release.
"""

import dataclasses
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

from jaxcl._driver.config import default_workdir, get_config
from jaxcl.benchmarks.protocols import BENCHMARKS, SCENARIOS
from jaxcl.cli.flag_sets import describe_flags
from jaxcl.methods import METHODS

PARTS = [
    "benchmarks",
    "cli",
    "methods",
    "metrics",
    "runs",
    "subspaces",
    "testing",
    "training",
    "transforms",
]
MODULES = ["jaxcl", *(f"jaxcl.{part}" for part in PARTS)]


def parameters(function):
    """Each public parameter as "kind name" or "kind name=default"."""

    def describe(parameter):
        text = f"{parameter.kind.name.lower()} {parameter.name}"
        if parameter.default is parameter.empty:
            return text
        is_literal = isinstance(parameter.default, bool | int | float | str | tuple | None)
        is_record = hasattr(parameter.default, "_fields")
        return f"{text}={parameter.default!r}" if is_literal and not is_record else f"{text}=..."

    signature = inspect.signature(function).parameters.values()
    return [describe(parameter) for parameter in signature if not parameter.name.startswith("_")]


def members(kind):
    """The public fields, properties and methods that jaxcl gives a class."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {field.name for field in fields}
    for base in kind.__mro__:
        if base.__module__.startswith("jaxcl"):
            names |= vars(base).keys()
    return sorted(name for name in names if not name.startswith("_"))


def public_names():
    """{dotted name: its parameters, or None if it cannot be called}."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, dotted = getattr(module, name), f"{module.__name__}.{name}"
            is_enum = hasattr(value, "__members__")  # Its signature varies with Python.
            found[dotted] = parameters(value) if callable(value) and not is_enum else None
            for member in members(value) if inspect.isclass(value) else ():
                inner = getattr(value, member, None)
                is_method = inspect.isfunction(inner) or inspect.ismethod(inner)
                found[f"{dotted}.{member}"] = parameters(inner) if is_method else None
    return found


def experiment_flags():
    """{file: the flags that it defines}. They are read as text, since absl's flags are global."""
    defined = {
        path.as_posix(): re.findall(r'flags\.DEFINE_\w+\(\s*"(\w+)"', path.read_text("utf-8"))
        for path in sorted(Path("experiments").rglob("*.py"))
    }
    return {path: names for path, names in defined.items() if names}


def settings_and_folders():
    """The `--config` flags, and the default folder of every run, whose name hashes its settings."""
    settings, folders = {}, {}
    for benchmark in [*BENCHMARKS, *SCENARIOS.values()]:
        settings[benchmark] = sorted(get_config(benchmark, "finetune").protocol)
        for method in METHODS:
            configs = [
                get_config(benchmark, method, preset=preset, scale=scale)
                # The command falls back on "large", which was called "tuned", if it finds that run.
                for preset in ("large", "paper")
                for scale in ("full", "small")
            ]
            settings[method] = sorted(configs[0].method)
            names = (default_workdir(Path(), benchmark, method, c, 0).parent.name for c in configs)
            folders[f"{benchmark} {method}"] = " ".join(name.rpartition("-")[2] for name in names)
    return settings, folders


def surface():
    settings, folders = settings_and_folders()
    return {
        "names": public_names(),
        "flags": re.findall(r"^ *(--\w+=\S*)", describe_flags(), re.M),
        "settings": settings,
        "folders": folders,
        "experiment_flags": experiment_flags(),
    }


def write_one_entry_a_line(path, sections):
    def lines(entries):
        if not isinstance(entries, dict):
            return json.dumps(entries)
        pairs = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        return "{\n" + ",\n".join(pairs) + "\n }"

    body = ",\n".join(f" {json.dumps(name)}: {lines(part)}" for name, part in sections.items())
    with Path(path).open("x", encoding="utf-8") as file:
        file.write("{\n" + body + "\n}\n")


if __name__ == "__main__":
    write_one_entry_a_line(sys.argv[1], surface())
