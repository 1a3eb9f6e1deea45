"""Implements `jaxcl tune`."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from jaxcl.cli.flag_sets import parse_words, tune_flags
from jaxcl.cli.jax_setup import add_threads_for_virtual_devices, caching_in, default_cache
from jaxcl.errors import InputError
from jaxcl.reporting.cells import printable
from jaxcl.tuning import Report, job

_SHOWN_CHARACTERS = 40


def _print_report(report: Report) -> None:
    losses = {"Training": report.train_loss, "Held-out": report.held_out_loss}
    for name, loss in losses.items():
        change = f"{loss[0]:.3f} before, {loss[1]:.3f} after" if loss else "no example was held out"
        print(f"{name} loss: {change}")
    drifts = [[printable(x.name), x.max_kl, x.probe_kl, x.fresh_kl] for x in report.drifts]
    header = ["Kept", "Limit", "KL on the probe", "KL on fresh text"]
    print(f"\n{tabulate(drifts, header, floatfmt=('', 'g', '.4f', '.4f'), missingval='-')}")
    changes = [
        [
            f"{change.kl:.2f}",
            repr(change.text[-_SHOWN_CHARACTERS:]),
            *(f"{token!r} {probability:.0%}" for token, probability in (change.old, change.new)),
        ]
        for change in report.changes
    ]
    header = ["KL", "The end of the inputs that changed most", "Old prediction", "New prediction"]
    print(f"\n{tabulate(changes, header, disable_numparse=True)}\n")


def tune(arguments: Sequence[str]) -> None:
    """Runs `jaxcl tune` with the arguments that follow those words."""
    words = parse_words(values := tune_flags(), arguments, "tune MODEL DATA...")
    if not values.output:
        raise InputError("Name a new folder for the tuned model, as in --output=tuned.")
    for index, word in enumerate(arguments):
        follows_keep = (
            arguments[index - 1].startswith("--keep=") or arguments[index - 2] == "--keep"
        )
        if word in words[2:] and follows_keep:
            raise InputError(
                f"{word} would be trained on. To keep it, repeat the flag: --keep={word}. To train "
                "on it, put it before the flags."
            )
    options: dict[str, Any] = {name: values[name].value for name in values if values[name].present}
    add_threads_for_virtual_devices()
    with caching_in(default_cache()):
        report = job.tune(*words, **options)
    _print_report(report)
    print(printable(f"The model is in {values.output}, and this report beside it."))
