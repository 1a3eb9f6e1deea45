"""Writes `api.md` from the docstrings of the public names: `python docs/build_api.py`."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
_PARTS = (
    "classifier",
    "head",
    "tuning",
    "pretrained",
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

# The methods and properties that users are meant to call. A class's other members serve jaxcl's own
# modules and may change, so a new member stays out of the page until it is added here.
_MEMBERS = {
    "Classifier": "counts predict probabilities predict_files",
    "Head": "width",
    "ImageEncoder": "__call__ hidden_states preprocess embed",
    "TextEncoder": "__call__ hidden_states preprocess embed",
    "LanguageModel": "__call__ generate with_lora merged save",
    "Tokenizer": "end encode decode chat",
    "Curvature": "nbytes",
    "Layout": "by_path layers tables",
    "Leaf": "reason width groups outputs",
    "Moments": "layers",
    "NullSpaces": "sizes nbytes",
    "ProjectGradientsState": "check_complete",
    "ProjectToNullSpaceState": "check_complete",
    "Samples": "layers",
    "Subspaces": "ranks widths nbytes",
    "StepRule": "take_step",
    "Task": "needs_task_id size take batches augmented training_loss loss",
    "FastSGD": "take_steps params state",
    "Moment": "zero width trace add",
    "Subspace": "empty width capacity is_closed",
    "Dataset": "checksum",
    "TrainedModel": "classes all_classes uses_task needs_task logits predict learn save",
}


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
    for member in _MEMBERS.get(name, "").split():
        yield from _entries(f"{name}.{member}", inspect.getattr_static(value, member), "####")


def api_page() -> str:
    """The page."""
    parts = ["# API reference", "`python docs/build_api.py` builds this page from the docstrings."]
    parts.append(" · ".join(f"[`{name}`](#{name.replace('.', '')})" for name in _MODULES))
    listed: list[Any] = []
    for module in map(importlib.import_module, _MODULES):
        parts += [f"## {module.__name__}", _markdown(inspect.getdoc(module) or "")]
        names = sorted(module.__all__, key=lambda name: name[0].isupper())
        values = {name: value for name in names if callable(value := getattr(module, name))}
        if above := [f"[`{n}`](#{n.lower()})" for n, value in values.items() if value in listed]:
            parts.append(f"It also exports these, which are listed above: {', '.join(above)}.")
        for name, value in values.items():
            if value not in listed:
                listed.append(value)
                is_taken = f"### {name}" in parts  # Two modules each have their own `load`.
                parts += _entries(f"{module.__name__}.{name}" if is_taken else name, value)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(api_page(), encoding="utf-8")
