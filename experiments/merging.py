"""Compares BECAME's merging stage with a control of as many steps, on validation data.

Run it with `--scale=small` on `cifar100_20`. A control trains twice as long under its constraint.
"""

from collections.abc import Mapping

from experiments import lrfr_many_tasks, tuning
from experiments.command import Experiment, Shown, run
from experiments.comparison import with_column
from experiments.rows import Row
from jaxcl.reporting.tables import Rows, results_table

_VALIDATION = tuning.GRIDS["cifar100_quick"].protocol


def rows(benchmark: str) -> Mapping[str, Row]:
    """Returns each method with the merging stage, and its control."""
    found = {}
    if benchmark == "cifar100_quick":
        for name in ("gpm", "lmsp"):
            found[f"{name}-twice"] = Row(name, protocol={**_VALIDATION, "epochs": 12})
            found[f"{name}-merge"] = Row(name, settings={"merge": True}, protocol=_VALIDATION)
        return found
    protocol = {**lrfr_many_tasks.PROTOCOL, **_VALIDATION}
    for name in ("adam_nscl", "control"):
        found[f"{name}-twice"] = lrfr_many_tasks.reduced(name, protocol, stages=2, merge=False)
        found[f"{name}-merge"] = lrfr_many_tasks.reduced(name, protocol, stages=1, merge=True)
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
