"""Turns the outcome of `learn_tasks` into a run's folder."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jaxcl._utils.checks import check_choice, check_count
from jaxcl._utils.files import local_path
from jaxcl.errors import InputError
from jaxcl.methods.base import Method
from jaxcl.runs.results import FILE_NAME, FROM_PYTHON, as_json_data, summarize, write_results
from jaxcl.training.progress import Outcome
from jaxcl.training.schedule import Schedule


def save_results(
    workdir: str | os.PathLike[str],
    outcome: Outcome,
    *,
    method: Method,
    schedule: Schedule,
    name: str,
    benchmark: str,
    seed: int,
    options: Mapping[str, Any] | None = None,
    evaluate_on: str = "test",
) -> None:
    """Writes the `results.json` of a run of `learn_tasks`, which `jaxcl report` reads.

    The report averages runs that differ only in `seed`, so the other arguments must tell all
    other runs apart.

    Args:
        workdir: A folder that has no results yet. It is created if it is missing.
        outcome: What `learn_tasks` returned.
        method: The method, which reports its memory use.
        schedule: The schedule.
        name: The method's name in the report.
        benchmark: Your name for the tasks and their data. It titles a section of the report.
        seed: The run's seed.
        options: The method's options, and any other settings of this run.
        evaluate_on: The split of the tasks' evaluation examples, "test" or "validation".

    Raises:
        FileExistsError: If the folder has results already.
        InputError: If an option holds a lambda.
    """
    check_count("seed", seed, minimum=0)
    check_choice("evaluate_on", evaluate_on, ("test", "validation"))
    workdir = local_path("workdir", workdir).expanduser()
    if (workdir / FILE_NAME).exists():
        raise FileExistsError(f"{workdir} holds results already. Choose another folder.")
    protocol = {field.name: getattr(schedule, field.name) for field in dataclasses.fields(schedule)}
    config = {"protocol": {**protocol, "evaluate_on": evaluate_on}, "method": {**(options or {})}}
    for option, value in config["method"].items():
        if "<lambda>" in str(as_json_data(value)):
            raise InputError(
                f"The option {option!r} holds a lambda, which the report cannot tell from another. "
                "Give a named function, or text that describes it."
            )
    identity = {
        "benchmark": benchmark,
        "method": name,
        "seed": seed,
        "config": as_json_data(config),
        "scale": "custom",
        "data_source": FROM_PYTHON,
        "unofficial_size": False,
        "data_checksum": "",
    }
    write_results(workdir, summarize(identity, method, outcome))
