"""Checks and times jaxcl on JAX's default device. It needs no data and no network.

    python -m experiments.accelerator --output=accelerator.json

The check of exactness runs the model at full precision. The drift at the device's default
precision is reported too, but not checked, because rounded products move under any protection.

The file is written again after each part. The steps need PyTorch: `pip install ".[speed]"`.
"""

import importlib.util
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import app, flags

from experiments.exactness import EXACT, exactness_table, measure_exactness
from experiments.guard import guard_table, time_guard
from experiments.speed import show
from experiments.speed.bases import time_widths
from experiments.speed.cases import CASES
from experiments.speed.steps import time_case
from experiments.store import write_json
from jaxcl.reporting.cells import markdown_table
from jaxcl.runs.preparation import prepare_run
from jaxcl.runs.results import describe_environment
from jaxcl.runs.settings import get_config

# The default tolerance of `jaxcl.testing.assert_outputs_unchanged`.
_TOLERANCE = 1e-4


def run_demo(method: str) -> dict[str, Any]:
    """Runs the demo as `jaxcl run --method=METHOD` does, without checkpoints."""
    run = prepare_run("demo", method, get_config("demo", method), seed=0, data_dir=Path())
    results = run.execute()
    return {name: results[name] for name in ("acc", "bwt", "seconds")}


def _demo_table(runs: Mapping[str, Mapping[str, Any]]) -> str:
    phases = ("total", "train", "boundary", "compile")
    rows = [
        [
            name,
            f"{run['acc']:.2f}",
            f"{run['bwt']:.2f}",
            *(f"{run['seconds'][phase]:.1f}" for phase in phases),
        ]
        for name, run in runs.items()
    ]
    header = ["Method", "ACC", "BWT", "Seconds", "Steps", "Boundaries", "Compiling"]
    return markdown_table(header, rows)


MEASUREMENTS: Mapping[str, Callable[[], Any]] = {
    "exactness": measure_exactness,
    "demo": lambda: {method: run_demo(method) for method in ("lmsp", "lrfr")},
    "guard": time_guard,
    "widths": lambda: time_widths((512, 2048, 8192)),
    "steps": lambda: {name: time_case(case, rounds=5) for name, case in CASES.items()},
}
TABLES: Mapping[str, Callable[[Any], str]] = {
    "exactness": exactness_table,
    "demo": _demo_table,
    "guard": guard_table,
    "widths": show.widths_table,
    "steps": show.TABLES["steps"],
}


def measure(parts: Sequence[str], output: Path) -> dict[str, Any]:
    """Measures each part in turn, prints its table, and saves all parts so far."""
    report: dict[str, Any] = {
        "device": jax.devices()[0].device_kind,
        "environment": describe_environment(),
    }
    for part in parts:
        start = time.perf_counter()
        report[part] = {"measured": MEASUREMENTS[part](), "seconds": time.perf_counter() - start}
        write_json(output, report)
        print(TABLES[part](report[part]["measured"]), end="\n\n", flush=True)
    return report


def check_exactness(changes: Mapping[str, float]) -> str | None:
    """Prints the drift at both precisions. Returns an error if the protection is not exact."""
    exact, rounded = changes["collected"], changes["collected_at_default_precision"]
    print(
        f"Protected outputs moved by {exact:.1e} at full precision, and by {rounded:.1e} as the "
        "model predicts on this device. Any difference comes from the device's rounded products."
    )
    if not exact <= _TOLERANCE:
        return f"The change at full precision is over {_TOLERANCE:g}."
    return None


def run() -> None:
    """Defines the flags and measures. It exits with an error if the protection is not exact."""
    parts = flags.DEFINE_multi_enum("part", list(TABLES), list(TABLES), "What to measure.")
    output = flags.DEFINE_string("output", "accelerator.json", "The JSON file of measurements.")

    def main(argv: Sequence[str]) -> str | None:
        if len(argv) > 1:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
        if "steps" in parts.value and not importlib.util.find_spec("torch"):
            raise app.UsageError('The baseline of the steps needs PyTorch: pip install ".[speed]".')
        report = measure(parts.value, Path(output.value))
        if "exactness" in report:
            return check_exactness(report["exactness"]["measured"][EXACT])
        return None

    app.run(main)


if __name__ == "__main__":
    run()
