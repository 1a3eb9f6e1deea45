"""Compares BECAME's merging stage with a control of as many steps, on validation data.

Run it with `--scale=small` on `cifar100_20`. A control trains twice as long under its constraint.
"""

from collections.abc import Mapping
from typing import Any

from experiments import lrfr_many_tasks, tuning
from experiments.command import Experiment, Shown, run
from experiments.comparison import with_column
from experiments.rows import Row
from jaxcl.reporting.tables import Rows, results_table

_VALIDATION = tuning.GRIDS["cifar100_quick"].protocol


def null_space_rows(protocol: Mapping[str, Any]) -> Mapping[str, Row]:
    """Returns Adam-NSCL and LRFR's control, each trained twice and each with the merging stage."""
    forms = {"twice": {"stages": 2, "merge": False}, "merge": {"stages": 1, "merge": True}}
    return {
        f"{name}-{form}": lrfr_many_tasks.reduced(name, protocol, **settings)
        for name in ("adam_nscl", "control")
        for form, settings in forms.items()
    }


def rows(benchmark: str) -> Mapping[str, Row]:
    """Returns each method with the merging stage, and its control."""
    if benchmark == "cifar100_20":
        return null_space_rows({**lrfr_many_tasks.PROTOCOL, **_VALIDATION})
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
