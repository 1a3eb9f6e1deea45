"""The `results.json` of a run."""

import importlib.metadata
import json
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

import jaxcl
from jaxcl import metrics
from jaxcl._utils.devices import device_count
from jaxcl._utils.files import write_text
from jaxcl._utils.pytrees import tree_nbytes
from jaxcl.methods.base import Method
from jaxcl.training.loop import Outcome

FORMAT_VERSION = 1
FILE_NAME = "results.json"


def describe_environment() -> dict[str, Any]:
    """Versions and devices."""
    libraries = ("jax", "jaxlib", "flax", "optax", "numpy")
    has_affinity = hasattr(os, "sched_getaffinity")
    return {
        "jaxcl": jaxcl.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
        "machine": platform.machine(),
        "cpu_cores": len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count(),
        "devices": [device.device_kind for device in jax.devices()],
        "devices_used": device_count(),
    }


def summarize(identity: Mapping[str, Any], method: Method, outcome: Outcome) -> dict[str, Any]:
    """The results of a run, as JSON data. `identity` says which run it was."""
    report = method.report(outcome.state)
    return {
        "format_version": FORMAT_VERSION,
        **identity,
        "accuracy": outcome.accuracy,
        "acc": metrics.average_accuracy(outcome.accuracy),
        "bwt": metrics.backward_transfer(outcome.accuracy),
        "forgetting": metrics.forgetting(outcome.accuracy),
        "steps": outcome.steps,
        "seconds": {phase: round(value, 3) for phase, value in outcome.seconds.items()},
        "bytes": {
            "model": tree_nbytes(outcome.params),
            "predict": report.predict_bytes,
            "learn": report.learn_bytes,
        },
        "diagnostics": dict(report.diagnostics),
        "environment": describe_environment(),
    }


def write_results(workdir: Path, results: Mapping[str, Any]) -> None:
    """Writes the file whole or not at all."""
    write_text(workdir / FILE_NAME, json.dumps(results, indent=1, allow_nan=False) + "\n")


def read_results(workdir: Path) -> dict[str, Any]:
    """Reads the results in a folder.

    Raises:
        ValueError: If the file is not a results file, or is of a newer format.
    """
    path = workdir / FILE_NAME
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
        is_newer = results["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a jaxcl results file.") from error
    if is_newer:
        raise ValueError(f"{path} has format {results['format_version']}; upgrade jaxcl.")
    return results
