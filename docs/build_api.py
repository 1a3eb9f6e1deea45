"""Writes `api.md` from the docstrings of the public names: `python docs/build_api.py`."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
_PARTS = (
    "methods",
    "transforms",
    "training",
    "subspaces",
    "metrics",
    "testing",
    "benchmarks",
    "runs",
    "cli",
    "errors",
)
_MODULES = ("jaxcl", *(f"jaxcl.{part}" for part in _PARTS))


def _markdown(docstring: str) -> str:
    """Turns the sections of a Google-style docstring into lists."""
    text = re.sub(r"^(Args|Attributes|Returns|Raises):$", r"\1:\n", docstring, flags=re.M)
    text = re.sub(r"^ {4}([*\w]+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {4}", "", re.sub(r"^ {8}", " " * 6, text, flags=re.M), flags=re.M)


def _signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return re.sub(r"<function .*? at 0x\w+>", "...", str(inspect.Signature(bare)))


def _entries(name: str, value: Any, level: str = "###") -> Iterator[str]:
    function = getattr(value, "__func__", value)
    is_function = callable(function) and not inspect.isclass(value)
    yield f"{level} {name}"
    if is_function:
        yield f"`{name}{_signature(function)}`"
    yield _markdown(inspect.getdoc(function) or "")
    for member, inner in vars(value).items() if inspect.isclass(value) else ():
        code = inner.fget if isinstance(inner, property) else getattr(inner, "__func__", inner)
        if inspect.isfunction(code) and code.__module__ == value.__module__ and member[0] != "_":
            yield from _entries(f"{name}.{member}", inner, "####")


def api_page() -> str:
    """The page."""
    parts = ["# API reference", "`python docs/build_api.py` builds this page from the docstrings."]
    parts.append(" · ".join(f"[`{name}`](#{name.replace('.', '')})" for name in _MODULES))
    for module in map(importlib.import_module, _MODULES):
        parts += [f"## {module.__name__}", _markdown(inspect.getdoc(module) or "")]
        for name in sorted(module.__all__, key=lambda name: name[0].isupper()):
            if callable(value := getattr(module, name)):
                parts += _entries(name, value)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(api_page(), encoding="utf-8")
