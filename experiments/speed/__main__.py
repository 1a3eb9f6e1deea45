"""The speed of steps beside a PyTorch baseline, of task boundaries, and of whole runs.

    python -m experiments.speed --output=speed.json

Run it on an idle machine. The parts that it measures replace those in --output, and all that are
there are shown, so `--parts=` only prints the file.
"""

import importlib.util
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from absl import app, flags

from experiments.speed.bases import time_bases, time_numpy
from experiments.speed.cases import CASES
from experiments.speed.show import TABLES, bases_figure
from experiments.speed.steps import time_case
from experiments.speed.tasks import time_tasks
from experiments.speed.whole_runs import time_whole_runs
from experiments.store import read_json, write_json
from jaxcl.runs.results import describe_environment

_PARTS = flags.DEFINE_list("parts", list(TABLES), "What to measure.")
_CASES = flags.DEFINE_list("cases", list(CASES), "The steps to time.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "The rounds of each.", lower_bound=1)
_WIDEST = flags.DEFINE_integer("widest", 8192, "The widest matrix, from 256.", lower_bound=512)
_TASKS = flags.DEFINE_integer("tasks", 100, "The tasks of the long runs.", lower_bound=1)
_DATA_DIR = flags.DEFINE_string("data_dir", "data", "The folder with MNIST, for the whole runs.")
_OUTPUT = flags.DEFINE_string("output", "speed.json", "The JSON file of measurements.")
_FIGURE = flags.DEFINE_string("figure", None, "Where to save the figure of bases, if anywhere.")
for _flag, _names in ((_PARTS, TABLES), (_CASES, CASES)):
    flags.register_validator(_flag, set(_names).issuperset, f"choose from {', '.join(_names)}")


def _apart(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls a function in a new process, so that no other part's memory or threads count."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def _measure(part: str) -> Any:
    if part == "steps":
        return {name: _apart(time_case, CASES[name], rounds=_ROUNDS.value) for name in _CASES.value}
    if part == "whole":
        return time_whole_runs(_DATA_DIR.value)
    widths = [2**power for power in range(8, _WIDEST.value.bit_length())]
    if part == "numpy":
        return _apart(time_numpy, widths[-2])
    if part == "bases":
        return _apart(time_bases, widths, [2**power for power in range(7)])
    return {method: _apart(time_tasks, method, _TASKS.value) for method in ("gpm", "lmsp")}


def main(argv: Sequence[str]) -> None:
    """Measures, saves and prints."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    if "steps" in _PARTS.value and not importlib.util.find_spec("torch"):
        raise app.UsageError('The baseline of the steps needs PyTorch: pip install ".[speed]".')
    output = Path(_OUTPUT.value)
    parts = read_json(output) or {}
    for part in _PARTS.value:
        parts[part] = {"measured": _measure(part), "environment": _apart(describe_environment)}
        write_json(output, parts)
    print(*(TABLES[name](parts[name]["measured"]) for name in TABLES if name in parts), sep="\n\n")
    if _FIGURE.value:
        if "bases" not in parts:
            raise app.UsageError("The figure needs --parts=bases.")
        bases_figure(parts["bases"]["measured"]).savefig(_FIGURE.value)


if __name__ == "__main__":
    app.run(main)
