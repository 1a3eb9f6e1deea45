"""Carries out a run behind a progress bar."""

import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxcl.benchmarks.runner import Run
from jaxcl.training.results import claim_workdir, write_results


def finish_run(run: Run, workdir: Path) -> dict[str, Any]:
    """Trains and saves the results in `workdir`, unless it holds this run's results already."""
    if (results := claim_workdir(workdir, run.differences)) is not None:
        print(f"{workdir} holds this run already. Delete it to train again.", file=sys.stderr)
        return results
    bar_format = "{desc} {percentage:3.0f}% |{bar}| {elapsed} gone, {remaining} left{postfix}"
    name = f"{run.identity['method']} on {run.identity['benchmark']}"
    # The mean rate is the better guide, because epochs after a task boundary take longer.
    with tqdm(total=run.total_epochs, desc=name, bar_format=bar_format, smoothing=0) as bar:

        def on_epoch(task: int, loss: float) -> None:
            bar.set_postfix_str(f"task {task + 1}/{len(run.tasks)}, loss {loss:.3f}", refresh=False)
            bar.update()

        results = run.execute(on_epoch)
    write_results(workdir, results)
    return results
