"""Finds the folder of each seed's run, and finishes the run in it."""

import functools
import json
import sys
from pathlib import Path

from jaxcl.benchmarks.protocols import BENCHMARKS
from jaxcl.cli.arguments import Request
from jaxcl.cli.execution import finish_run, holds_run
from jaxcl.reporting.cells import printable
from jaxcl.reporting.tables import Results
from jaxcl.runs.preparation import Run, settings_of
from jaxcl.runs.settings import default_workdir
from jaxcl.training.checkpoints.comparison import AnotherRunError
from jaxcl.training.processes import agreed, is_first_process

# Marks a run for which the user chose --preset=large, unlike one that jaxcl 0.1.0 called "tuned".
_CHOSEN_LARGE = ".preset-large"


def finish_seeds(request: Request, *, former: Request | None = None) -> list[tuple[Results, Path]]:
    """Trains, resumes or reads the run of each seed, and returns their results and folders.

    `former` is what the same flags meant to jaxcl 0.1.0, if that differs. If one run was begun
    under it, all seeds keep those settings, so that no mean is taken over two presets.
    """
    finished: list[tuple[Results, Path]] = []
    for seed in request.seeds:
        run = _prepare(request, seed)
        workdir = _workdir(request, run)
        is_new = not workdir.exists()
        if former and is_new and _is_from_former(_workdir(former, run)):
            return _keep_former(former, _workdir(former, run))
        try:
            results = finish_run(
                run, workdir, interval=request.checkpoint_interval, tensorboard=request.tensorboard
            )
        except AnotherRunError:
            if former and _is_from_former(workdir) and holds_run(workdir, _prepare(former, seed)):
                return _keep_former(former, workdir)
            raise
        finally:
            if request.preset == "large" and is_new and is_first_process() and workdir.is_dir():
                (workdir / _CHOSEN_LARGE).touch()
        finished.append((results, workdir))
    return finished


def _prepare(request: Request, seed: int) -> Run:
    prepare = functools.partial(request.prepare, seed=seed)
    return agreed("settings or data", prepare, lambda run: settings_of(run.identity))


def _workdir(request: Request, run: Run) -> Path:
    """Returns the folder that `request` has for the benchmark, data and seed of `run`."""
    benchmark, method, seed = (run.identity[name] for name in ("benchmark", "method", "seed"))
    data = "" if benchmark in BENCHMARKS else run.identity["data_checksum"]
    if "code_checksum" in run.identity:
        data += json.dumps([run.identity.get("network"), run.identity["code_checksum"]])
    default = default_workdir(Path("runs"), benchmark, method, request.config, seed, data=data)
    return request.seeds[seed] or default


def _is_from_former(workdir: Path) -> bool:
    return workdir.exists() and not (workdir / _CHOSEN_LARGE).exists()


def _keep_former(former: Request, workdir: Path) -> list[tuple[Results, Path]]:
    print(
        f"{printable(str(workdir))} was begun with --preset=large, which was the default of jaxcl "
        "0.1.0, and keeps it. To train with the present default, give a new --workdir.",
        file=sys.stderr,
    )
    return finish_seeds(former)
