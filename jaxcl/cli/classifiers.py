"""Implements `jaxcl learn`, and the commands that evaluate, list and edit its models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from absl import flags
from tabulate import tabulate

from jaxcl import classifier
from jaxcl.cli.flag_sets import common_flags, evaluate_flags, learn_flags, parse_words
from jaxcl.cli.jax_setup import caching_in, default_cache
from jaxcl.reporting.cells import printable

_MAX_SHOWN = 10


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun == "class" else "s")


def _print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    print(f"\n{tabulate(cells, header, disable_numparse=True)}")


def _print_model(folder: str, model: classifier.Classifier) -> None:
    classes, examples = len(model.classes), sum(model.counts.values())
    size = f"{_counted(classes, 'class')} from {_counted(examples, 'example')}"
    print(printable(f"{folder} has {size}. It reads {model.inputs}."))


def _print_additions(kind: str, added: Mapping[str, int]) -> None:
    if added:
        names = [f"{name} ({count:,})" for name, count in added.items()]
        shown = ", ".join(names[:_MAX_SHOWN]) + (", ..." if len(names) > _MAX_SHOWN else "")
        examples, classes = _counted(sum(added.values()), "example"), _counted(len(added), "class")
        print(printable(f"Added {examples} of {classes.replace(' ', f' {kind} ')}: {shown}"))


def _columns(values: flags.FlagValues) -> dict[str, Any]:
    return {name: values[name].value for name in ("label_column", "text_column", "feature_columns")}


def learn(arguments: Sequence[str]) -> None:
    """Runs `jaxcl learn` with the arguments that follow those words."""
    folder, *data = parse_words(values := learn_flags(), arguments, "learn MODEL DATA...")
    options = {"backbone": values.backbone, "image_size": values.image_size, **_columns(values)}
    with caching_in(default_cache()):
        model, added, repeated, estimate = classifier.learn(folder, *data, **options)
    counts = model.counts
    _print_additions("new", {name: n for name, n in added.items() if counts[name] == n})
    _print_additions("old", {name: n for name, n in added.items() if counts[name] != n})
    if repeated:
        print(f"Skipped {_counted(repeated, 'example')} that the model has already.")
    if estimate:
        accuracy, (low, high), covered = estimate
        print(
            f"Estimated accuracy on examples like these: {accuracy:.1%} (likely {low:.0%} to "
            f"{high:.0%}), as a mean over {_counted(covered, 'class')}, with all classes competing."
        )
        if untested := len(added) - covered:
            print(f"That leaves out {_counted(untested, 'class')} with only one example.")
    elif added:
        print("There is no estimate of accuracy. It needs two classes, and two examples of one.")
    _print_model(folder, model)


def evaluate(arguments: Sequence[str]) -> None:
    """Runs `jaxcl evaluate`."""
    folder, *data = parse_words(values := evaluate_flags(), arguments, "evaluate MODEL DATA...")
    with caching_in(default_cache()):
        model = classifier.load(folder, backbone=values.backbone)
        accuracy, recalls, counts, confusions, error = classifier.evaluate(
            model, *data, **_columns(values)
        )
    print(f"Accuracy: {accuracy:.2%} of {_counted(sum(counts.values()), 'example')}")
    print(f"Mean recall over classes: {sum(recalls.values()) / len(recalls):.2%}")
    print(f"Expected calibration error: {error:.3f}")
    rows = ([name, counts[name], f"{recall:.1%}"] for name, recall in recalls.items())
    _print_table(["Class", "Examples", "Recall"], rows)
    if confusions:
        commonest = [[*pair, count] for pair, count in confusions.items()][:_MAX_SHOWN]
        _print_table(["Class", "Confused with", "Times"], commonest)


def classes(arguments: Sequence[str]) -> None:
    """Runs `jaxcl classes`."""
    (folder,) = parse_words(common_flags(), arguments, "classes MODEL")
    _print_model(folder, model := classifier.load(folder))
    _print_table(["Class", "Examples"], model.counts.items())


def merge(arguments: Sequence[str]) -> None:
    """Runs `jaxcl merge`."""
    folder, *others = parse_words(common_flags(), arguments, "merge MODEL OTHER...")
    _print_model(folder, classifier.merge(folder, *others))


def remove(arguments: Sequence[str]) -> None:
    """Runs `jaxcl remove`."""
    folder, *names = parse_words(common_flags(), arguments, "remove MODEL CLASS...")
    _print_model(folder, classifier.remove(folder, *names))


def rename(arguments: Sequence[str]) -> None:
    """Runs `jaxcl rename`."""
    folder, old, new = parse_words(common_flags(), arguments, "rename MODEL OLD NEW")
    _print_model(folder, classifier.rename(folder, old, new))
