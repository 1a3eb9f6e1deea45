"""Compares BECAME's merging stage with a control of as many steps, on validation data.

Run it with `--scale=small` on `cifar100_20`. A control trains twice as long under its constraint.
"""

import functools
from collections.abc import Mapping
from typing import Any

from experiments import lrfr_many_tasks, tuning
from experiments.command import Experiment, Shown, run
from experiments.comparison import with_column
from experiments.rows import Row
from jaxcl.reporting.tables import Rows, results_table

_VALIDATION = tuning.GRIDS["cifar100_quick"].protocol


def pair(name: str, protocol: Mapping[str, Any], **settings: Any) -> dict[str, Row]:
    """Returns a null-space method that trains twice, and the same with the merging stage."""
    reduced = functools.partial(lrfr_many_tasks.reduced, name, protocol, **settings)
    return {
        f"{name}-twice": reduced(stages=2, merge=False),
        f"{name}-merge": reduced(stages=1, merge=True),
    }


def _null_space_rows() -> Mapping[str, Row]:
    protocol = {**lrfr_many_tasks.PROTOCOL, **_VALIDATION}
    # The merging stage's steps are not normalised, so a gain might only come from their length.
    longer = pair("control", protocol, normalize=False)
    longer["adam_nscl-twice"] = pair("adam_nscl", protocol, normalize=False)["adam_nscl-twice"]
    usual = pair("adam_nscl", protocol) | pair("control", protocol)
    return usual | {f"{name}-unnormalized": row for name, row in longer.items()}


def rows(benchmark: str) -> Mapping[str, Row]:
    """Returns each method with the merging stage, and its control."""
    if benchmark == "cifar100_20":
        return _null_space_rows()
    # With patience, a stage would pick its best epoch on the examples that score it.
    found, protocol = {}, {**_VALIDATION, "patience": 0}
    for name in ("gpm", "lmsp"):
        found[f"{name}-twice"] = Row(name, protocol={**protocol, "epochs": 12})
        found[f"{name}-merge"] = Row(name, settings={"merge": True}, protocol=protocol)
    return found


def show(results: Rows) -> Shown:
    """Returns the scores, and the share λ that each later task kept."""
    ratios = {
        name: " / ".join(f"{ratio:.2f}" for ratio in runs[0]["diagnostics"]["merge_ratios"][1:])
        for name, runs in results.items()
        if "merge_ratios" in runs[0]["diagnostics"]
    }
    return {"merging": with_column(results_table(results, ("ACC", "BWT")), "λ", ratios)}


EXPERIMENT = Experiment(("cifar100_quick", "cifar100_20"), rows, show, tuning.EXPERIMENT.seeds)

if __name__ == "__main__":
    run(EXPERIMENT)
