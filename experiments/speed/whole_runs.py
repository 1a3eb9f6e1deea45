"""Times whole runs of Permuted MNIST, as a user's first `jaxcl run` would take them."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxcl.runs.results import read_results

METHODS = ("gpm", "trgp", "lmsp", "kl_budget")
EPOCHS = (1, 2, 5)


def time_run(method: str, epochs: int, *flags: str) -> Mapping[str, Any]:
    """Returns a run's ACC and its seconds by phase, in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        workdir = Path(folder, "run")
        own = [f"--method={method}", f"--epochs={epochs}", f"--workdir={workdir}"]
        subprocess.run(
            [sys.executable, "-m", "jaxcl", "run", *own, *flags],
            env={**os.environ, "JAX_COMPILATION_CACHE_DIR": str(Path(folder, "cache"))},
            check=True,
        )
        results = read_results(workdir)
    return {"epochs": epochs, "acc": results["acc"], "seconds": results["seconds"]}


def time_whole_runs(data_dir: str) -> Mapping[str, list[Mapping[str, Any]]]:
    """Returns each method's runs, one for each number of epochs."""
    flags = ("--benchmark=pmnist", f"--data_dir={data_dir}")
    return {method: [time_run(method, epochs, *flags) for epochs in EPOCHS] for method in METHODS}
