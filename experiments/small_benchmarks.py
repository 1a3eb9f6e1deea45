"""Runs the paper's method, its nearest baseline and `kl_budget` on a benchmark's small scale."""

from collections.abc import Mapping

from experiments.command import Experiment, Shown, run
from experiments.comparison import MAIN_COLUMNS
from experiments.rows import Row
from jaxcl.benchmarks.published_scores import LMSP_BENCHMARKS
from jaxcl.reporting.tables import Rows, results_table

BENCHMARKS = ("five_datasets", "mini_imagenet", "cifar100_20", "tiny_imagenet_25")


def rows(benchmark: str) -> Mapping[str, Row]:
    """Returns the methods to run. 5-Datasets is run without SVHN, of which we have no copy."""
    if benchmark in LMSP_BENCHMARKS:
        protocol = {"without": "svhn"} if benchmark == "five_datasets" else {}
        chosen = {name: Row(name, protocol=protocol) for name in ("trgp", "lmsp", "kl_budget")}
        return {**chosen, "lmsp-large": Row("lmsp", "large", protocol=protocol)}
    return {
        "adam_nscl": Row("adam_nscl", "paper"),
        "lrfr": Row("lrfr"),
        "kl_budget": Row("kl_budget"),
    }


def show(results: Rows) -> Shown:
    """Returns the table of scores and memory."""
    return {"small_benchmark": results_table(results, MAIN_COLUMNS)}


EXPERIMENT = Experiment(BENCHMARKS, rows, show, seeds=(0,))

if __name__ == "__main__":
    run(EXPERIMENT)
