"""Builds, writes and reads the `results.json` of a run."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

import jaxcl
from jaxcl import metrics
from jaxcl._utils.devices import device_count
from jaxcl._utils.files import write_text
from jaxcl._utils.pytrees import tree_nbytes
from jaxcl.benchmarks.protocols import BENCHMARKS
from jaxcl.errors import InputError
from jaxcl.methods.base import Method
from jaxcl.runs.identity import completed
from jaxcl.runs.settings import scale_of
from jaxcl.training.progress import Outcome

FORMAT_VERSION = 2
FILE_NAME = "results.json"
# The `data_source` of a run from Python, whose settings jaxcl knows only as far as it is told.
FROM_PYTHON = "given to learn_tasks"


def _commit() -> str | None:
    """Returns the commit of a jaxcl that runs from a clone, with "-dirty" if that has changes."""
    # An installed jaxcl may lie within the user's own repository, so git must not search upwards.
    if not ((root := Path(jaxcl.__file__).parents[1]) / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    found = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    return found.stdout.strip() or None


# It is read with the code, since the clone may move on during a long run.
_COMMIT = _commit()


def describe_environment() -> dict[str, Any]:
    """Returns the versions of the libraries, and a description of the machine and its devices."""
    libraries = ("jax", "jaxlib", "flax", "optax", "numpy")
    has_affinity = hasattr(os, "sched_getaffinity")
    return {
        "jaxcl": jaxcl.__version__,
        "commit": _COMMIT,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
        "machine": platform.machine(),
        "cpu_cores": len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count(),
        "devices": [device.device_kind for device in jax.devices()],
        "devices_used": device_count(),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"] or "default",
    }


def summarize(identity: Mapping[str, Any], method: Method, outcome: Outcome) -> dict[str, Any]:
    """Returns the content of `results.json`: the run's `identity`, followed by its measurements."""
    report, is_accuracy = method.report(outcome.state), outcome.metric == "accuracy"
    return {
        "format_version": FORMAT_VERSION,
        **identity,
        "needs_task_id": outcome.needs_task_id,
        **({} if is_accuracy else {"metric": outcome.metric}),
        "accuracy": outcome.accuracy,
        "acc": metrics.average_accuracy(outcome.accuracy),
        "bwt": metrics.backward_transfer(outcome.accuracy),
        # It is measured from a task's best score, and another metric may be best where lowest.
        "forgetting": metrics.forgetting(outcome.accuracy) if is_accuracy else None,
        "steps": outcome.steps,
        "seconds": {phase: round(value, 3) for phase, value in outcome.seconds.items()},
        "bytes": {
            "model": tree_nbytes(outcome.params),
            "predict": report.predict_bytes,
            "learn": report.learn_bytes,
        },
        "diagnostics": as_json_data(dict(report.diagnostics)),
        "environment": describe_environment(),
    }


def write_results(workdir: Path, results: Mapping[str, Any]) -> None:
    """Writes the `results.json` in `workdir` atomically."""
    text = json.dumps(results, indent=1, allow_nan=False, default=_converted)
    write_text(workdir / FILE_NAME, text + "\n")


def as_json_data(value: Any) -> Any:
    """Returns a user's values as they are stored, with NaN and infinities as text."""
    return json.loads(json.dumps(value, default=_converted), parse_constant=str)


def _converted(value: Any) -> Any:
    """Converts what a user's method or settings may hold: an array, a path or a function."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", str(value))


def _from_format_1(results: dict[str, Any]) -> dict[str, Any]:
    """Converts results of format 1, which states an unofficial size only in `data_source`."""
    results["config"]["protocol"] = completed(results)["config"]["protocol"]
    if "scale" not in results and (benchmark := results["benchmark"]) in BENCHMARKS:
        results["scale"] = scale_of(benchmark, results["method"], ConfigDict(results["config"]))
    is_unofficial = "not the official" in results.get("data_source", "")
    return {"scale": "custom", **results, "format_version": 2, "unofficial_size": is_unofficial}


def read_results(workdir: Path) -> dict[str, Any]:
    """Reads the `results.json` in a folder, and returns it in the current format.

    Raises:
        InputError: If the file is not a results file, or is of a newer format.
    """
    path = workdir / FILE_NAME
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
        if (version := results["format_version"]) <= FORMAT_VERSION:
            return _from_format_1(results) if version < 2 else results
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a jaxcl results file.") from error
    raise InputError(f"{path} has format {version}; upgrade jaxcl.")
